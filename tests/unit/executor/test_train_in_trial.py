"""Where the workers of a trial's trainer go, and who breaks a deadlock."""

import pytest

import trialyard as ty
from trialyard.engine.spare import units
from trialyard.executor.train_deadlock import must_break_deadlock
from trialyard.executor.train_in_trial import fit_into
from trialyard.model.resources import layout_of
from trialyard.rpc import manager_pb2 as pb

Kind = pb.WaitCause.Kind
SPARE = {1: ("a", units({"CPU": 1})), 2: ("b", units({"CPU": 2, "GPU": 1}))}


@pytest.mark.parametrize(
    ("workers", "leaves_cpu", "bundles"),
    [
        (ty.Replicas(3), False, [1, 2, 2]),
        (ty.Replicas(4), False, []),
        (ty.Replicas((1, 8)), False, [1, 2, 2]),
        (ty.Replicas(2, cpu=0, gpu=0.5), False, [2, 2]),
        (ty.Bundles([{"CPU": 1}] * 2, "STRICT_PACK"), False, [2, 2]),
        (ty.Bundles([{"CPU": 1}] * 3, "STRICT_PACK"), False, []),
        (ty.Bundles([{"CPU": 1}] * 2, "STRICT_SPREAD"), False, [1, 2]),
        (ty.Bundles([{"CPU": 1}] * 3, "STRICT_SPREAD"), False, []),
        (ty.Replicas(2), True, [1, 2]),
        (ty.Replicas(3), True, []),
    ],
)
def test_workers_use_spare_bundles_only_if_all_of_them_fit(workers, leaves_cpu, bundles):
    assert fit_into(layout_of(workers).request, SPARE, leaves_cpu) == bundles


def sweep(number, running):
    return pb.Job(id=f"job-{number}", state="running", running=running, held={"CPU": running})


def trainer(number, of, state="waiting", kind=Kind.KIND_HELD, holders=("job-1",), outside=False):
    cause = pb.WaitCause(kind=kind, holders=holders, outside=outside)
    return pb.Job(id=f"job-{number}", spec=pb.JobSpec(name=f"run@job-{of}"), state=state, wait_causes=[cause])


def breakers(*jobs, waited=59):
    return [job.id for job in jobs if job.state == "waiting" and must_break_deadlock(job, jobs, waited)]


def test_only_the_oldest_trainer_breaks_a_deadlock():
    assert breakers(sweep(1, running=2), trainer(9, of=1), trainer(10, of=1)) == ["job-9"]


def test_sweeps_can_be_in_a_deadlock_with_each_other():
    both = {"holders": ["job-1", "job-2"]}
    assert breakers(sweep(1, 1), sweep(2, 1), trainer(3, of=2, **both), trainer(4, of=1, **both)) == ["job-3"]


def test_room_that_is_kept_for_a_job_ahead_does_not_hide_a_deadlock():
    ahead = pb.Job(id="job-2", state="waiting")
    assert breakers(sweep(1, 1), ahead, trainer(3, of=1, kind=Kind.KIND_RESERVED, holders=["job-2"])) == [
        "job-3"
    ]


@pytest.mark.parametrize(
    "jobs",
    [
        [sweep(1, running=2), trainer(2, of=1)],
        [sweep(1, running=2), trainer(2, of=1), trainer(3, of=1, state="running")],
        [sweep(1, running=1), sweep(2, running=1), trainer(3, of=1, holders=["job-1", "job-2"])],
        [sweep(1, running=1), trainer(2, of=1, outside=True)],
        [sweep(1, running=1), trainer(2, of=1, kind=Kind.KIND_DRAINING, holders=[])],
    ],
    ids=["a trial works", "a trainer works", "another job works", "plain Ray works", "a node drains"],
)
def test_a_wait_that_can_end_by_itself_is_no_deadlock(jobs):
    assert breakers(*jobs) == []


@pytest.mark.parametrize(
    "cause",
    [
        pb.WaitCause(kind=Kind.KIND_DRAINING),
        pb.WaitCause(kind=Kind.KIND_NODE_PROBLEM),
        pb.WaitCause(kind=Kind.KIND_HELD, outside=True),
        pb.WaitCause(kind=Kind.KIND_HELD, holders=["job-2"]),
    ],
    ids=["a node drains", "a node has a problem", "plain Ray works", "a reservation holds some"],
)
def test_what_might_end_by_itself_puts_off_the_end_of_a_deadlock_for_a_minute(cause):
    trainers = [trainer(3, of=1), trainer(4, of=1)]
    for each in trainers:
        each.wait_causes.append(cause)
    jobs = [sweep(1, running=2), pb.Job(id="job-2", state="running", held={"CPU": 1}), *trainers]
    assert (breakers(*jobs, waited=59), breakers(*jobs, waited=60)) == ([], ["job-3"])


@pytest.mark.parametrize(
    "jobs",
    [
        [sweep(1, running=2), trainer(2, of=1)],
        [sweep(1, running=1), sweep(2, running=1), trainer(3, of=1, holders=["job-2"])],
        [sweep(1, running=1), trainer(2, of=1, kind=Kind.KIND_DRAINING, holders=[])],
    ],
    ids=["a trial works", "only a job that works is in the way", "only a drain is in the way"],
)
def test_a_long_wait_alone_is_no_deadlock(jobs):
    assert breakers(*jobs, waited=3600) == []
