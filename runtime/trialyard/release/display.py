"""Findings and tables as plain lines for a terminal."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from rich.cells import cell_len

from trialyard.release.findings import Finding

_NAMES_SHOWN = 4


def printable(text: str) -> str:
    """Control characters as escapes, so that users' text cannot drive a terminal or break XML."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def finding_lines(findings: Iterable[Finding]) -> list[str]:
    """One line for each fault, with the tests that share it. Errors come last, next to the prompt."""
    tests_by_fault: dict[Finding, list[str]] = {}
    for finding in findings:
        tests_by_fault.setdefault(replace(finding, test=None), []).extend(filter(None, [finding.test]))
    lines = []
    for fault in sorted(tests_by_fault, key=lambda fault: (fault.level == "error", fault.file, fault.line)):
        tests = tests_by_fault[fault]
        names = ", ".join(tests[:_NAMES_SHOWN])
        if len(tests) > _NAMES_SHOWN:
            names += f" and {len(tests) - _NAMES_SHOWN} more"
        parts = [f"{fault.file}:{fault.line}", fault.level, names, f"{fault.message} [{fault.code}]"]
        lines.append(printable(": ".join(filter(None, parts))))
    return lines


def table_lines(rows: Iterable[Sequence[str]]) -> list[str]:
    """Aligned columns that never wrap, so that each row can be searched and copied whole."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    ]
