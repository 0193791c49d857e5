"""Findings and lists of tests, as the `release` commands print them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from trialyard.release.findings import Finding
from trialyard.release.suite import ReleaseTest
from trialyard.text import printable, table_lines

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


def listed_lines(tests: Iterable[ReleaseTest]) -> list[str]:
    rows = [["NAME", "GROUP", "TEAM", "FREQUENCY", "NODES", "SMOKE"]]
    for test in tests:
        bounds = sorted({test.full.compute.min_nodes, test.full.compute.max_nodes}) if test.full else ["?"]
        labels = [label or "-" for label in (test.group, test.team, test.frequency)]
        rows.append([test.name, *labels, "-".join(map(str, bounds)), "yes" if test.has_smoke_test else "-"])
    return table_lines(rows)


def listed_record(test: ReleaseTest) -> dict[str, Any]:
    """The numbers of nodes are None if the test has an error."""
    return {
        "name": test.name,
        "group": test.group,
        "team": test.team,
        "frequency": test.frequency,
        "min_nodes": test.full and test.full.compute.min_nodes,
        "max_nodes": test.full and test.full.compute.max_nodes,
        "smoke_test": test.has_smoke_test,
    }
