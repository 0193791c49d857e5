"""A trial's spare bundles, which its Ray Data work and its trainers may use, and the room left in them."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ray

from trialyard.engine import ray_private
from trialyard.engine.worker_setup import SPARE_VARIABLE
from trialyard.model.messages import Setup
from trialyard.model.quantities import STEP, add_into
from trialyard.model.slots import GROUP_PREFIX

Units = dict[str, int]


def variable(setup: Setup) -> dict[str, str]:
    """Tells all the trial's Ray workers of its lease, if the bundles after the first are spare."""
    has_spare = len(setup.bundles) > setup.world_size and not (setup.learners or setup.env_runners)
    return {SPARE_VARIABLE: str(setup.lease) if has_spare else ""}


def exists() -> bool:
    # RLlib asks for plain bundles, and may not yet have started the env runners that they are for.
    return bool(os.environ.get(SPARE_VARIABLE)) and "ray.rllib.algorithms" not in sys.modules


def group() -> Any:
    return ray.util.get_placement_group(f"{GROUP_PREFIX}{os.environ[SPARE_VARIABLE]}")


def room_left(ignores: Callable[[str], bool] = lambda module: False) -> dict[int, Units]:
    """What actors leave of each spare bundle, by its index. It reads all the actors of Ray's job."""
    if not exists():
        return {}
    ours = group()
    room = {index: units(bundle) for index, bundle in enumerate(ours.bundle_specs)}
    names, group_id = {name for bundle in room.values() for name in bundle}, ours.id.hex()

    def held(amounts: Mapping[str, float], share: str) -> Units:
        return units({name: amounts.get(f"{name}_group_{share}", 0) for name in names})

    unplaced = []
    for module, amounts in ray_private.actors_of_this_job():
        if ignores(module) or not (needs := held(amounts, group_id)):
            continue
        index = next((each for each in room if held(amounts, f"{each}_{group_id}")), None)
        if index is None:
            unplaced.append(needs)
        else:
            add_into(room[index], needs, -1)
    return {index: left for index, left in less(room, unplaced).items() if index}


def less(room: Mapping[int, Units], actors: Iterable[Units]) -> dict[int, Units]:
    """For actors whose bundles are not known. Each is taken to be in the first that can hold it."""
    left = {index: dict(bundle) for index, bundle in room.items()}
    for needs in actors:
        add_into(next((bundle for bundle in left.values() if fits(needs, bundle)), {}), needs, -1)
    return left


def units(amounts: Mapping[str, float]) -> Units:
    return {name: round(amount * STEP) for name, amount in amounts.items() if amount}


def fits(needs: Units, room: Units) -> bool:
    return all(room.get(name, 0) >= amount for name, amount in needs.items())
