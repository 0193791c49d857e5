"""Where a trial's Ray Data work runs: in the lease's spare bundles if they have room, and otherwise outside.

Ray Data leaves its caller's placement group on purpose, and its shuffles ignore the settings that should keep
it inside. So each task and actor that it starts is placed here. This runs in every Ray worker of a lease that
imports `ray.data`, since a dataset may be executed by one of the trial's actors.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import ray
from ray.runtime_env import RuntimeEnv
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from trialyard.engine import outside_work, ray_private, ray_usage, spare
from trialyard.engine.spare import Units, fits, units
from trialyard.engine.worker_launch import MARK_VARIABLE
from trialyard.model.messages import Warned
from trialyard.model.quantities import CPU, GPU, STEP, add_into, describe
from trialyard.trial.session import Session

_ROOM_SECONDS = 30
"""Finding the room reads all the job's actors, so within an execution it is done only this often."""
_STALL_SECONDS = 2
_OBJECTS = "object_store_memory"
_IN_NO_LEASE = {ray_private.SETUP_HOOK_VARIABLE: "", MARK_VARIABLE: "0/0"}


def take_over(lease: int) -> None:
    placer = _Placer()
    ray_private.around_remote_calls(placer.start)
    ray_private.before_each_data_execution(placer.budget)
    outside_work.start_noting(lease)
    if "RAY_TQDM" not in os.environ:
        # Its progress bars are lines of JSON for a Ray driver to draw, which would flood a trial's log.
        ray.data.DataContext.get_current().use_ray_tqdm = False


class _Placer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._room: dict[int, Units] = {}
        self._room_until = 0.0
        self._pool_actors: WeakKeyDictionary[Any, Units] = WeakKeyDictionary()
        """Ray Data's in the spare bundles. It ends one by dropping the handle."""
        self._to_check: list[Units] = []
        self._said: set[str] = set()

    def start(self, module: str, is_actor: bool, options: dict[str, Any], start: Callable[..., Any]) -> Any:
        if _is_shared(module, options):
            # It would inherit this lease's mark and placement group, and be killed while others use it.
            given = dict(options.get("runtime_env") or {})
            environment = RuntimeEnv(**given | {"env_vars": given.get("env_vars", {}) | _IN_NO_LEASE})
            return start(runtime_env=environment, scheduling_strategy="DEFAULT")
        if not _is_ray_data(module) or _is_pinned(options) or not (needs := _needs(options)):
            return start()
        with self._lock:
            room = self._spare_room()
            left = spare.less(room, self._pool_actors.values())
            is_free = any(fits(needs, bundle) for bundle in left.values())
            # A task can share the CPUs of a pool, but nothing else.
            can_share = not is_actor and any(fits(needs, left[i] | {CPU: room[i].get(CPU, 0)}) for i in room)
            if not (is_free or can_share):
                self._note_outside(needs)
                # Without a strategy it would follow this process into the lease.
                return start(scheduling_strategy=options.get("scheduling_strategy") or "DEFAULT")
            # Ray Data adds an estimate of memory to many requests, which few bundles would hold.
            inside = {
                "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, -1, True),
                "memory": None,
            }
            if not is_free:
                # A pool holds the CPUs and waits for this task's output, so the task must share them.
                return start(**inside, num_cpus=0)
            started = start(**inside)
            if is_actor and _amounts(options):
                self._pool_actors[started] = needs
            return started

    def budget(self) -> dict[str, float] | None:
        """Ray Data would otherwise grow its pools and its queues as if it had the whole cluster."""
        with self._lock:
            self._room_until = 0.0
            total: Units = {}
            for bundle in self._spare_room().values():
                add_into(total, bundle)
            if not (cpus := total.get(CPU, 0) / STEP):
                return None
            cluster = ray.cluster_resources()
            objects = cluster[_OBJECTS] * cpus / cluster[CPU]
            return {**cluster, _OBJECTS: objects, **{name: n / STEP for name, n in total.items() if n}}

    @cached_property
    def _group(self) -> Any:
        return spare.group()

    def _spare_room(self) -> dict[int, Units]:
        """What the trial's own actors leave of each spare bundle."""
        if not spare.exists():
            return {}
        if time.monotonic() > self._room_until:
            self._room, self._room_until = spare.room_left(_is_ray_data), time.monotonic() + _ROOM_SECONDS
        return self._room

    def _note_outside(self, needs: Units) -> None:
        if spare.exists():
            self._say(
                f"The trial's spare bundles have no room for Ray Data work that needs {describe(needs)}, so "
                f"it runs outside the trial's lease. To keep it inside, {_ask_for(needs)}."
            )
        if needs not in self._to_check:
            self._to_check.append(needs)
            timer = threading.Timer(_STALL_SECONDS, self._check_for_stall, [needs])
            timer.daemon = True
            timer.start()

    def _check_for_stall(self, needs: Units) -> None:
        with self._lock:
            self._to_check.remove(needs)
        if not has_room_outside(needs):
            self._say(
                f"Ray Data needs {describe(needs)} outside the trial's lease, but leases leave that on no "
                "node. It waits until one ends, which is never if all their trials wait so. To give it room, "
                f"{_ask_for(needs)}, or lower max_concurrent_trials."
            )

    def _say(self, text: str) -> None:
        if text in self._said:
            return
        self._said.add(text)
        if session := Session.current:
            with suppress(OSError):
                session.send(Warned(text, session.trial, key=text))
        else:
            print(text, file=sys.stderr, flush=True)


def has_room_outside(needs: Units) -> bool:
    """Whether some node has that much which no placement group holds."""
    return any(fits(needs, units(node)) for node in ray_usage.left_by_groups())


def _is_ray_data(module: str) -> bool:
    return module.startswith("ray.data.")


def _is_shared(module: str, options: Mapping[str, Any]) -> bool:
    """One of the actors that Ray Data and Ray Train keep for the whole cluster. Those of an operator, such as
    a shuffle's file servers, are one dataset's.
    """
    is_for_all = module.startswith(("ray.data.", "ray.train.")) and not ray_private.is_of_data_operator(
        module
    )
    return is_for_all and options.get("lifetime") == "detached" and bool(options.get("name"))


def _is_pinned(options: Mapping[str, Any]) -> bool:
    """To a placement group of the user's choice, or to certain nodes, as for reading their disks."""
    strategy = options.get("scheduling_strategy")
    if isinstance(strategy, NodeAffinitySchedulingStrategy):
        return not strategy.soft
    return bool(options.get("label_selector")) or not isinstance(strategy, str | None)


def _amounts(options: Mapping[str, Any]) -> dict[str, float]:
    """Those that the options name, but for memory."""
    given = {CPU: options.get("num_cpus"), GPU: options.get("num_gpus"), **(options.get("resources") or {})}
    return {name: amount for name, amount in given.items() if amount is not None}


def _needs(options: Mapping[str, Any]) -> Units:
    """Ray takes 1 CPU unless it is told otherwise. An actor that names nothing needs that only to start."""
    return units({CPU: 1} | _amounts(options))


def _ask_for(needs: Units) -> str:
    names = dict.fromkeys(
        {CPU: "extra_cpu", GPU: "extra_gpu"}.get(n, "extra_custom_resources") for n in needs
    )
    return f"ask for more {' and '.join(names)}, as in resources=ty.Resources(cpu=1, extra_cpu=2)"
