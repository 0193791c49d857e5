"""What an administrator sets for each queue."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from trialyard.model import limits
from trialyard.model.checks import finite_number
from trialyard.model.durations import duration_seconds
from trialyard.model.errors import InvalidRequestError, did_you_mean
from trialyard.model.options import DEFAULT_QUEUE, check_priority
from trialyard.model.quantities import CPU, GPU, GPU_MEMORY, Amounts, describe, parse_amounts


@dataclass(frozen=True)
class QueueConfig:
    guarantee: Amounts = field(default_factory=dict)
    limit: Amounts = field(default_factory=dict)
    weight: float = 1
    max_priority: int | None = None
    users: tuple[str, ...] | None = None
    """Who may use it, beside admins. None is everyone."""
    user_limit: Amounts = field(default_factory=dict)
    max_trial_time: float = 0
    """In seconds. 0 is no limit."""
    idle_gpu_timeout: float = 0
    """In seconds. With 0, no lease is asked back for its idle GPUs."""


def parse_queues(given: object) -> dict[str, QueueConfig]:
    """The queues of a cluster. `default` always exists, and may be configured like any other."""
    if not isinstance(given, Mapping | None):
        raise InvalidRequestError(f"queues must map names to settings, but is {given!r}.")
    queues = {DEFAULT_QUEUE: QueueConfig()}
    for name, settings in (given or {}).items():
        try:
            queues[limits.check_name(name, "A queue's name")] = parse_queue(settings)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"Queue {name!r}: {error}") from None
    return queues


def parse_queue(settings: object) -> QueueConfig:
    if not isinstance(settings, Mapping | None):
        raise InvalidRequestError(f"its settings must be a mapping, but are {settings!r}.")
    known = [each.name for each in fields(QueueConfig)]
    for key in settings or ():
        if key not in known:
            raise InvalidRequestError(f"there is no setting {key!r}.{did_you_mean(str(key), known)}")
    if settings and settings.get("users", ()) is None:
        raise InvalidRequestError("users is empty. Write [] for admins alone, or leave it out for everyone.")
    given = {key: value for key, value in (settings or {}).items() if value is not None}
    for amounts in (given.get(key) for key in ("guarantee", "limit", "user_limit")):
        if isinstance(amounts, Mapping) and (
            GPU_MEMORY in amounts or isinstance(amounts.get("gpu_memory"), str)
        ):
            raise InvalidRequestError(f"a request by {GPU_MEMORY} counts as its share of a GPU. Write {GPU}.")
    guarantee = {k: v for k, v in parse_amounts(given.get("guarantee", {}), "guarantee").items() if v}
    limit = parse_amounts(given.get("limit", {}), "limit")
    user_limit = parse_amounts(given.get("user_limit", {}), "user_limit")
    for name in (*guarantee, *limit, *user_limit):
        if (meant := name.upper().removeprefix("NUM_").removesuffix("S")) in (CPU, GPU) and meant != name:
            raise InvalidRequestError(f"{name!r} would be a custom resource. Write {meant}.")
    for name, units in guarantee.items():
        if units > limit.get(name, units):
            raise InvalidRequestError(
                f"its guarantee of {describe({name: units})} is above its limit of "
                f"{describe({name: limit[name]})}."
            )
    weight = finite_number(given.get("weight", 1), "weight", least=0.001)
    ceiling = check_priority(given["max_priority"], "max_priority") if "max_priority" in given else None
    users = _user_names(given["users"]) if "users" in given else None
    seconds = (
        duration_seconds(given[key], key) if key in given else 0
        for key in ("max_trial_time", "idle_gpu_timeout")
    )
    return QueueConfig(guarantee, limit, weight, ceiling, users, user_limit, *seconds)


def _user_names(given: object) -> tuple[str, ...]:
    if not isinstance(given, list | tuple):
        raise InvalidRequestError(f"users must be a list such as [ada, ben], but is {given!r:.200}.")
    limits.check_count(len(given), limits.USERS, "users")
    for name in given:
        if not isinstance(name, str):
            raise InvalidRequestError(f"users holds {name!r:.200}, which is not text. Put it in quotes.")
    return tuple(dict.fromkeys(map(limits.check_user_name, given)))
