"""What the core's benchmarks share: their arguments, and a made-up trace for when none is given."""

import argparse
import json
import os
from pathlib import Path
from random import Random

from trialyard.model.errors import TrialyardError
from trialyard.model.quantities import CPU, GPU, MEMORY, STEP, make_bundle
from trialyard.model.request import Request
from trialyard.model.specs import NodeSpec
from trialyard.simulator.trace import read_nodes, read_pods

_GIB = 2**30
# CPUs, GiB and GPUs, with how many there are. Roughly the proportions of Alibaba's 2023 trace.
_MACHINES = {(96, 384, 8): 600, (64, 256, 2): 130, (104, 512, 2): 390, (32, 128, 4): 60, (8, 32, 1): 33}
# GPUs, with how often they are asked for.
_ASKED = {
    0: 13,
    0.05: 1,
    0.16: 2,
    0.23: 2,
    0.32: 4,
    0.47: 10,
    0.65: 4,
    0.81: 15,
    1: 48,
    2: 0.3,
    4: 0.2,
    8: 0.5,
}


def read_arguments(description):
    """Returns whether this is a smoke run, the nodes, and the pod lists by name."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("nodes", nargs="?", type=Path, help="a node list, as `trialyard simulate` takes")
    parser.add_argument("pods", nargs="*", type=Path, help="pod lists; without files, a trace is made up")
    parser.add_argument(
        "--smoke-test", dest="smoke", action="store_true", help="a tenth of the nodes, briefly"
    )
    given = parser.parse_args()
    if given.nodes and not given.pods:
        parser.error("give at least one pod list after the node list")
    try:
        nodes = read_nodes(given.nodes) if given.nodes else made_up_nodes()
        lists = {path.stem: read_pods(path) for path in given.pods} or {"made-up": made_up_pods()}
    except TrialyardError as error:
        parser.error(str(error))
    return given.smoke, nodes[::10] if given.smoke else nodes, lists


def write_figures(figures):
    if path := os.environ.get("TEST_OUTPUT_JSON"):
        Path(path).write_text(json.dumps(figures, indent=2))


def _bundle(cpus, gib, gpus):
    return make_bundle({CPU: round(cpus * STEP), MEMORY: gib * _GIB * STEP, GPU: round(gpus * STEP)})


def made_up_nodes():
    machines = [machine for machine, count in _MACHINES.items() for _ in range(count)]
    return [NodeSpec(f"node-{n}", f"node-{n}", dict(_bundle(*each)), {}) for n, each in enumerate(machines)]


def made_up_pods():
    chance, pods = Random(0), []
    for gpus in chance.choices(list(_ASKED), list(_ASKED.values()), k=8000):
        cpus = chance.choice([4, 8, 8, 12, 12, 16] if gpus else [8, 12, 32]) * (0.5 if 0 < gpus < 1 else 1)
        cpus = gpus * 8 if gpus > 1 else cpus
        pods.append(Request((_bundle(cpus, int(cpus) * chance.choice([2, 4]), gpus),)))
    return pods
