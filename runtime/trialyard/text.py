"""Text for terminals."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from trialyard.model.limits import is_printable

OUTPUT_FOLLOWS = " Its output ended with:\n"
"""In the error of a command, what follows these words is a part of its log."""


def printable(text: str) -> str:
    """Control characters as escapes, so that users' text cannot drive a terminal or break XML."""
    if text.isprintable():
        return text
    return "".join(each if is_printable(each) else each.encode("unicode_escape").decode() for each in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def table_lines(rows: Iterable[Sequence[str]]) -> list[str]:
    """Aligned columns that never wrap, so that each row can be searched and copied whole."""
    from rich.cells import cell_len

    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    padded = (
        [cell + " " * (n - cell_len(cell)) for cell, n in zip(row, widths, strict=True)] for row in cells
    )
    return ["  ".join(row).rstrip() for row in padded]


def spreadsheet_text(text: str) -> str:
    """For a cell of a CSV file. A leading apostrophe makes a spreadsheet take it as text, and no formula."""
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text


def counted(count: int, noun: str) -> str:
    """Such as `1 trial` or `1,200 trials`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def local_time(unix_seconds: float) -> str:
    return f"{datetime.fromtimestamp(unix_seconds):%Y-%m-%d %H:%M}"


def brief(value: object, length: int = 40) -> str:
    text = printable(f"{value:.5g}" if isinstance(value, float) else str(value))
    return text if len(text) <= length else f"{text[: length - 3]}..."


def pairs(values: Mapping[str, object], most: int = 8) -> str:
    shown = [f"{brief(name)}={brief(value)}" for name, value in list(values.items())[:most]]
    return ", ".join(shown + ["..."] * (len(values) > most))


def error_line(error: str) -> str:
    """A traceback's cause is in its last line. Our own errors begin with theirs, and may end with advice."""
    first, *rest = error.strip().splitlines() or [""]
    if "Traceback (most recent call last)" in error:
        return [first, *rest][-1]
    return " ... ".join([first, *rest[-1:]])


def stopped_early(trial: str, reports: int, suggests_rank_by: bool) -> str:
    """For a best trial that a pruner, a user or a bound stopped."""
    text = f"The best trial, {trial}, was stopped early, after {counted(reports, 'report')}."
    if not suggests_rank_by:
        return text
    return (
        f"{text} Trials that ran on may have done better before they overfit: "
        'rank_by="best" ranks each trial by its best value, not its last.'
    )


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return (
        f"{hours} h {minute} min" if hours else f"{minute} min {second} s" if minute else f"{seconds:.1f} s"
    )
