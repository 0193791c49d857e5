"""Node and pod lists in the CSV format of Alibaba's 2023 GPU cluster trace."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError, nearest
from trialyard.model.quantities import CPU, GPU, MEMORY, STEP, make_bundle
from trialyard.model.request import Request
from trialyard.model.specs import NodeSpec

MODEL_LABEL = "gpu-model"

_NODE_COLUMNS = ("cpu_milli", "memory_mib", "gpu"), ("sn", "model")
_POD_COLUMNS = ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli"), ("gpu_spec",)
_LINES_ABOVE_HEADER = 20
"""At most this many, for a title, notes or the `sep=` line that Excel reads."""
_MILLI = STEP // 1000
_MIB = 2**20 * STEP
# Not "12.000", which is twelve thousand in much of the world.
_WHOLE = re.compile(r"[0-9]{1,15}(\.00?)?|[0-9](\.[0-9]+)?[eE]\+?(0?[0-9]|1[0-4])")

Row = dict[str, str]
T = TypeVar("T")


def read_nodes(path: Path) -> list[NodeSpec]:
    names: set[str] = set()

    def node(row: Row) -> NodeSpec:
        name = row.get("sn") or f"node {len(names) + 1}"
        if name in names:
            raise InvalidRequestError(f"the node {name!r} is listed twice. Give each its own sn.")
        if name.lower() in ("total", "sum", "grand total"):
            raise InvalidRequestError(
                f"the row {name!r} looks like a sum of the others, not a node. Remove it."
            )
        names.add(name)
        limits.check_count(len(names), limits.NODES, "nodes")
        gpus = _whole(row, "gpu")
        limits.check_count(gpus, limits.GPUS_PER_NODE, "GPUs on one node")
        total = dict(make_bundle(_host_amounts(row) | {GPU: gpus * STEP}))
        return NodeSpec(name, name, total, {MODEL_LABEL: _model(row["model"])} if row.get("model") else {})

    return _read(path, *_NODE_COLUMNS, node)


def read_pods(path: Path) -> list[Request]:
    """Pods that ask for nothing are left out, since they fit anywhere and change nothing."""
    return [pod for pod in _read(path, *_POD_COLUMNS, _pod) if pod]


def unknown_models(nodes: Sequence[NodeSpec], pods: Sequence[Request]) -> list[str]:
    """The models that some pod allows and no node has."""
    expressions = {expression for pod in pods for _, expression in pod.selector}
    allowed = {model for expression in expressions for model in expression[len("in(") : -1].split(",")}
    return sorted(allowed - {node.labels.get(MODEL_LABEL, "") for node in nodes})


def _pod(row: Row) -> Request | None:
    devices = _whole(row, "num_gpu")
    share = _whole(row, "gpu_milli") if devices or row["gpu_milli"] else 0
    if share > 1000:
        raise InvalidRequestError(f"gpu_milli is {share}, but it is the share of one device: at most 1000.")
    if bool(devices) != bool(share):
        raise InvalidRequestError(
            f"num_gpu is {devices} and gpu_milli is {share}. Both are 0 for a pod without GPUs, "
            "and gpu_milli is 1000 for whole ones."
        )
    if devices > 1 and share < 1000:
        raise InvalidRequestError(
            f"the pod asks for {share / 1000:g} of each of {devices} GPUs, but Ray books either a fraction "
            "of one device or whole devices. Set num_gpu to 1 or gpu_milli to 1000."
        )
    bundle = make_bundle(_host_amounts(row) | {GPU: devices * share * _MILLI})
    models = sorted({_model(each) for each in row.get("gpu_spec", "").split("|") if each.strip()})
    limits.check_count(len(models), limits.NAMES_PER_MAPPING - 2, "models in gpu_spec")
    selector = ((MODEL_LABEL, f"in({','.join(models)})"),) if models else ()
    return Request((bundle,), selector=selector) if bundle else None


def _host_amounts(row: Row) -> dict[str, int]:
    return {CPU: _whole(row, "cpu_milli") * _MILLI, MEMORY: _whole(row, "memory_mib") * _MIB}


def _whole(row: Row, column: str) -> int:
    text = row[column]
    if not _WHOLE.fullmatch(text) or float(text) % 1:
        raise InvalidRequestError(
            f"{column} is {text[:40]!r}, but must be a whole number from 0 up, written in plain digits."
        )
    return int(float(text))


def _model(text: str) -> str:
    """As a label's value, so `Tesla T4` and `tesla-t4` are one model."""
    model = "-".join(text.upper().split())
    if not re.fullmatch(r"[A-Z0-9]([A-Z0-9_.-]{0,61}[A-Z0-9])?", model):
        raise InvalidRequestError(
            f"{text[:80]!r} is not a GPU model: use up to 63 letters, digits, spaces, '-', '_' and '.'. "
            "Several models in gpu_spec are joined by '|'."
        )
    return model


def _read(
    path: Path, required: Sequence[str], optional: Sequence[str], convert: Callable[[Row], T]
) -> list[T]:
    records = _records(path, required)
    line, header = next(records, (1, []))
    try:
        places = _places(header, required, optional)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{path}, line {line}: {error}") from None
    items = []
    for line, cells in records:
        try:
            if any(cells[len(header) :]) or any(places[name] >= len(cells) for name in required):
                raise InvalidRequestError(f"it has {len(cells)} values, but the header has {len(header)}.")
            items.append(convert({name: cells[at] for name, at in places.items() if at < len(cells)}))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{path}, line {line}: {error}") from None
    if not items:
        raise InvalidRequestError(f"{path} has a header but no rows.")
    return items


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
            + f"The header must name the columns {', '.join(required)}, and may name "
            f"{', '.join(optional)}."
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
