"""Loads test files into tests that can run, with every finding about them."""

import os
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from trialyard.model.errors import did_you_mean
from trialyard.release.compute import Compute, read_compute
from trialyard.release.expansion import Expanded, expand
from trialyard.release.findings import Finding, Level
from trialyard.release.schema import Definition, WaitForNodes
from trialyard.release.templates import Renderer
from trialyard.text import counted
from trialyard.userfiles.mistakes import check
from trialyard.userfiles.yaml_tree import Node, YamlError, parse, read_bytes

MAX_FINDINGS = 10_000


@dataclass(frozen=True)
class Form:
    """A test in its full or its smoke form."""

    definition: Definition
    working_dir: Path
    compute: Compute


@dataclass(frozen=True)
class ReleaseTest:
    """A form is None where an error keeps it from running. Without `smoke_test`, the two are the same."""

    name: str
    group: str | None
    team: str | None
    frequency: str | None
    has_smoke_test: bool
    full: Form | None
    smoke: Form | None


@dataclass
class Suite:
    tests: list[ReleaseTest] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]

    def errors_for(self, tests: list[ReleaseTest]) -> list[Finding]:
        """The errors in these tests, and those that belong to no expanded test."""
        others = {test.name for test in self.tests} - {test.name for test in tests}
        return [error for error in self.errors if error.test not in others]


def load_suite(paths: Iterable[Path]) -> Suite:
    """Raises only for a test file that cannot be opened; whatever is wrong inside one is a finding."""
    with Renderer() as renderer:
        loader = _Loader(renderer)
        for path in {path.resolve(): path for path in paths}.values():
            loader.add_file(path)
    return loader.suite


class _Loader:
    def __init__(self, renderer: Renderer) -> None:
        self.suite = Suite()
        self._renderer = renderer
        self._computes: dict[Path, tuple[Compute | None, list[Finding]]] = {}
        self._named_at: dict[str, str] = {}

    def add_file(self, path: Path) -> None:
        content = read_bytes(path)
        findings = self.suite.findings
        try:
            document = parse(content, path)
        except YamlError as error:
            findings.append(
                Finding(None, "error", "malformed-yaml", str(path), error.line or 1, error.problem)
            )
            return
        for repeat in document.repeated_keys:
            findings.append(Finding(None, "error", "duplicate-key", str(path), repeat.line, repeat.message))
        tests, expansion_findings = expand(document.root, path)
        findings += expansion_findings
        for test in tests:
            if len(findings) > MAX_FINDINGS:
                message = f"checking stopped at the limit of {MAX_FINDINGS:,} findings. Fix those first."
                findings.append(Finding(None, "error", "too-large", str(path), test.node.line, message))
                break
            self._add_test(test, path)

    def _add_test(self, test: Expanded, path: Path) -> None:
        name = test.name or f"the test on line {test.node.line}"
        full, findings = self._form(test.node, path)
        smoke, smoke_node = full, test.smoke_form()
        if smoke_node:
            smoke, smoke_findings = self._form(smoke_node, path)
            in_full_form = set(findings)
            findings += [
                replace(finding, message=f"in the smoke form, {finding.message}")
                for finding in smoke_findings
                if finding not in in_full_form
            ]
        line = test.node.line_of("name")
        if name in self._named_at:
            message = f"the name is already used at {self._named_at[name]}. Rename one of the two tests."
            findings.append(Finding(None, "error", "duplicate-name", str(path), line, message))
        self._named_at.setdefault(name, f"{path}:{line}")
        self.suite.findings += [replace(finding, test=name) for finding in findings]
        group, team, frequency = (_text_at(test.node, key) for key in ("group", "team", "frequency"))
        self.suite.tests.append(
            ReleaseTest(name, group, team, frequency, smoke_node is not None, full, smoke)
        )

    def _form(self, node: Node, path: Path) -> tuple[Form | None, list[Finding]]:
        """Each check reads what it needs from the tree, so that one mistake does not hide the others."""
        findings: list[Finding] = []

        def report(level: Level, code: str, line: int, message: str) -> None:
            findings.append(Finding(None, level, code, str(path), line, message))

        definition = check(Definition, node)
        for mistake in definition if isinstance(definition, list) else []:
            report("error", mistake.kind, mistake.line, mistake.message)

        working_dir = _working_dir(path, _text_at(node, "working_dir") or ".")
        if not os.path.isdir(working_dir):
            message = f"the working folder {working_dir} does not exist. Correct working_dir, or create it."
            report("warning", "working-dir-missing", node.line_of("working_dir"), message)

        compute = None
        if compute_name := _text_at(node, "cluster", "cluster_compute"):
            compute_path = Path(os.path.normpath(working_dir / compute_name))
            if os.path.isfile(compute_path):
                if compute_path not in self._computes:
                    self._computes[compute_path] = read_compute(compute_path, self._renderer)
                compute, compute_findings = self._computes[compute_path]
                findings += compute_findings
            else:
                line = node.line_of("cluster", "cluster_compute")
                report("error", "compute-missing", line, _missing_compute(compute_path))

        wait = _node_at(node, "run", "wait_for_nodes", "num_nodes")
        if compute and wait and (problem := _wait_problem(wait, compute)):
            level, code, message = problem
            report(level, code, wait.line, message)

        if isinstance(definition, list) or compute is None:
            return None, findings
        return Form(definition, working_dir.absolute(), compute), findings


def _wait_problem(wait: Node, compute: Compute) -> tuple[Level, str, str] | None:
    request = check(WaitForNodes, Node({"num_nodes": wait}, wait.line))
    if isinstance(request, list):
        return None
    waits = f"it waits for {counted(request.num_nodes, 'node')}, but {compute.path}"
    if request.num_nodes > compute.max_nodes:
        fix = f"Set num_nodes to {compute.max_nodes} or less, or raise {compute.maximum_key} there."
        return (
            "error",
            "wait-unreachable",
            f"{waits} allows at most {compute.max_nodes:,}, head included. {fix}",
        )
    if request.num_nodes < compute.min_nodes:
        problem = f"{waits} starts {compute.min_nodes:,}, head included, so the script may begin too early."
        return "warning", "wait-below-minimum", f"{problem} Set num_nodes to {compute.min_nodes}."
    return None


def _missing_compute(path: Path) -> str:
    beside = [sibling.name for sibling in path.parent.glob("*.y*ml")] if os.path.isdir(path.parent) else []
    hint = did_you_mean(path.name, beside) or " Its path is relative to working_dir."
    return f"the compute file {path} does not exist.{hint}"


def _working_dir(test_file: Path, working_dir: str) -> Path:
    if working_dir.startswith("//"):
        working_dir = "../" + working_dir[2:]
    return Path(os.path.normpath(test_file.parent / working_dir))


def _node_at(node: Node, *path: Hashable) -> Node | None:
    child = node.child(path[0])
    return _node_at(child, *path[1:]) if child and path[1:] else child


def _text_at(node: Node, *path: Hashable) -> str | None:
    found = _node_at(node, *path)
    return found.value.strip() if found and isinstance(found.value, str) else None
