"""Node and pod lists in the CSV format of Alibaba's 2023 GPU cluster trace."""

import re
from collections.abc import Sequence
from pathlib import Path

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError
from trialyard.model.quantities import CPU, GPU, MEMORY, STEP, make_bundle
from trialyard.model.request import Request
from trialyard.model.specs import NodeSpec
from trialyard.simulator.tables import Row, read_table, whole

MODEL_LABEL = "gpu-model"

_NODE_COLUMNS = ("cpu_milli", "memory_mib", "gpu"), ("sn", "model")
_POD_COLUMNS = ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli"), ("gpu_spec",)
_MILLI = STEP // 1000
_MIB = 2**20 * STEP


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
        gpus = whole(row, "gpu")
        limits.check_count(gpus, limits.GPUS_PER_NODE, "GPUs on one node")
        total = dict(make_bundle(_host_amounts(row) | {GPU: gpus * STEP}))
        return NodeSpec(name, name, total, {MODEL_LABEL: _model(row["model"])} if row.get("model") else {})

    return read_table(path, *_NODE_COLUMNS, node)


def read_pods(path: Path) -> list[Request]:
    """Pods that ask for nothing are left out, since they fit anywhere and change nothing."""
    return [pod for pod in read_table(path, *_POD_COLUMNS, _pod) if pod]


def unknown_models(nodes: Sequence[NodeSpec], pods: Sequence[Request]) -> list[str]:
    """The models that some pod allows and no node has."""
    expressions = {expression for pod in pods for _, expression in pod.selector}
    allowed = {model for expression in expressions for model in expression[len("in(") : -1].split(",")}
    return sorted(allowed - {node.labels.get(MODEL_LABEL, "") for node in nodes})


def _pod(row: Row) -> Request | None:
    devices = whole(row, "num_gpu")
    share = whole(row, "gpu_milli") if devices or row["gpu_milli"] else 0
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
    return {CPU: whole(row, "cpu_milli") * _MILLI, MEMORY: whole(row, "memory_mib") * _MIB}


def _model(text: str) -> str:
    """As a label's value, so `Tesla T4` and `tesla-t4` are one model."""
    model = "-".join(text.upper().split())
    if not re.fullmatch(r"[A-Z0-9]([A-Z0-9_.-]{0,61}[A-Z0-9])?", model):
        raise InvalidRequestError(
            f"{text[:80]!r} is not a GPU model: use up to 63 letters, digits, spaces, '-', '_' and '.'. "
            "Several models in gpu_spec are joined by '|'."
        )
    return model
