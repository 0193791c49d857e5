"""The variables of each replica, and the one end of their gang."""

import pytest

from trialyard.executor.replicas import gpu_warning, joint_end, rank_variables, visible_gpus
from trialyard.model.job_updates import Place
from trialyard.model.messages import Ended, Outcome, Ready
from trialyard.model.resources import Learners, layout_of


def ended(outcome, error=""):
    return Ended(0, 1, 0.0, outcome, error)


def places_of(*ranks):
    return [Place(node, node, tuple(ids)) for node, ids in ranks]


def variables_of(places):
    return rank_variables([Ready(f"ip-{each.node}", 5000 + n) for n, each in enumerate(places)], places)


def test_32_replicas_on_four_nodes_of_8_gpus_each_find_their_own_device_by_local_rank():
    places = places_of(*((node, [f"{node}{7 - device}"]) for node in "abcd" for device in range(8)))
    for rank, own in enumerate(variables_of(places)):
        assert [int(own[name]) for name in ("RANK", "GROUP_RANK", "LOCAL_RANK")] == [rank, *divmod(rank, 8)]
        assert (own["MASTER_ADDR"], own["MASTER_PORT"], own["WORLD_SIZE"]) == ("ip-a", "5000", "32")
        assert len(visible := visible_gpus(places, rank)) == 8
        assert (visible[rank % 8],) == places[rank].gpu_ids


@pytest.mark.parametrize("devices", [([], []), (["0", "1"], ["2", "3"]), (["MIG-a"], ["MIG-b"])])
def test_without_one_card_each_a_replica_sees_only_its_own(devices):
    places = places_of(*(("a", each) for each in devices))
    assert tuple(list(visible_gpus(places, rank)) for rank in (0, 1)) == devices


@pytest.mark.parametrize("ids", [["0", "0"], ["3", "3", "1", "1"], ["MIG-a", "GPU-b", "MIG-c", "GPU-d"]])
def test_local_rank_is_always_the_place_of_the_ranks_own_device_among_those_that_it_sees(ids):
    places = places_of(*(("a", [each]) for each in ids))
    for rank, own in enumerate(variables_of(places)):
        visible = visible_gpus(places, rank)
        assert visible[int(own["LOCAL_RANK"])] == ids[rank] and len(set(visible)) == len(visible)


def test_only_ranks_that_share_a_device_get_a_warning():
    request = layout_of(
        Learners(2, gpus_per_learner=0.25, num_env_runners=1, gpus_per_env_runner=0.25)
    ).request
    others = ("a", []), ("a", ["0"])
    assert not gpu_warning(request, places_of(*others, ("a", ["0"]), ("b", ["0"])))
    assert "NCCL" in gpu_warning(request, places_of(*others, ("a", ["1"]), ("a", ["1"]))).text
    assert "MIG" in gpu_warning(request, places_of(*others, ("a", ["MIG-a", "MIG-b"]), ("b", ["0"]))).text


@pytest.mark.parametrize("outcome", [Outcome.PAUSED, Outcome.STOPPED])
def test_errors_of_ranks_that_rank_0_left_on_purpose_are_not_failures(outcome):
    assert joint_end({1: ended(Outcome.FAILED, "lost"), 0: ended(outcome)}) == ended(outcome)


def test_the_cause_is_shown_before_the_errors_of_the_ranks_that_only_lost_it():
    ends = {rank: ended(Outcome.FAILED, "RuntimeError: Connection closed by peer") for rank in range(7)}
    joint = joint_end(ends | {7: ended(Outcome.FAILED, "killed by SIGKILL")})
    assert joint.error.startswith("Rank 7: killed by SIGKILL")


def test_a_rank_that_fails_after_rank_0_has_returned_fails_the_attempt():
    assert joint_end({0: ended(Outcome.COMPLETED), 1: ended(Outcome.FAILED, "x")}).outcome == Outcome.FAILED
