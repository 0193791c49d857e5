"""The cluster's file, which `trialyard start --head` and `trialyard reload` read."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict

from trialyard.model.checks import whole_number
from trialyard.model.durations import duration_seconds
from trialyard.model.errors import InvalidRequestError
from trialyard.model.limits import check_name
from trialyard.model.queues import parse_queue, parse_queues
from trialyard.userfiles.yaml_file import load_model


def _checked_setting(key: str) -> Any:
    def check(value: Any) -> Any:
        parse_queue({key: value})
        return value

    return Annotated[Any, AfterValidator(check)]


def _checked_queue(queue: "_Queue | None") -> Any:
    parse_queue(settings := queue.model_dump(exclude_none=True) if queue else {})
    return settings


class _Queue(BaseModel):
    model_config = ConfigDict(extra="forbid")

    guarantee: _checked_setting("guarantee") = None  # type: ignore[valid-type]
    limit: _checked_setting("limit") = None  # type: ignore[valid-type]
    weight: _checked_setting("weight") = None  # type: ignore[valid-type]
    max_priority: _checked_setting("max_priority") = None  # type: ignore[valid-type]
    users: _checked_setting("users") = None  # type: ignore[valid-type]
    user_limit: _checked_setting("user_limit") = None  # type: ignore[valid-type]
    max_trial_time: _checked_setting("max_trial_time") = None  # type: ignore[valid-type]
    idle_gpu_timeout: _checked_setting("idle_gpu_timeout") = None  # type: ignore[valid-type]


_QueueName = Annotated[str, AfterValidator(lambda name: check_name(name, "A queue's name"))]


def _checked_folder(path: str) -> str:
    if not path.strip() or "://" in path or "\0" in path:
        raise InvalidRequestError(f"expected a folder of the head, but it is {path!r}.")
    return path


def _checked_half_life(value: Any) -> Any:
    if value is not None:
        duration_seconds(value, "it")
    return value


class _Config(BaseModel):
    model_config = ConfigDict(extra="forbid")

    queues: dict[_QueueName, Annotated[_Queue | None, AfterValidator(_checked_queue)]] | None = None
    storage_path: Annotated[str, AfterValidator(_checked_folder)] | None = None
    max_drivers: Annotated[Any, AfterValidator(lambda n: n if n is None else whole_number(n, "it", 1))] = None
    fair_share_half_life: Annotated[Any, AfterValidator(_checked_half_life)] = None
    enforce_memory: bool | None = None


def read_config(path: Path) -> dict[str, Any]:
    """Checks the file, and returns all its keys as plain data, with None for those that it leaves out."""
    config = load_model(path, _Config)
    parse_queues(config.queues)
    return dict(config)
