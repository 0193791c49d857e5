"""What is particular to a gang of replicas: the variables of each rank, and one end for them all."""

import re
from collections.abc import Sequence

from trialyard.model.job_updates import Place
from trialyard.model.messages import Ended, Outcome, Ready, Warned
from trialyard.model.request import Request

_LOST_PEER = re.compile("by peer|Broken pipe|DistNetworkError|DistStoreError|ncclRemoteError")
_ERRORS_SHOWN = 3


def place_variables(places: Sequence[Place], rank: int) -> dict[str, str]:
    """Those of torchrun's that are known before the workers have started."""
    nodes, local = [place.node for place in places], _on_same_node(places, rank)
    own, visible = places[rank].gpu_ids, visible_gpus(places, rank)
    numbers = {
        "RANK": rank,
        "WORLD_SIZE": len(places),
        "LOCAL_RANK": visible.index(own[0]) if len(own) == 1 else local.index(rank),
        "LOCAL_WORLD_SIZE": len(local),
        "GROUP_RANK": list(dict.fromkeys(nodes)).index(nodes[rank]),
    }
    return {name: str(number) for name, number in numbers.items()}


def rank_variables(ranks: Sequence[Ready], places: Sequence[Place]) -> list[dict[str, str]]:
    """Those that torchrun sets."""
    master = {"MASTER_ADDR": ranks[0].ip, "MASTER_PORT": str(ranks[0].port)}
    return [place_variables(places, rank) | master for rank in range(len(ranks))]


def visible_gpus(places: Sequence[Place], rank: int) -> tuple[str, ...]:
    """Code written for torchrun picks its device by LOCAL_RANK, and NCCL must see its peers' devices. So a
    rank with one device sees those of all the ranks on its node, each once, since CUDA refuses a repeat.

    Of several MIG slices CUDA would show it only the first.
    """
    own = places[rank].gpu_ids
    if len(own) != 1 or own[0].startswith("MIG-"):
        return own
    ids = (each for index in _on_same_node(places, rank) for each in places[index].gpu_ids)
    return tuple(dict.fromkeys(each for each in ids if not each.startswith("MIG-")))


def gpu_warning(request: Request, places: Sequence[Place]) -> Warned | None:
    if any(each.startswith("MIG-") for place in places if len(place.gpu_ids) > 1 for each in place.gpu_ids):
        return Warned(
            "A trial's GPUs include MIG slices, of which CUDA may show one process only the first. Ask "
            "for one GPU for each process, as with ty.Replicas.",
            key="MIG slices",
        )
    gang = places[request.first_rank :]
    devices = [(place.node, each) for place in gang for each in place.gpu_ids]
    if len(set(devices)) == len(devices):
        return None
    return Warned(
        f"The {len(gang)} ranks of a trial share GPUs, since the cluster has too few to give each its own. "
        "NCCL refuses two ranks on one device: use the Gloo backend, or fewer ranks.",
        key="shared GPU",
    )


def _on_same_node(places: Sequence[Place], rank: int) -> list[int]:
    return [index for index, place in enumerate(places) if place.node == places[rank].node]


def joint_end(ends: dict[int, Ended]) -> Ended:
    """When rank 0 leaves on purpose the others lose their peer, so their errors then mean nothing."""
    first = ends[0]
    if first.outcome in (Outcome.PAUSED, Outcome.STOPPED):
        return first
    if any(end.outcome == Outcome.NEEDS_ACTOR for end in ends.values()):
        return first._replace(outcome=Outcome.NEEDS_ACTOR)
    if errors := [f"Rank {rank}: {end.error}" for rank, end in ends.items() if end.outcome == Outcome.FAILED]:
        # The rank that died first is often the last to be heard of.
        errors.sort(key=lambda error: bool(_LOST_PEER.search(error)))
        return first._replace(outcome=Outcome.FAILED, error="\n\n".join(errors[:_ERRORS_SHOWN]))
    return first
