"""The local nodes that stand in for a compute file, and the memory that they take."""

import re
from typing import Any

from trialyard.model.errors import InfeasibleError
from trialyard.release.compute import Compute, NodeGroup
from trialyard.text import counted

# Measured on idle nodes, with room for the script and a worker or two on each node.
BASE_MEMORY = 500 * 2**20
NODE_MEMORY = 400 * 2**20


def local_nodes(compute: Compute, wanted: int, available_memory: int) -> list[dict[str, Any]]:
    """LocalCluster's `nodes`: each group at its minimum, then grown in file order to `wanted` nodes in all.

    Nothing autoscales on one machine, so a wait above the minimum has to be met from the start.
    """
    count = max(compute.min_nodes, min(wanted, compute.max_nodes))
    needed = BASE_MEMORY + count * NODE_MEMORY
    if needed > available_memory:
        raise InfeasibleError(
            f"{counted(count, 'node')} would need about {needed / 2**30:,.1f} GiB of memory, "
            f"but this machine has {available_memory / 2**30:,.1f} GiB available. "
            "Use a smaller compute file under smoke_test, or run on a larger cluster with --address."
        )
    nodes = [_node("head", compute.head)]
    extra = count - compute.min_nodes
    for group in compute.workers:
        grown = min(extra, group.maximum - group.minimum)
        extra -= grown
        stem = re.sub(r"[^A-Za-z0-9]+", "-", group.name)[:40].strip("-") or "worker"
        for _ in range(group.minimum + grown):
            nodes.append(_node(f"{stem}-{len(nodes)}", group))
    return nodes


def _node(name: str, group: NodeGroup) -> dict[str, Any]:
    return {
        "name": name,
        "num_cpus": group.cpus,
        "num_gpus": group.gpus,
        "resources": {resource: amount for resource, amount in group.resources.items() if amount},
        "labels": dict(group.labels),
    }
