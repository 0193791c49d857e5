"""What an administrator sets for each queue."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from trialyard.model import limits
from trialyard.model.checks import finite_number
from trialyard.model.errors import InvalidRequestError, did_you_mean
from trialyard.model.options import DEFAULT_QUEUE, check_priority
from trialyard.model.quantities import CPU, GPU, Amounts, describe, parse_amounts


@dataclass(frozen=True)
class QueueConfig:
    guarantee: Amounts = field(default_factory=dict)
    limit: Amounts = field(default_factory=dict)
    weight: float = 1
    max_priority: int | None = None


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
    given = {key: value for key, value in (settings or {}).items() if value is not None}
    guarantee = {k: v for k, v in parse_amounts(given.get("guarantee", {}), "guarantee").items() if v}
    limit = parse_amounts(given.get("limit", {}), "limit")
    for name in (*guarantee, *limit):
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
    return QueueConfig(guarantee, limit, weight, ceiling)
