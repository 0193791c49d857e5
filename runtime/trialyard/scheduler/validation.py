"""Whether a request could ever be granted, and the dry run built on that."""

from collections import Counter
from dataclasses import dataclass

from trialyard.model.errors import InfeasibleError, InvalidRequestError, did_you_mean
from trialyard.model.labels import ACCELERATOR_LABEL, mismatch
from trialyard.model.options import Options
from trialyard.model.quantities import BUILT_IN, GPU, GPU_MEMORY, STEP, Bundle, describe, total_of
from trialyard.model.request import STRICT_PACK, STRICT_SPREAD, Request
from trialyard.model.resources import ARGUMENT_NAMES
from trialyard.scheduler.free_resources import FreeResources
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.placement import Placement, can_place, place
from trialyard.scheduler.policy import BestFit
from trialyard.scheduler.pool import Pool
from trialyard.scheduler.quota import unguaranteed
from trialyard.scheduler.state import Queue
from trialyard.scheduler.variants import Variant, variants_of

_WAIT = "set node_wait_timeout if {} on its way."


@dataclass(frozen=True)
class DryRun:
    max_concurrent: int
    nodes: list[str] | None
    missing: str = ""
    """Why the nodes that have joined could never hold it, if they could not."""


def queue_for(ledger: Ledger, options: Options) -> Queue:
    queues = {name: queue for name, queue in ledger.queues.items() if not queue.retired}
    queue = queues.get(options.queue)
    if queue is None:
        raise InvalidRequestError(
            f"There is no queue {options.queue!r}.{did_you_mean(options.queue, queues)} "
            f"This cluster has: {', '.join(queues)}."
        )
    ceiling = queue.config.max_priority
    if ceiling is not None and options.priority > ceiling:
        raise InvalidRequestError(
            f"Priority {options.priority} is above the maximum of queue {queue.name!r}, which is {ceiling}. "
            "Lower it, or use another queue."
        )
    return queue


def check_permanent_limits(ledger: Ledger, queue: Queue, request: Request, adaptive: bool) -> None:
    """Raises if the request could never be granted, whatever nodes joined."""
    if request.spare and not adaptive:
        raise InvalidRequestError(
            "A range of learners or replicas is resized by checkpoint and restart, so it needs "
            "adaptive=True. Set that, or give one number."
        )
    if not (queue.config.limit or queue.config.user_limit):
        return
    least = variants_of(ledger.empty, request)[-1].amounts
    if GPU_MEMORY in total_of(request.bundles) and not can_place(ledger.empty, request):
        least = least | {GPU: 1}  # Its share of the devices that may yet join is not known.
    for limits, verb in ((queue.config.limit, "is limited"), (queue.config.user_limit, "limits each user")):
        for name, units in least.items():
            if units > (limit := limits.get(name, units)):
                raise InfeasibleError(
                    f"each trial needs {describe({name: units})}, but queue {queue.name!r} {verb} to "
                    f"{describe({name: limit})}.\nAsk for less, or use another queue."
                )


def missing_nodes(ledger: Ledger, queue: Queue, request: Request, adaptive: bool) -> str:
    """Why the living nodes could never hold the request, with the fix; empty if they could."""
    if not can_place(ledger.empty, request):
        return _why_no_placement(ledger, request)
    if adaptive or not ledger.has_quotas:
        return ""
    for name, units in variants_of(ledger.empty, request)[-1].amounts.items():
        if units > (most := _non_adaptive_ceiling(ledger, queue, name, units)):
            return (
                f"each trial needs {describe({name: units})}, but non-adaptive work in queue {queue.name!r} "
                f"may hold {describe({name: most})}: the rest is guaranteed to other queues.\n"
                "Set adaptive=True to borrow it, ask for less, or use a queue with a guarantee."
            )
    return ""


def dry_run(
    ledger: Ledger, request: Request | None, adaptive: bool, options: Options, user: str = ""
) -> DryRun:
    """With no request, as for a sweep whose requests depend on its configs, only the options are judged."""
    queue = queue_for(ledger, options)
    if request is None:
        return DryRun(0, None)
    check_permanent_limits(ledger, queue, request, adaptive)
    if missing := missing_nodes(ledger, queue, request, adaptive):
        return DryRun(0, None, missing)
    variants = variants_of(ledger.empty, request)
    allowed = next(
        (each for each in variants if not ledger.excess(queue, user, adaptive, each.amounts)), None
    )
    placement = place(ledger.pool, allowed.request) if allowed else None
    most = _most_at_once(ledger, queue, variants, adaptive)
    return DryRun(most, [piece.node for piece in placement] if placement else None)


def _most_at_once(ledger: Ledger, queue: Queue, variants: list[Variant], adaptive: bool) -> int:
    """In the empty cluster. Quotas go furthest if the largest GPUs are filled first."""
    most, held = 0, Counter[str]()
    for request, amounts in reversed(variants):
        more = _count_in_empty_cluster(ledger, request) - most
        for name, units in amounts.items():
            wanted = held[name] + more * units
            ceilings = [limits.get(name, wanted) for limits in (queue.config.limit, queue.config.user_limit)]
            if not adaptive:
                ceilings.append(_non_adaptive_ceiling(ledger, queue, name, wanted))
            more = max(0, min(more, (min(ceilings) - held[name]) // units))
        most += more
        held.update({name: more * units for name, units in amounts.items()})
    return most


def _non_adaptive_ceiling(ledger: Ledger, queue: Queue, name: str, otherwise: int) -> int:
    common = unguaranteed(ledger.queues.values(), ledger.pending.capacity, name)
    return otherwise if common is None else common + queue.config.guarantee.get(name, 0)


def _count_in_empty_cluster(ledger: Ledger, request: Request) -> int:
    groups = list(ledger.empty.groups(request.selector))
    if len(request.bundles) == 1:
        return sum(group.free.copies(request.bundles[0]) * len(group.nodes) for group in groups)
    # Nodes of one group fill up alike, so only what is left over needs a search across nodes.
    held, left_over = 0, Pool(BestFit())
    for group in groups:
        alone = Pool(BestFit())
        alone.set("", group.free)
        held += _fill(alone, request) * len(group.nodes)
        for name in group.nodes:
            left_over.set(name, alone.free_by_node[""])
    return held + _fill(left_over, request)


def _fill(pool: Pool, request: Request) -> int:
    held = 0
    while placement := place(pool, request):
        # Tiny requests are taken many at a time, or counting them would take a step each.
        times = max(1, _repeats(pool, placement) // 2)
        for name, bundle, devices in placement:
            pool.set(name, pool.free_by_node[name].take(tuple((k, v * times) for k, v in bundle), devices))
        held += times
    return held


def _repeats(pool: Pool, placement: Placement) -> int:
    """How often the placement fits on the very same nodes and devices."""
    plain: Counter[tuple[str, str]] = Counter()
    on_device: Counter[tuple[str, int]] = Counter()
    for node, bundle, devices in placement:
        for name, units in bundle:
            if name == GPU:
                on_device.update({(node, device): min(units, STEP) for device in devices})
            else:
                plain[node, name] += units
    return min(
        [pool.free_by_node[node].amount(name) // units for (node, name), units in plain.items()]
        + [pool.free_by_node[node].devices[device] // units for (node, device), units in on_device.items()]
    )


def _why_no_placement(ledger: Ledger, request: Request) -> str:
    free_by_node = ledger.empty.free_by_node
    if not free_by_node:
        return "the cluster has no living node.\nStart one, or " + _WAIT.format("one is")
    needed = total_of(request.bundles)
    if needed.keys() & {GPU, GPU_MEMORY} and (why := _why_no_gpu(ledger, request)):
        return why
    for name in needed:
        if name != GPU_MEMORY and name not in ledger.pending.capacity:
            hint = _hint_for(name, [*ledger.pending.capacity, *ARGUMENT_NAMES])
            return (
                f"each trial needs {describe({name: needed[name]})}, but no node has any {name!r}.{hint}\n"
                f"The cluster has {describe(ledger.pending.capacity)}. Ask for those, or "
                + _WAIT.format("a node with it is")
            )
    matching = {
        name: free for name, free in free_by_node.items() if not mismatch(request.selector, free.labels)
    }
    if not matching:
        wanted = ", ".join(f"{key}={value}" for key, value in request.selector)
        present = sorted(
            {f"{key}={value}" for free in free_by_node.values() for key, value in free.labels.items()}
        )
        return (
            f"each trial needs a node with the labels {wanted}, but none matches. The labels here are: "
            f"{', '.join(present[:20]) or 'none'}.\nChange label_selector, or "
            + _WAIT.format("such a node is")
        )
    which = "matching node" if request.selector else "node"
    for bundle in dict.fromkeys(request.bundles):
        if all(free.short(bundle) for free in matching.values()):
            return _too_large(bundle, matching, which, "split it with ty.Bundles")
    if request.strategy == STRICT_PACK:
        return _too_large(tuple(needed.items()), matching, which, "use the PACK strategy")
    gang = request.bundles[request.first_rank :]
    if request.colocate and not any(free.take_all(gang) for free in matching.values()):
        return _too_large(tuple(total_of(gang).items()), matching, which, "drop colocate=True")
    return _too_many(request, matching, which) + "\nAsk for less, or " + _WAIT.format("another node is")


def _hint_for(unknown: str, known: list[str]) -> str:
    if unknown.lower() == "gpu_memory":
        return " To ask for GPU memory, give ty.Resources or a dict a size with its unit, such as '10GiB'."
    if unknown.startswith("accelerator_type:"):
        return f" For a model, use label_selector={ {ACCELERATOR_LABEL: unknown.partition(':')[2]} }."
    return "" if unknown in BUILT_IN else did_you_mean(unknown.removeprefix("num_"), known)


def _why_no_gpu(ledger: Ledger, request: Request) -> str:
    """Empty unless the cause is a driver that does not work, or the memory of the devices."""
    specs = [ledger.nodes[name].spec for name in ledger.empty.free_by_node]
    broken = next((spec for spec in specs if spec.driver_problem), None)
    if broken and GPU not in ledger.pending.capacity:
        return f"each trial needs a GPU, but none works. On node {broken.name}, {broken.driver_problem}."
    asked = max(dict(bundle).get(GPU_MEMORY, 0) for bundle in request.bundles)
    sizes = [group.free.amount(GPU_MEMORY) for group in ledger.empty.groups(request.selector)]
    if asked <= (largest := max(sizes, default=asked)):
        return ""
    where = " of a matching node" if request.selector else ""
    need = f"each trial needs {describe({GPU_MEMORY: asked})} on one device{where}"
    if not largest:
        return (
            f"{need}, but no {'such ' * bool(where)}node has a GPU whose memory is known, which takes "
            "NVIDIA's driver.\n"
            "Ask for a fraction of a GPU, or " + _WAIT.format("a node with such a GPU is")
        )
    return (
        f"{need}, but the largest has {describe({GPU_MEMORY: largest})} ({largest // STEP // 2**20:,} MiB).\n"
        "Ask for less, ask for whole GPUs, or " + _WAIT.format("a larger GPU is")
    )


def _too_large(bundle: Bundle, free_by_node: dict[str, FreeResources], which: str, fix: str) -> str:
    def coverage(name: str) -> list[float]:
        return sorted(min(1.0, free_by_node[name].amount(key) / units) for key, units in bundle)

    largest = max(free_by_node, key=coverage)
    has = describe({key: free_by_node[largest].amount(key) for key, _ in bundle})
    return (
        f"each trial needs {describe(bundle)} on one node, but the largest {which} ({largest}) has {has}.\n"
        f"Ask for less, {fix}, or " + _WAIT.format("a larger node is")
    )


def _too_many(request: Request, free_by_node: dict[str, FreeResources], which: str) -> str:
    for name, units in total_of(request.bundles).items():
        if name != GPU_MEMORY and units > (there := sum(free.amount(name) for free in free_by_node.values())):
            return (
                f"each trial needs {describe({name: units})} in all, but the {which}s have "
                f"{describe({name: there})} between them."
            )
    if request.strategy == STRICT_SPREAD:
        able = sum(
            any(not free.short(bundle) for bundle in request.bundles) for free in free_by_node.values()
        )
        return (
            f"STRICT_SPREAD needs a node of its own for each of {request}, "
            f"and the {able} {which}(s) that can hold any of them are not enough."
        )
    for bundle, count in Counter(request.bundles).items():
        if count > (places := sum(free.copies(bundle) for free in free_by_node.values())):
            return (
                f"each trial needs {count} bundles of {describe(bundle)}, but the {which}s can hold {places}."
            )
    return f"each trial needs {request}, and these bundles do not fit on the {which}s together."
