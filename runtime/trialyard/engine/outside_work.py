"""Tells the head whose Ray Data work runs outside all leases. Ray's own account has only a sum for each node.

While a worker holds anything there, it keeps leaving a note in Ray's head. So one that is killed needs no
clean-up: its notes stop, and the head forgets it.
"""

import json
import os
import threading
import time
from collections.abc import Mapping

import ray

from trialyard.engine import ray_private
from trialyard.model.quantities import STEP, add_into

NAMESPACE = "trialyard-outside"
_NOTE_SECONDS, _BELIEVED_SECONDS = 0.5, 3


def start_noting(lease: int) -> None:
    """In a Ray worker that a lease's trial has started."""
    context = ray.get_runtime_context()
    if not (context.get_actor_id() and context.get_placement_group_id()):
        threading.Thread(target=_note, args=[lease, context.get_node_id()], daemon=True).start()


def _note(lease: int, node: str) -> None:
    while True:
        held = ray_private.held_by_this_worker()
        if units := {name: round(amount * STEP) for name, amount in held.items() if "_group_" not in name}:
            # All is in the key, so that the head reads every note with one call.
            ray_private.store_in_head(json.dumps([node, os.getpid(), lease, units]), b"", NAMESPACE)
        time.sleep(_NOTE_SECONDS)


class Notes:
    """The head's side."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, int], tuple[float, int, dict[str, int]]] = {}
        """By node and pid: when it was read, the lease, and what the worker holds."""

    def add(self, notes: list[str], now: float) -> None:
        for node, pid, lease, units in map(json.loads, notes):
            self._latest[node, pid] = now, lease, units
        self._latest = {key: each for key, each in self._latest.items() if now < each[0] + _BELIEVED_SECONDS}

    def shares(self, outside: Mapping[str, Mapping[str, int]]) -> list[tuple[str, int, dict[str, int]]]:
        """Divides each node's outside use among leases. Notes lag behind, so they may claim more than is in
        use: the newest come first.
        """
        left = {node: dict(units) for node, units in outside.items()}
        shares: dict[tuple[str, int], dict[str, int]] = {}
        for (node, _), (_, lease, units) in sorted(self._latest.items(), key=lambda each: -each[1][0]):
            unclaimed = left.get(node, {})
            if share := {name: min(n, unclaimed[name]) for name, n in units.items() if unclaimed.get(name)}:
                add_into(unclaimed, share, -1)
                add_into(shares.setdefault((node, lease), {}), share)
        return [(node, lease, shares[node, lease]) for node, lease in sorted(shares)]
