"""Turns Ray Train's `ScalingConfig` into a request."""

from collections.abc import Collection
from typing import Any

from trialyard.interop import train_private
from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError
from trialyard.model.labels import ACCELERATOR_LABEL, parse_selector
from trialyard.model.quantities import make_bundle, parse_amounts
from trialyard.model.request import PACK, Request


def request_of(scaling: Any, adaptive: bool, resource_names: Collection[str]) -> Request:
    """A bundle for each worker. `resource_names` are those that the cluster's nodes have."""
    if scaling.use_tpu and scaling.topology:
        raise InvalidRequestError(
            "ScalingConfig's topology is not supported, since Ray Train reserves a TPU slice outside any "
            "lease. Give the nodes a custom resource, and ask for it in resources_per_worker."
        )
    least, most, strategy = max(1, scaling.min_workers), scaling.max_workers, scaling.placement_strategy
    limits.check_count(most, limits.BUNDLES_PER_REQUEST, "workers in one trainer")
    if most > least and not adaptive:
        raise InvalidRequestError(
            f"num_workers={scaling.num_workers} is resized by checkpoint and restart, so the job must be "
            "adaptive. Pass --adaptive or adaptive=True, or give one number."
        )
    if most > least and strategy != PACK:
        raise InvalidRequestError(
            f"A range of num_workers is placed with PACK, but placement_strategy is {strategy!r}. Leave that "
            "out, or give one number."
        )
    amounts, labels = train_private.resources_per_worker(scaling), _labels(scaling.label_selector)
    accelerator = f"accelerator_type:{scaling.accelerator_type}"
    if scaling.accelerator_type and accelerator not in resource_names:
        del amounts[accelerator]
        labels = {ACCELERATOR_LABEL: scaling.accelerator_type} | labels
    bundle = make_bundle(parse_amounts(amounts, "resources_per_worker"))
    gang = least if strategy == PACK else 0
    return Request((bundle,) * least, strategy, parse_selector(labels), gang, most - least)


def _labels(selector: Any) -> dict[str, str]:
    if not isinstance(selector, list):
        return dict(selector or {})
    if any(each != selector[0] for each in selector):
        raise InvalidRequestError(
            "A label_selector that differs between workers is not supported, since a request has one for all "
            "its bundles. Give one dict, such as {'zone': 'in(east,west)'}."
        )
    return dict(selector[0])
