"""The variables of each replica, and the one end of their gang."""

import pytest

from trialyard.executor.replicas import joint_end, rank_variables
from trialyard.model.job_updates import Place
from trialyard.model.messages import Ended, Outcome, Ready


def ended(outcome, error=""):
    return Ended(0, 1, 0.0, outcome, error)


def variables_of(*ranks):
    ready = [Ready(devices, f"ip-{node}", "eth0", 5000 + i) for i, (node, devices) in enumerate(ranks)]
    return rank_variables(ready, [Place(node, node) for node, _ in ranks])


def test_32_replicas_on_four_nodes_of_8_gpus_each_find_their_own_device_by_local_rank():
    ranks = [(node, [f"{node}{7 - device}"]) for node in "abcd" for device in range(8)]
    for rank, own in enumerate(variables_of(*ranks)):
        assert [int(own[name]) for name in ("RANK", "GROUP_RANK", "LOCAL_RANK")] == [rank, *divmod(rank, 8)]
        assert (own["MASTER_ADDR"], own["MASTER_PORT"], own["WORLD_SIZE"]) == ("ip-a", "5000", "32")
        assert [own["CUDA_VISIBLE_DEVICES"].split(",")[rank % 8]] == ranks[rank][1]


@pytest.mark.parametrize("devices", [([], []), (["0"], ["0"]), (["0", "1"], ["2", "3"])])
def test_without_one_device_each_a_replica_sees_only_its_own(devices):
    assert not any("CUDA_VISIBLE_DEVICES" in own for own in variables_of(*(("a", each) for each in devices)))


@pytest.mark.parametrize("outcome", [Outcome.PAUSED, Outcome.STOPPED])
def test_errors_of_ranks_that_rank_0_left_on_purpose_are_not_failures(outcome):
    assert joint_end({1: ended(Outcome.FAILED, "lost"), 0: ended(outcome)}) == ended(outcome)


def test_the_cause_is_shown_before_the_errors_of_the_ranks_that_only_lost_it():
    ends = {rank: ended(Outcome.FAILED, "RuntimeError: Connection closed by peer") for rank in range(7)}
    joint = joint_end(ends | {7: ended(Outcome.FAILED, "killed by SIGKILL")})
    assert joint.error.startswith("Rank 7: killed by SIGKILL")


def test_a_rank_that_fails_after_rank_0_has_returned_fails_the_attempt():
    assert joint_end({0: ended(Outcome.COMPLETED), 1: ended(Outcome.FAILED, "x")}).outcome == Outcome.FAILED
