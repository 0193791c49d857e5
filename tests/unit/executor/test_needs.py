"""What is recorded of an attempt's usage, the advice that follows from it, and leases that an agent ends."""

import pytest

import trialyard as ty
from support.core import FakeCluster, gpu_node, node
from trialyard.executor import actions as act
from trialyard.executor.needs import Needs, advice
from trialyard.model.job_updates import LeaseEnded, LeaseWarned
from trialyard.model.messages import Usage, Used
from trialyard.model.resources import layout_of
from trialyard.model.slots import Ending

MIB, GIB = 2**20, 2**30


def advised(resources, needs, most=100):
    cluster = FakeCluster(node("a", 16, memory="64GiB"), gpu_node("b", 40, 40, cpu=16))
    return advice(layout_of(resources), needs, 40 * GIB, lambda it: cluster.validate(it).max_concurrent, most)


@pytest.mark.parametrize(
    ("resources", "needs", "said"),
    [
        (
            {"memory": "32GiB"},
            Needs(50, 3 * GIB, 1),
            'With memory="4GiB", 16 could have run at once instead of 2.',
        ),
        ({"cpu": 8}, Needs(50, GIB, 1.02), "With cpu=1, 32 could have run at once instead of 4."),
        ({"cpu": 8, "memory": "32GiB"}, Needs(50, 0, 3.5), 'With cpu=4 and memory="256MiB", 4 could'),
        ({"cpu": 8, "memory": "1GiB"}, Needs(50, 0, 3.5), "With cpu=4, 4 could"),
        ({"gpu": 1}, Needs(50, GIB, 1, 5, 8 * GIB), 'With gpu_memory="10GiB" in place of gpu, 8 could'),
        ({"gpu": 1}, Needs(50, GIB, 1, 45, GIB), 'With gpu_memory="18GiB" in place of gpu, 4 could'),
        (
            ty.Replicas(2, cpu=8),
            Needs(50, GIB, 2),
            "no replica used more than 2.0 CPU on average. With cpu=2",
        ),
    ],
)
def test_the_advice_names_only_what_would_have_made_a_difference(resources, needs, said):
    assert said in advised(resources, needs)


@pytest.mark.parametrize(
    ("resources", "needs", "most"),
    [
        ({"memory": "32GiB"}, Needs(50, 25 * GIB, 1), 100),
        ({"memory": "32GiB"}, Needs(50, GIB, 1), 2),
        ({"memory": "32GiB"}, Needs(2, GIB, 1), 100),
        ({"memory": "32GiB"}, Needs(0, GIB, 1), 100),
        ({"cpu": 8, "memory": "1GiB"}, Needs(50, 0, 8), 100),
        ({"cpu": 1}, Needs(50, GIB, 0.01), 100),
        ({"gpu": 1}, Needs(50, GIB, 1), 100),
        ({"gpu": 1}, Needs(50, GIB, 1, 90, GIB), 100),
        ({"cpu": 8, "extra_cpu": 1}, Needs(50, GIB, 1), 100),
    ],
)
def test_there_is_none_without_a_gain_or_without_evidence(resources, needs, most):
    assert advised(resources, needs, most) == ""


def test_an_attempt_that_is_killed_for_memory_fails_with_the_reason_and_keeps_its_usage(drive):
    sweep = drive(resources=ty.Replicas(2))
    slot = sweep.grant("a", "b").start()
    slot.say(Used(0, 1, Usage(GIB, 2.0, 50.0, None)))
    slot.say(Used(0, 1, Usage(MIB, 3.0, None, None)), rank=1)
    sweep.handle(LeaseEnded(slot.lease, Ending.OUT_OF_MEMORY, reason="b ran out of memory"))
    (trial,) = sweep.trials
    assert trial.status == "failed"
    assert trial.error.startswith("The trial was killed, since b ran out of memory.")
    assert trial.attempts[0][4:] == ("failed", GIB, 3.0, 50.0, None)


@pytest.mark.parametrize("is_named", [True, False])
def test_of_trials_sent_ahead_only_one_that_its_slot_has_named_is_blamed_for_memory(drive, is_named):
    sweep = drive(num_samples=30)
    slot = sweep.grant()
    for _ in range(3):
        slot.start().end(seconds=0.01)
    first, _, *_ = slot.start().tasks
    slot.say(Used(first.trial, first.attempt, Usage(GIB), is_last=is_named))
    sweep.handle(LeaseEnded(slot.lease, Ending.OUT_OF_MEMORY, reason="it grew"))
    assert [each.id for each in sweep.trials if each.status == "failed"] == [sweep.trials[3].id] * is_named


@pytest.mark.parametrize(("ending", "outcome"), [(Ending.GPU_LOST, "lost"), (Ending.IDLE, "preempted")])
def test_a_lost_or_an_idle_gpu_costs_no_retry(drive, ending, outcome):
    sweep = drive()
    slot = sweep.grant().start()
    sweep.handle(LeaseWarned(slot.lease, "idle\x1b"), LeaseEnded(slot.lease, ending))
    sweep.grant().start().end()
    (trial,) = sweep.trials
    assert (trial.failures, [each.outcome for each in trial.attempts]) == (0, [outcome, "completed"])
    assert sweep.shown(act.ShowWarning)[0].text.isprintable()
