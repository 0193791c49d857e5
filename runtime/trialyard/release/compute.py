"""Reads a compute file, in either of its two forms, into groups of nodes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from trialyard.release.findings import Finding, Level
from trialyard.release.instances import Size, size_of
from trialyard.release.schema import Count
from trialyard.release.templates import Renderer
from trialyard.userfiles.mistakes import check, describe
from trialyard.userfiles.yaml_tree import Node, YamlError, parse

_UNSIZED = Size(cpus=1, gpus=0)


@dataclass(frozen=True)
class NodeGroup:
    name: str
    minimum: int
    maximum: int
    cpus: int
    gpus: int
    resources: dict[str, int]
    labels: dict[str, str]


@dataclass(frozen=True)
class Compute:
    path: Path
    head: NodeGroup
    workers: list[NodeGroup]
    maximum_key: str

    @property
    def min_nodes(self) -> int:
        return 1 + sum(group.minimum for group in self.workers)

    @property
    def max_nodes(self) -> int:
        return 1 + sum(group.maximum for group in self.workers)


class _Resources(BaseModel, extra="ignore"):
    cpu: Count | None = None
    gpu: Count | None = None
    CPU: Count | None = None
    GPU: Count | None = None
    custom_resources: dict[str, Count] | None = None


class _FlatResources(_Resources, extra="allow"):
    __pydantic_extra__: dict[str, Count]

    memory: Any = None
    object_store_memory: Any = None


class _Group(BaseModel, extra="ignore", coerce_numbers_to_str=True):
    name: str | None = None
    instance_type: str | None = None
    resources: _Resources | None = None
    labels: dict[str, str] | None = None

    def bounds(self) -> tuple[int, int]:
        return 1, 1


class _OlderWorkers(_Group):
    min_workers: Count = 0
    max_workers: Count | None = None

    def bounds(self) -> tuple[int, int]:
        return self.min_workers, self.min_workers if self.max_workers is None else self.max_workers


class _FlatGroup(_Group):
    resources: _FlatResources | None = None


class _FlatWorkers(_FlatGroup):
    min_nodes: Count = 0
    max_nodes: Count = 10

    def bounds(self) -> tuple[int, int]:
        return self.min_nodes, self.max_nodes


class _OlderForm(BaseModel, extra="ignore"):
    KEYS: ClassVar = ("head_node_type", "worker_node_types", "min_workers", "max_workers")

    head: _Group = Field(alias="head_node_type")
    workers: list[_OlderWorkers] | None = Field(None, alias="worker_node_types")


class _Form2026(BaseModel, extra="ignore"):
    KEYS: ClassVar = ("head_node", "worker_nodes", "min_nodes", "max_nodes")

    head: _FlatGroup = Field(_FlatGroup(), alias="head_node")
    workers: list[_FlatWorkers] | None = Field(None, alias="worker_nodes")


def read_compute(path: Path, renderer: Renderer) -> tuple[Compute | None, list[Finding]]:
    """The compute is None where a finding is an error. The findings name no test yet."""
    reader = _Reader(path)
    compute = reader.read(renderer)
    return None if any(finding.level == "error" for finding in reader.findings) else compute, reader.findings


class _Reader:
    def __init__(self, path: Path) -> None:
        self.findings: list[Finding] = []
        self._path = path

    def read(self, renderer: Renderer) -> Compute | None:
        try:
            document = parse(renderer.render(self._path), self._path)
        except YamlError as error:
            self._report("error", "compute-malformed", error.line or 1, error.problem)
            return None
        for repeat in document.repeated_keys:
            self._report("error", "duplicate-key", repeat.line, repeat.message)
        root = document.root
        model = self._form_of(root)
        if model is None:
            return None
        form = check(model, root)
        if isinstance(form, list):
            for mistake in form:
                self._report("error", mistake.kind, mistake.line, mistake.message)
            return None
        assert isinstance(form, _OlderForm | _Form2026)
        head_key, workers_key, minimum_key, maximum_key = form.KEYS
        head = self._group(form.head, "head", root.child(head_key) or root)
        workers = []
        for index, group in enumerate(form.workers or []):
            node = root.value[workers_key].value[index]
            workers.append(self._group(group, "worker", node))
            minimum, maximum = group.bounds()
            if minimum > maximum:
                message = (
                    f"{minimum_key} is {minimum}, above {maximum_key}, which is {maximum}. "
                    f"Lower {minimum_key} or raise {maximum_key}."
                )
                self._report("error", "min-above-max", node.line_of(minimum_key), message)
        return Compute(self._path, head, workers, maximum_key)

    def _form_of(self, root: Node) -> type[BaseModel] | None:
        if not isinstance(root.value, dict):
            problem = f"expected a mapping, but the file is {describe(root.value)}."
        else:
            forms = [form for form in (_OlderForm, _Form2026) if root.value.keys() & set(form.KEYS[:2])]
            if len(forms) == 1:
                return forms[0]
            problem = "the file mixes the two forms." if forms else "the file describes no nodes."
        fix = "Give head_node_type and worker_node_types, or head_node and worker_nodes."
        self._report("error", "compute-malformed", root.line, f"{problem} {fix}")
        return None

    def _group(self, group: _Group, default_name: str, node: Node) -> NodeGroup:
        given = group.resources or _Resources()
        cpus = given.CPU if given.cpu is None else given.cpu
        gpus = given.GPU if given.gpu is None else given.gpu
        size = size_of(group.instance_type or "")
        if size is None and (cpus is None or (gpus is None and group.instance_type)):
            problem = (
                f"cannot size the instance type {group.instance_type!r}"
                if group.instance_type
                else f"the {default_name} has no instance_type"
            )
            message = f"{problem}. Give CPU and GPU under resources; they default to 1 and 0."
            self._report("warning", "instance-type-unknown", node.line_of("instance_type"), message)
        size = size or _UNSIZED
        return NodeGroup(
            group.name or default_name,
            *group.bounds(),
            cpus=size.cpus if cpus is None else cpus,
            gpus=size.gpus if gpus is None else gpus,
            resources=(given.custom_resources or {}) | (given.model_extra or {}),
            labels=group.labels or {},
        )

    def _report(self, level: Level, code: str, line: int, message: str) -> None:
        self.findings.append(Finding(None, level, code, str(self._path), line, message))
