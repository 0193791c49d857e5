"""Ray's own account, as the head reads it: what is held outside leases, and which groups are ours."""

import re
import time
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table, remove_placement_group

from trialyard.engine import outside_work, ray_private, undelivered, variables
from trialyard.model.quantities import STEP
from trialyard.model.slots import lease_of_group

_TIDY_SECONDS = 30
_SHARE = re.compile(r"(.+)_group_([0-9a-f]{36})")


class RayUsage:
    def __init__(self) -> None:
        self._leases: dict[str, int | None] = {}
        """By group id; None for a group that is not ours."""
        self._tidy_at = 0.0
        self._notes = outside_work.Notes()

    def read(self) -> dict[str, Any]:
        totals, available = ray_private.resources_by_node()
        leases: dict[str, int | None] = {}
        outside = {}
        for node, total in totals.items():
            free = available.get(node, {})
            used = {name: amount - free.get(name, 0) for name, amount in total.items() if _is_plain(name)}
            for name, amount in total.items():
                if share := _SHARE.fullmatch(name):
                    resource, group = share.groups()
                    leases[group] = self._leases[group] = self._lease_of(group)
                    if leases[group] is not None and resource in used:
                        used[resource] -= amount
            # Ray adds up memory in floating point, so a few bytes may be left over.
            held = {
                n: round(a * STEP) for n, a in used.items() if a > (1024 if n == "memory" else 0.5 / STEP)
            }
            if held and node in available:
                outside[node] = held
        self._leases = leases
        if time.monotonic() > self._tidy_at:
            self._tidy_at = time.monotonic() + _TIDY_SECONDS
            for namespace in (undelivered.NAMESPACE, variables.NAMESPACE):
                ray_private.forget_dead_drivers(namespace)
        self._notes.add(ray_private.take_keys_from_head(outside_work.NAMESPACE), time.monotonic())
        return {
            "outside": outside,
            "shares": self._notes.shares(outside),
            "leases": sorted({each for each in leases.values() if each is not None}),
            "unattended": undelivered.unattended_leases(),
        }

    def remove_groups(self, leases: set[int]) -> None:
        self.read()
        for group, lease in self._leases.items():
            if lease in leases:
                remove_placement_group(_group(group))

    def _lease_of(self, group: str) -> int | None:
        if group in self._leases:
            return self._leases[group]
        return lease_of_group((placement_group_table(_group(group)) or {}).get("name", ""))


def left_by_groups() -> list[dict[str, float]]:
    """For each node, the most that tasks outside all placement groups could get now."""
    nodes = list(ray_private.resources_by_node()[0].values())
    for total in nodes:
        for share in filter(None, map(_SHARE.fullmatch, total)):
            if share[1] in total:
                total[share[1]] -= total[share[0]]
    return nodes


def _is_plain(name: str) -> bool:
    return "_group_" not in name and not name.startswith("node:") and name != "object_store_memory"


def _group(hex_id: str) -> Any:
    return PlacementGroup(ray.PlacementGroupID.from_hex(hex_id))
