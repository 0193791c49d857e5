"""Ray work that a trial starts inside its own lease."""

import os
from collections.abc import Mapping
from typing import Any

import ray

from trialyard.engine import ray_private
from trialyard.engine.group import Group
from trialyard.engine.spare import fits, units
from trialyard.model.errors import InfeasibleError, InvalidRequestError
from trialyard.model.messages import Setup, trial_id
from trialyard.model.quantities import describe
from trialyard.trial.api import context_env
from trialyard.trial.folder import TRIAL_DIR_VARIABLE

_started: dict[str, Group] = {}


def start_role(
    role: str, setup: Setup, trial: int, actor_class: Any, arguments: Any, keywords: Any
) -> list[Any]:
    """One actor in each bundle of the role, `learners` or `env_runners`."""
    first, count = (
        (1, setup.env_runners) if role == "env_runners" else (1 + setup.env_runners, setup.learners)
    )
    if role in _started:
        raise InvalidRequestError(f"This trial has already called start_{role}, and they hold their bundles.")
    group = _started[role] = Group.current(setup.lease, setup.bundles)
    folder = {TRIAL_DIR_VARIABLE: os.environ[TRIAL_DIR_VARIABLE]}
    variables = (context_env(trial_id(trial), rank, count) | folder for rank in range(count))
    return [
        group.start(actor_class, arguments, keywords, first + rank, env) for rank, env in enumerate(variables)
    ]


def end_roles() -> None:
    while _started:
        _started.popitem()[1].kill_actors()


def refuse_work_without_room(setup: Setup) -> None:
    """Ray would let a task wait for ever for the bundle that the trial itself holds."""
    ours, spare = ray.util.get_current_placement_group(), setup.bundles[setup.world_size :]

    def check(group: Any, resources: Mapping[str, float]) -> None:
        needed = units(resources)
        if group.id != ours.id or not needed:
            return
        if not any(fits(needed, units(bundle)) for bundle in spare):
            asked = describe(needed)
            raise InfeasibleError(
                f"This trial starts a Ray task or actor that needs {asked}, but has no bundle to spare that "
                "could hold it. Ask for room with extra_cpu, extra_gpu or extra_custom_resources, as in "
                "ty.Resources(cpu=1, extra_cpu=2)."
            )

    ray_private.before_scheduling_in_group(check)
