"""The dry run that every job goes through."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trialyard.client import connection
from trialyard.model.errors import InvalidRequestError
from trialyard.model.options import resolve_options
from trialyard.model.resources import ResourceSpec, layout_of
from trialyard.model.settings import checked_flag


@dataclass(frozen=True)
class DryRun:
    """What a request would get."""

    options: dict[str, Any]
    """All scheduler options, with their defaults filled in."""
    max_concurrent: int
    """How many such trials the empty cluster could hold at once."""
    nodes: list[str] | None
    """A node for each bundle, or None if a trial could not start now."""


def validate(
    resources: ResourceSpec | None = None, *, adaptive: bool = False, options: Mapping[str, Any] | None = None
) -> DryRun:
    """Checks a request as `run` would, and books nothing.

    Raises `InvalidRequestError` if it is malformed, and `InfeasibleError` if the cluster could never hold it.
    """
    if callable(resources):
        raise InvalidRequestError(
            "validate takes one request, not a function. Call the function with a config."
        )
    request, resolved = layout_of(resources).request, resolve_options(options)
    answer = connection.current().client.validate(request, checked_flag(adaptive, "adaptive"), resolved)
    return DryRun(resolved.as_dict(), answer.max_concurrent, list(answer.nodes) or None)
