"""Reads the CSV files of traces and workloads, as spreadsheets save them."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from trialyard.model.errors import InvalidRequestError, nearest

_LINES_ABOVE_HEADER = 20
"""At most this many, for a title, notes or the `sep=` line that Excel reads."""
# Not "12.000", which is twelve thousand in much of the world.
_WHOLE = re.compile(r"[0-9]{1,15}(\.00?)?|[0-9](\.[0-9]+)?[eE]\+?(0?[0-9]|1[0-4])")
_NUMBER = re.compile(r"([0-9]{1,30}(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")

Row = dict[str, str]
T = TypeVar("T")


def whole(row: Row, column: str) -> int:
    text = row[column]
    if not _WHOLE.fullmatch(text) or float(text) % 1:
        raise InvalidRequestError(
            f"{column} is {text[:40]!r}, but must be a whole number from 0 up, written in plain digits."
        )
    return int(float(text))


def number(row: Row, column: str) -> float:
    if not _NUMBER.fullmatch(text := row[column]):
        raise InvalidRequestError(
            f"{column} is {text[:40]!r}, but must be a number from 0 up, with a point for its decimals."
        )
    return float(text)


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str], convert: Callable[[Row], T]
) -> list[T]:
    records = _records(path, required)
    line, header = next(records, (1, []))
    with _naming_line(path, line):
        places = _places(header, required, optional)
    items = []
    for line, cells in records:
        with _naming_line(path, line):
            if any(cells[len(header) :]) or any(places[name] >= len(cells) for name in required):
                values = "1 value" if len(cells) == 1 else f"{len(cells)} values"
                raise InvalidRequestError(f"it has {values}, but the header has {len(header)}.")
            items.append(convert({name: cells[at] for name, at in places.items() if at < len(cells)}))
    if not items:
        raise InvalidRequestError(f"{path} has a header but no rows.")
    return items


@contextmanager
def _naming_line(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{path}, line {line}: {error}") from None


def _places(header: list[str], required: Sequence[str], optional: Sequence[str]) -> dict[str, int]:
    names = [_column(cell) for cell in header]
    known = (*required, *optional)
    for name in known:
        if names.count(name) > 1:
            raise InvalidRequestError(f"the header names {name} twice.")
    if missing := [name for name in required if name not in names]:
        slip = nearest(missing[0], [name for name in names if name not in known])
        raise InvalidRequestError(
            f"the header lacks {', '.join(missing)}. "
            + (f"Is {slip!r} meant to be {missing[0]}? " if slip else "")
            + f"The header must name the columns {', '.join(required)}"
            + (f", and may name {', '.join(optional)}." if optional else ".")
        )
    return {name: names.index(name) for name in known if name in names}


def _column(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip('"').strip().lower())


def _records(path: Path, required: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows after it that are not blank, each with its line."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidRequestError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidRequestError(
            f"{path}, line {line}: this is not UTF-8. Save it as CSV in UTF-8."
        ) from None
    skipped, delimiter = _find_header(text, required)
    lines = itertools.islice(io.StringIO(text), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InvalidRequestError(f"{path}, line {line}: {error}. Check its quotation marks.") from None


def _find_header(text: str, required: Sequence[str]) -> tuple[int, str]:
    """The number of lines above the first that names the most columns, and the delimiter that it uses."""
    filled = ((index, line) for index, line in enumerate(io.StringIO(text)) if line.strip())
    top = dict(itertools.islice(filled, _LINES_ABOVE_HEADER + 1))

    def columns_named(candidate: tuple[int, str]) -> int:
        index, delimiter = candidate
        return len({_column(cell) for cell in top[index].split(delimiter)}.intersection(required))

    return max(itertools.product(top, ",;\t|"), key=columns_named, default=(0, ","))
