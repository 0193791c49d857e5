"""What is particular to a gang of replicas: the variables of each rank, and one end for them all."""

import re
from collections.abc import Sequence

from trialyard.model.job_updates import Place
from trialyard.model.messages import Ended, Outcome, Ready

_LOST_PEER = re.compile("by peer|Broken pipe|DistNetworkError|DistStoreError|ncclRemoteError")
_ERRORS_SHOWN = 3


def rank_variables(ranks: Sequence[Ready], places: Sequence[Place]) -> list[dict[str, str]]:
    """Those that torchrun sets."""
    nodes = [place.node for place in places]
    order = list(dict.fromkeys(nodes))
    variables = []
    for rank, (ready, node) in enumerate(zip(ranks, nodes, strict=True)):
        local = [index for index, each in enumerate(nodes) if each == node]
        own = {
            "RANK": rank,
            "WORLD_SIZE": len(ranks),
            "LOCAL_RANK": local.index(rank),
            "LOCAL_WORLD_SIZE": len(local),
            "GROUP_RANK": order.index(node),
            "MASTER_ADDR": ranks[0].ip,
            "MASTER_PORT": ranks[0].port,
            "GLOO_SOCKET_IFNAME": ready.interface,
        }
        devices = [device for index in local for device in ranks[index].devices]
        if all(len(ranks[index].devices) == 1 for index in local) and len(set(devices)) == len(local):
            # Code written for torchrun picks its device by LOCAL_RANK, and NCCL must see its peers.
            own["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
        variables.append({name: str(value) for name, value in own.items()})
    return variables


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
