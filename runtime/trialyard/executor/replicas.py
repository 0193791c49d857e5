"""What is particular to a gang of replicas: the variables of each rank, and one end for them all."""

import re
from collections.abc import Sequence

from trialyard.model.job_updates import Place
from trialyard.model.messages import Ended, Outcome, Ready

_LOST_PEER = re.compile("by peer|Broken pipe|DistNetworkError|DistStoreError|ncclRemoteError")
_ERRORS_SHOWN = 3


def place_variables(places: Sequence[Place], rank: int) -> dict[str, str]:
    """Those of torchrun's that are known before the workers have started."""
    nodes, local = [place.node for place in places], _on_same_node(places, rank)
    numbers = {
        "RANK": rank,
        "WORLD_SIZE": len(places),
        "LOCAL_RANK": local.index(rank),
        "LOCAL_WORLD_SIZE": len(local),
        "GROUP_RANK": list(dict.fromkeys(nodes)).index(nodes[rank]),
    }
    return {name: str(number) for name, number in numbers.items()}


def rank_variables(ranks: Sequence[Ready], places: Sequence[Place]) -> list[dict[str, str]]:
    """Those that torchrun sets."""
    variables = []
    for rank, ready in enumerate(ranks):
        local = _on_same_node(places, rank)
        own = place_variables(places, rank) | {
            "MASTER_ADDR": ranks[0].ip,
            "MASTER_PORT": str(ranks[0].port),
            "GLOO_SOCKET_IFNAME": ready.interface,
        }
        devices = [device for index in local for device in ranks[index].devices]
        if all(len(ranks[index].devices) == 1 for index in local) and len(set(devices)) == len(local):
            # Code written for torchrun picks its device by LOCAL_RANK, and NCCL must see its peers.
            own["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
        variables.append(own)
    return variables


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
