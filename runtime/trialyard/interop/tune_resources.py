"""Tune's ways of asking for resources, as ours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray.tune import PlacementGroupFactory
from ray.tune.execution.placement_groups import resource_dict_to_pg_factory

from trialyard.model.errors import InvalidRequestError
from trialyard.model.resources import Bundles


def from_factory(resources: Any) -> Any:
    """Anything but a `PlacementGroupFactory` is returned as it is."""
    if not isinstance(resources, PlacementGroupFactory):
        return resources
    if resources.head_bundle_is_empty:
        raise InvalidRequestError(
            "A PlacementGroupFactory with an empty first bundle is not supported, since the trial runs in "
            "that "
            "bundle. Give it a little, such as {'CPU': 0.1}."
        )
    if resources != PlacementGroupFactory(resources.bundles, resources.strategy):
        raise InvalidRequestError(
            "A PlacementGroupFactory's arguments beyond bundles and strategy are not supported, since "
            "trialyard "
            "places the group. To choose nodes, use ty.Bundles(bundles, strategy, label_selector={...})."
        )
    return Bundles(resources.bundles, resources.strategy)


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
