"""Has a Ray worker get its GPUs from the node's agent, since on our nodes Ray only counts them.

`node/gpu_table.py` is the other side. The devices are this worker's until it closes the connection.
"""

import json
import os
import re
import select
import socket
import sys
from typing import Any

import ray
from ray._private import utils, worker
from ray.util.placement_group import PlacementGroup

_IN_BUNDLE = re.compile(r"GPU_group_(\d+)_([0-9a-f]+)")
_PATIENCE_MS = 5000
_WAITING = (
    "This Ray worker waits for {amount:g} GPU on its node: what is free there is split over devices, or a "
    "device has a problem. See `trialyard status`."
)


class _Claim:
    def __init__(self) -> None:
        self.ids: list[str] = []
        self._link: socket.socket | None = None

    def take(self) -> None:
        """As Ray would keep a task waiting, this waits while no device has room for it."""
        if self._link or not (question := _question()):
            return
        self._link = link = socket.socket(socket.AF_UNIX)
        link.settimeout(None)  # The task before may have set a default.
        link.connect(f"\0{os.environ['TRIALYARD_AGENT']}")
        link.sendall(f"{json.dumps({'gpus': question})}\n".encode())
        answer = select.poll()
        answer.register(link, select.POLLIN)
        if not answer.poll(_PATIENCE_MS):
            print(_WAITING.format(**question), file=sys.stderr, flush=True)
        with link.makefile("rb") as lines:
            self.ids = json.loads(lines.readline())

    def release(self) -> None:
        self.close_link()
        self.ids = []

    def close_link(self) -> None:
        if self._link:
            self._link.close()
        self._link = None


def _question() -> dict[str, Any] | None:
    for name, parts in worker.global_worker.core_worker.resource_ids().items():
        amount = sum(part for _, part in parts)
        if name == "GPU":
            return {"amount": amount, "group": "", "bundle": 0}
        if match := _IN_BUNDLE.fullmatch(name):
            group = ray.util.placement_group_table(PlacementGroup(ray.PlacementGroupID.from_hex(match[2])))
            return {"amount": amount, "group": group["name"], "bundle": int(match[1])}
    return None


def _install() -> None:
    claim, ids_by_ray = _Claim(), worker.Worker.get_accelerator_ids_for_accelerator_resource
    set_visible, reset_visible = utils.set_visible_accelerator_ids, utils.reset_visible_accelerator_env_vars

    def ids(self: Any, resource_name: str, resource_regex: str) -> Any:
        if resource_name != "GPU":
            return ids_by_ray(self, resource_name, resource_regex)
        # Ray gives numbers, unless the node was started with a list of its visible devices.
        is_text = self.original_visible_accelerator_ids.get("GPU") is not None
        return [int(each) if each.isdigit() and not is_text else each for each in claim.ids]

    def before_task() -> Any:
        claim.take()
        return set_visible()

    def after_task(variables: Any) -> None:
        reset_visible(variables)
        claim.release()

    worker.Worker.get_accelerator_ids_for_accelerator_resource = ids
    utils.set_visible_accelerator_ids, utils.reset_visible_accelerator_env_vars = before_task, after_task
    # A child that outlived the worker would otherwise keep its devices from the next one.
    os.register_at_fork(after_in_child=claim.close_link)


_install()
