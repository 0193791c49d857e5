"""Between the model's values and the wire's messages. What comes off the wire is checked here."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError
from trialyard.model.job_updates import Change, Controls, Speed
from trialyard.model.labels import parse_labels, parse_selector
from trialyard.model.options import DECLARED, Options, resolve_options
from trialyard.model.quantities import GPU, STEP, make_bundle, resource_name
from trialyard.model.request import PACK, Request
from trialyard.model.specs import JobSpec, NodeSpec
from trialyard.rpc import manager_pb2 as pb

_HUGE = 1e100
"""Measured seconds and rates stay below this, so that fitting a curve to them cannot overflow."""


def amounts_from(amounts: Mapping[str, int]) -> dict[str, int]:
    limits.check_count(len(amounts), limits.NAMES_PER_MAPPING, "resource names")
    for name, units in amounts.items():
        if not 0 <= units <= limits.AMOUNT * STEP:
            raise InvalidRequestError(f"{resource_name(name)} has the amount {units / STEP:g}.")
    return {resource_name(name): units for name, units in sorted(amounts.items()) if units}


def text_from(text: str, what: str) -> str:
    limits.check_count(len(text), limits.TEXT_LENGTH, f"characters in {what}")
    return text


def request_to(request: Request) -> pb.Request:
    return pb.Request(
        bundles=[pb.Bundle(amounts=dict(bundle)) for bundle in request.bundles],
        strategy=request.strategy,
        label_selector=dict(request.selector),
        gang=request.gang,
        spare=request.spare,
        colocate=request.colocate,
    )


def request_from(message: pb.Request) -> Request:
    limits.check_count(len(message.bundles), limits.BUNDLES_PER_REQUEST, "bundles in one request")
    return Request(
        tuple(make_bundle(amounts_from(bundle.amounts)) for bundle in message.bundles),
        limits.check_name(message.strategy or PACK, "strategy"),
        parse_selector(dict(message.label_selector)),
        message.gang,
        message.spare,
        message.colocate,
    )


def options_to(options: Options) -> pb.Options:
    return pb.Options(**options.as_dict())


def options_from(message: pb.Options) -> Options:
    return resolve_options({name: getattr(message, name) for name in Options().as_dict()})


def job_spec_to(spec: JobSpec) -> pb.JobSpec:
    fields: dict[str, Any] = vars(spec) | {"options": options_to(spec.options)}
    return pb.JobSpec(**fields)


def job_spec_from(message: pb.JobSpec) -> JobSpec:
    limits.check_count(max(message.trials, message.num_samples, message.grid_size), limits.TRIALS, "trials")
    return JobSpec(
        limits.check_name(message.key, "A job's key"),
        limits.check_name(message.name, "A job's name"),
        options_from(message.options),
        message.adaptive,
        message.pinned,
        text_from(message.driver_node, "a node's id"),
        text_from(message.path, "a job's path"),
        message.num_samples,
        message.grid_size,
        message.trials,
        message.max_concurrent_trials,
        tuple(given_options(message.options, message.given_options)),
        text_from(message.script, "a job's id"),
        message.driver,
        message.is_exec,
        message.progress_metric and limits.check_name(message.progress_metric, "progress_metric"),
    )


def speed_to(speed: Speed) -> pb.Speed:
    fields: dict[str, Any] = speed._asdict() | {"rates": dict(speed.rates), "expired": dict(speed.expired)}
    return pb.Speed(**fields)


def speed_from(message: pb.Speed) -> Speed:
    seconds = message.restart_seconds, message.replica_seconds, message.attempt_seconds
    if not all(0 <= each < _HUGE for each in seconds):
        raise InvalidRequestError("The seconds of a trial's speed must be finite, and 0 or more.")
    return Speed(_rates_from(message.rates), *seconds, _rates_from(message.expired))


def _rates_from(by_size: Mapping[int, float]) -> tuple[tuple[int, float], ...]:
    """A trial may report any numbers, so a rate that no curve could be fitted to is left out, not refused."""
    limits.check_count(len(by_size), limits.BUNDLES_PER_REQUEST, "measured sizes")
    return tuple(sorted(each for each in by_size.items() if each[0] and 1 / _HUGE < each[1] < _HUGE))


def given_options(options: pb.Options, names: Iterable[str]) -> dict[str, Any]:
    given = {name: getattr(options, name) if name in DECLARED else None for name in names}
    resolve_options(given)
    return given


def controls_from(message: pb.Controls) -> Controls:
    cap = message.max_concurrent_trials if message.HasField("max_concurrent_trials") else None
    return Controls(message.revision, message.paused, cap, message.num_samples, tuple(message.stopped))


def change_to(job: str, change: Change) -> pb.SteerRequest:
    options = options_to(resolve_options(change.options))
    fields: dict[str, Any] = vars(change) | {"options": options, "given_options": list(change.options)}
    return pb.SteerRequest(job=job, **fields)


def change_from(message: pb.SteerRequest) -> Change:
    return Change(
        message.paused if message.HasField("paused") else None,
        given_options(message.options, message.given_options),
        message.max_concurrent_trials if message.HasField("max_concurrent_trials") else None,
        message.add_samples,
        message.stop_trial if message.HasField("stop_trial") else None,
    )


def node_spec_to(spec: NodeSpec) -> pb.NodeSpec:
    return pb.NodeSpec(**vars(spec))


def node_spec_from(message: pb.NodeSpec) -> NodeSpec:
    total = amounts_from(message.total)
    gpus, fraction = divmod(total.get(GPU, 0), STEP)
    limits.check_count(max(gpus, len(message.gpu_ids)), limits.GPUS_PER_NODE, "GPUs on one node")
    if fraction:
        raise InvalidRequestError("A node has a whole number of GPUs.")
    if {len(message.gpu_models), len(message.gpu_memory_bytes)} - {0, gpus}:
        raise InvalidRequestError("A node gives the models and the memory of all its GPUs, or of none.")
    return NodeSpec(
        limits.check_name(message.name, "A node's name"),
        limits.check_name(message.ray_id, "A node's id"),
        total,
        parse_labels(dict(sorted(message.labels.items()))),
        text_from(message.ip, "a node's address"),
        message.agent_pid,
        text_from(message.head_id, "a node's id"),
        text_from(message.ray_address, "a node's address"),
        tuple(limits.check_name(each, "A GPU's id") for each in message.gpu_ids),
        tuple(text_from(each, "a node's temporary folder") for each in message.temp_folders),
        text_from(message.tls_folder, "a node's folder of certificates"),
        tuple(text_from(each, "a GPU's model") for each in message.gpu_models),
        tuple(message.gpu_memory_bytes),
        text_from(message.driver_problem, "a driver's problem"),
    )


def options_under_script(own: Options, script: pb.JobSpec) -> Options:
    """For a job that a submitted script begins. Those that were given with `-cfg` beat the script's own."""
    wait = max(own.node_wait_timeout, script.options.node_wait_timeout)
    return replace(
        replace(own, **given_options(script.options, script.given_options)), node_wait_timeout=wait
    )
