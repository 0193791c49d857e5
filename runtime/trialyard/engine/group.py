"""A lease as Ray sees it: a placement group with each bundle pinned to its node, and the actors in it."""

import math
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from trialyard.engine import ray_private, worker_setup
from trialyard.engine.worker_launch import MARK_VARIABLE
from trialyard.model.errors import InvalidRequestError
from trialyard.model.quantities import BUILT_IN, CPU, GPU, MEMORY
from trialyard.model.slots import GROUP_PREFIX

SETUP_HOOK = {ray_private.SETUP_HOOK_VARIABLE: f"{worker_setup.__name__}.join"}
"""The variable that has an actor, and all the Ray work that it starts, call `worker_setup.join`."""
_READY_SECONDS = 5


class Group:
    """Its calls block while Ray's head is away. `remove` may be called from any thread, at any time."""

    def __init__(self, lease: int, bundles: list[dict[str, float]], existing: Any = None) -> None:
        self._lease, self._bundles, self._group = lease, bundles, existing
        self._actors: list[Any] = []
        self._lock = threading.RLock()
        self._removed = False
        self._placing_until = 0.0

    @classmethod
    def current(cls, lease: int, bundles: list[dict[str, float]]) -> "Group":
        """The one that this actor is in."""
        return cls(lease, bundles, ray.util.get_current_placement_group())

    @property
    def placement_group(self) -> Any:
        """For a library that starts its own actors in it."""
        return self._group

    def ray_nodes(self) -> list[str]:
        """Ray's id of each bundle's node."""
        nodes = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        return [nodes[index] for index in range(len(self._bundles))]

    def create(self, ray_nodes: Sequence[str]) -> None:
        pins = [{"ray.io/node-id": node} for node in ray_nodes]
        with self._lock:
            if not self._removed:
                name = f"{GROUP_PREFIX}{self._lease}"
                self._group = ray.util.placement_group(self._bundles, name=name, bundle_label_selector=pins)
                self._placing_until = time.monotonic() + _READY_SECONDS

    def is_honoured(self) -> bool:
        """False if Ray has not placed it in time, as when a plain Ray job took the room or a node died."""
        placed = bool(self._group and self._group.wait(_READY_SECONDS))
        self._placing_until = 0.0
        return placed

    def start(
        self,
        actor_class: Any,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        bundle: int,
        env: Mapping[str, str],
        part: int = 1,
        holds_bundle: bool = True,
        **options: Any,
    ) -> Any:
        """Starts an actor in the bundle. `part` goes into the mark of its processes."""
        if not isinstance(actor_class, type | ray.actor.ActorClass):
            raise InvalidRequestError(f"An actor is made from a class, but this is {actor_class!r}.")
        amounts = self._bundles[bundle]
        held = amounts if holds_bundle else {}
        variables = {**lease_variables(self._lease, part, amounts), **env}
        remote = ray.remote(actor_class) if isinstance(actor_class, type) else actor_class
        environment = options.get("runtime_env", {})
        options["runtime_env"] = environment | {"env_vars": environment.get("env_vars", {}) | variables}
        with self._lock:
            if self._removed:
                raise InvalidRequestError("This lease has ended, so no actor can start in it.")
            actor = remote.options(
                num_cpus=held.get(CPU, 0),
                num_gpus=held.get(GPU, 0),
                memory=held.get(MEMORY),
                resources={name: amount for name, amount in held.items() if name not in BUILT_IN},
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle, True),
                **options,
            ).remote(*arguments, **keywords)
            self._actors.append(actor)
        return actor

    def kill_actors(self) -> None:
        with self._lock:
            while self._actors:
                ray.kill(self._actors.pop())

    def remove(self) -> None:
        with self._lock:
            # Ray loses the resources of a group that is removed while it is being placed, for good.
            if not self._removed and (left := self._placing_until - time.monotonic()) > 0:
                # For a group that the head has removed already, Ray raises a bare Exception.
                with suppress(Exception):
                    self._group.wait(math.ceil(left))
            # These fail only if Ray's head has gone, and the group with it.
            with suppress(ray.exceptions.RayError):
                # Removing a group does not fail the actors that still wait for it.
                self.kill_actors()
                if self._group and not self._removed:
                    ray.util.remove_placement_group(self._group)
            self._removed = True


def thread_variables(amounts: Mapping[str, float]) -> dict[str, str]:
    return dict.fromkeys(worker_setup.THREAD_VARIABLES, str(max(1, math.floor(amounts.get(CPU, 0)))))


def lease_variables(lease: int, part: int, amounts: Mapping[str, float]) -> dict[str, str]:
    """For an actor that holds `amounts`. They mark its processes, so that these end with the lease."""
    return thread_variables(amounts) | SETUP_HOOK | {MARK_VARIABLE: f"{lease}/{part}"}


def is_alive(actor: Any) -> bool:
    """One that is busy or still starting counts as alive."""
    try:
        ray.get(actor.__ray_ready__.remote(), timeout=1)
    except ray.exceptions.GetTimeoutError:
        pass
    except ray.exceptions.RayError:
        return False
    return True
