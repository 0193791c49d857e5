"""Findings and tables as plain lines for a terminal."""

from collections.abc import Iterable
from dataclasses import replace

from trialyard.release.findings import Finding
from trialyard.text import printable

_NAMES_SHOWN = 4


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
