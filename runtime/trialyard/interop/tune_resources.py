"""Tune's ways of asking for resources, as ours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray.tune import PlacementGroupFactory
from ray.tune.execution.placement_groups import resource_dict_to_pg_factory

from trialyard.model.errors import InvalidRequestError
from trialyard.model.resources import Bundles

_SMALLEST_BUNDLE = {"memory": 2**20}
"""For an empty first bundle. Ray cannot place one, and even a little CPU might not fit beside the others."""


def all_bundles(factory: Any) -> list[dict[str, float]]:
    """Its own list leaves out an empty first bundle."""
    return [{}, *factory.bundles] if factory.head_bundle_is_empty else list(factory.bundles)


def from_factory(resources: Any) -> Any:
    """Anything but a `PlacementGroupFactory` is returned as it is."""
    if not isinstance(resources, PlacementGroupFactory):
        return resources
    bundles = all_bundles(resources)
    if resources != PlacementGroupFactory(bundles, resources.strategy):
        raise InvalidRequestError(
            "A PlacementGroupFactory's arguments beyond bundles and strategy are not supported, since "
            "trialyard places the group. To choose nodes, use "
            "ty.Bundles(bundles, strategy, label_selector={...})."
        )
    return Bundles([each or _SMALLEST_BUNDLE for each in bundles], resources.strategy)


def from_declared(resources: Any) -> Any:
    """For what `with_resources` or `default_resource_request` declares."""
    if callable(resources) and not isinstance(resources, PlacementGroupFactory):
        return _ByConfig(resources)
    # In Tune's dicts, unlike ours, a CPU that is not named is not asked for.
    return from_factory(resource_dict_to_pg_factory(resources) if isinstance(resources, dict) else resources)


@dataclass(frozen=True)
class _ByConfig:
    function: Callable[[dict[str, Any]], Any]

    def __call__(self, config: dict[str, Any]) -> Any:
        return from_declared(self.function(config))
