"""Turns the lines that a command prints into reports, by the patterns of `metrics_from_output`."""

import json
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from trialyard.text import printable

_LINE_BYTES = 2**17
"""Of a longer line only the end is searched, so that output without newlines cannot fill the memory."""
_LINE_END = re.compile(rb"([\r\n])")
_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|\x1b\(B|\x08")
_NUMBER = re.compile(
    r"""
    (?: [A-Za-z_][\w.]*\( | [("'] )?              # tensor( or np.float32( or a quote
    (?P<bracket> \[+ )?
    (?P<number> [-+]? (?: (?: \d+\.\d+ | \.?\d+ | \d+\. ) (?: e[-+]?\d+ )? | nan | inf(?:inity)? ) )
    (?(bracket) \] )                              # [0.5] is one number, but [0.5, is the first of several
    %? [.:]*
    (?: [,;|)\]}"'] (?! [-+.]?\d ) .* )?          # what \S+ takes along, but not the rest of 0,5 or 1,000
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_INSIDE_NAME = re.compile(r"\w[^\W\d]")
_REST_OF_NUMBER = re.compile(r"\.?\d|[eE][-+]?\d")


def number_in(text: str) -> int | float | None:
    """None unless the text is one number beyond doubt, so `3/10`, `0,5` and `12ms` are none."""
    if not (found := _NUMBER.fullmatch(text.strip().replace("\N{MINUS SIGN}", "-"))):
        return None
    return int(found["number"]) if re.fullmatch(r"[-+]?\d{1,18}", found["number"]) else float(found["number"])


class OutputMetrics:
    """Appends to the command's report file, so its reports are handled like those that the command writes."""

    def __init__(self, patterns: Mapping[str, str], report_file: Path) -> None:
        self._patterns = {name: re.compile(pattern) for name, pattern in patterns.items()}
        self._report_file = report_file
        self._unfinished = b""
        self._drawn = ""
        """The last report from the current line, which a progress bar may redraw any number of times."""
        self._matched: set[str] = set()
        self._warned: set[tuple[str, str]] = set()

    def feed(self, output: bytes) -> None:
        *parts, unfinished = _LINE_END.split(self._unfinished + output)
        self._unfinished = unfinished[-_LINE_BYTES:]
        reports = []
        for line, end in zip(parts[::2], parts[1::2], strict=True):
            metrics = self._metrics_in(_TERMINAL_CODE.sub("", line.decode(errors="replace")))
            if metrics and (report := json.dumps(metrics)) != self._drawn:
                reports.append(f"{report}\n")
                self._drawn = report
            if end == b"\n":
                self._drawn = ""
        if reports:
            # A daemon of the command may still print when the attempt's folder has been removed.
            with suppress(FileNotFoundError), self._report_file.open("ab") as file:
                file.write("".join(reports).encode())

    def end_line(self) -> None:
        self.feed(b"\n")

    def warn_of_unmatched(self) -> None:
        for name in self._patterns:
            if name not in self._matched:
                self._warn(name, "matched no line that the command printed")

    def _metrics_in(self, line: str) -> dict[str, object]:
        metrics: dict[str, object] = {}
        for name, pattern in self._patterns.items():
            caught = {
                each.start(): span for each in pattern.finditer(line) if (span := _value_span(each, name))
            }
            if not caught:
                continue
            self._matched.add(name)
            first, (start, end) = next(iter(caught.items()))
            text, number = line[start:end], number_in(line[start:end])
            metrics[name] = text if number is None else number
            if number is None:
                self._warn(name, "caught something that is not a number, and it is reported as text", text)
            elif _is_cut(line, start, end):
                self._warn(name, r"caught only a part of a number. Use (\S+) for all of it", line)
            if first and _INSIDE_NAME.match(line, first - 1):
                self._warn(name, r"matches the end of a longer name. Start it with \b to rule that out", line)
            elif any(line[slice(*span)] != text for span in caught.values()):
                self._warn(name, "matches a line more than once, and the first match counts", line)
        return metrics

    def _warn(self, name: str, problem: str, example: str = "") -> None:
        if (name, problem) not in self._warned:
            self._warned.add((name, problem))
            pattern, shown = self._patterns[name].pattern, f": {example!r:.200}" if example else "."
            warning = f"Warning: metrics_from_output.{name}: '{pattern}' {problem}{shown}"
            print(printable(warning), file=sys.stderr)


def _value_span(match: re.Match[str], name: str) -> tuple[int, int] | None:
    """The group that has the metric's name, or else the first that caught something."""
    groups = [match.re.groupindex[name]] if name in match.re.groupindex else range(1, match.re.groups + 1)
    return next((match.span(group) for group in groups if match[group]), None)


def _is_cut(line: str, start: int, end: int) -> bool:
    r"""As when ([\d.]+) reads 1.5e-05 as 1.5, or -2 as 2."""
    lacks_end = line[end - 1].isdigit() and _REST_OF_NUMBER.match(line, end)
    return bool(lacks_end or re.search(r"(?<![\w-])-$", line[max(start - 2, 0) : start]))
