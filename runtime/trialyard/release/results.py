"""What came of running a test, and its JSON and JUnit forms."""

import json
import os
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

from trialyard.text import printable

Status = Literal["passed", "failed", "timeout", "cluster-failed", "refused", "interrupted", "not-run"]
Stage = Literal["cluster", "prepare", "script"]

_TAIL_BYTES = 32_000
_JUNIT_TAGS: dict[Status, str] = {
    "failed": "failure",
    "timeout": "failure",
    "cluster-failed": "error",
    "refused": "error",
    "interrupted": "error",
    "not-run": "skipped",
}


@dataclass(frozen=True)
class Attempt:
    status: Status
    stage: Stage
    message: str
    exit_code: int | None = None


@dataclass(frozen=True)
class Result:
    """`status`, `stage`, `message` and `exit_code` are the last attempt's."""

    name: str
    group: str | None
    stable: bool
    status: Status
    stage: Stage | None = None
    message: str = ""
    exit_code: int | None = None
    seconds: float = 0
    attempts: tuple[Attempt, ...] = ()
    output: Any = None
    log: Path | None = None
    artifact: Path | None = None

    def log_tail(self, lines: int) -> list[str]:
        if self.log is None:
            return []
        with self.log.open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            text = log.read().decode(errors="replace")
        return [printable(line.expandtabs()) for line in text.splitlines()[-lines:]]


def write_reports(folder: Path, results: list[Result], *, suite_name: str, smoke_test: bool) -> None:
    report = {
        "smoke_test": smoke_test,
        "counts": Counter(result.status for result in results),
        "tests": [asdict(result) for result in results],
    }
    (folder / "results.json").write_text(json.dumps(report, indent=2, default=str) + "\n")
    _junit(results, suite_name).write(folder / "junit.xml", encoding="utf-8", xml_declaration=True)


def _junit(results: list[Result], suite_name: str) -> "ElementTree.ElementTree[ElementTree.Element]":
    tags = Counter(_JUNIT_TAGS.get(result.status) for result in results)
    totals = {
        "tests": str(len(results)),
        "failures": str(tags["failure"]),
        "errors": str(tags["error"]),
        "skipped": str(tags["skipped"]),
        "time": f"{sum(result.seconds for result in results):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name=printable(suite_name))
    for result in results:
        case = ElementTree.SubElement(
            suite,
            "testcase",
            name=printable(result.name),
            classname=printable(result.group or suite_name),
            time=f"{result.seconds:.3f}",
        )
        if tag := _JUNIT_TAGS.get(result.status):
            problem = ElementTree.SubElement(case, tag, type=result.status, message=printable(result.message))
            problem.text = "\n".join(result.log_tail(100))
    ElementTree.indent(root)
    return ElementTree.ElementTree(root)
