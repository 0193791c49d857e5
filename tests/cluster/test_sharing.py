"""Several drivers on one cluster. Its four CPUs are on two nodes, and `worker` has both GPUs."""

import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import trialyard as ty
from support.cluster import cli, status, wait_until
from support.sharing import GatedSweep, is_undisturbed

CPU = "Resources(cpu=1)"
GPU = "Resources(cpu=0, gpu=1)"
SEAT = "Resources(cpu=0, custom_resources={'seat': 1})"


@pytest.fixture
def sweep(cluster, drivers):
    return partial(GatedSweep, cluster, drivers)


def test_adaptive_trials_give_way_to_an_urgent_job_and_end_as_if_undisturbed(sweep):
    long = sweep("long", CPU, trials=4, adaptive=True).until_saved(4)
    urgent = sweep("urgent", CPU, trials=2, priority=10).until_started(2)
    assert len(long.attempts) == 4
    assert all(map(is_undisturbed, urgent.finish()))
    long.until_started(6)
    trials = long.finish()
    assert sorted(trial.preemptions for trial in trials) == [0, 0, 1, 1]
    assert all(step > 0 for _, step, _, _ in long.attempts[4:])
    assert all(map(is_undisturbed, trials))


def test_other_trials_are_not_interrupted_and_the_urgent_job_gets_the_next_slot(cluster, sweep):
    long = sweep("steady", GPU, trials=4).until_started(2)
    urgent = sweep("pressing", GPU, priority=10).until_waiting("1st in line")
    held = "1 of 2 nodes: GPUs held by steady (priority 0, not adaptive; it gives way as its trials end)"
    why = cli(cluster.env, "why", "pressing").stdout
    assert why.startswith("pressing: 1 trial waiting, 1st in line. Each needs 1 GPU.")
    assert held in why and "1 of 2 nodes: too small" in why
    assert held in cli(cluster.env, "status").stdout
    urgent.until(lambda: "GPUs held by steady" in urgent.driver.output, "to say why it waits")
    assert (urgent.job["state"], urgent.job["running"], urgent.job["pending"]) == ("waiting", 0, 1)

    long.end(1)
    urgent.until_started(1)
    assert len(long.attempts) == 2
    urgent.finish()
    trials = long.finish()
    assert len(long.attempts) == 4
    assert not any(trial.preemptions for trial in trials) and all(map(is_undisturbed, trials))


def going(sweep, ended):
    return sorted({number for number, *_ in sweep.attempts} - ended[sweep])


def shares_as_trials_end(sweeps, slots, rounds):
    """Ends every running trial once a round. Returns how many each sweep runs after each round."""
    ended, shares = {each: set() for each in sweeps}, []

    def is_full():
        return sum(len(going(each, ended)) for each in sweeps) == slots

    for _ in range(rounds):
        running = [(each, number) for each in sweeps for number in going(each, ended)]
        for each, number in running:
            each.end(number)
            ended[each].add(number)
            wait_until(is_full, "the slot to be used again")
        shares.append([len(going(each, ended)) for each in sweeps])
    return shares


@pytest.mark.slow
@pytest.mark.parametrize(
    ("resources", "queues", "shares"),
    [
        (CPU, ("default", "default"), [2, 2]),
        ("Resources(cpu=2/3)", ("light", "heavy"), [2, 4]),
        ("Resources(cpu=2/3)", ("heavy", "light"), [4, 2]),
    ],
)
def test_a_later_sweep_gets_its_share_between_trials_and_keeps_it(sweep, resources, queues, shares):
    first = sweep("first", resources, trials=30, adaptive=True, queue=queues[0]).until_started(sum(shares))
    later = sweep("later", resources, trials=30, adaptive=True, queue=queues[1]).until_waiting("held by")
    assert shares_as_trials_end([first, later], sum(shares), rounds=3)[1:] == [shares, shares]
    assert not any(trial.preemptions for each in (first, later) for trial in each.finish())


@pytest.mark.slow
def test_an_elastic_trial_goes_from_four_learners_to_two_and_back_with_its_state(sweep):
    learners = "Learners(num_learners=(2, 4), gpus_per_learner=0.5)"
    elastic = sweep("elastic", learners, adaptive=True).until_saved(1)
    urgent = sweep("visitor", "Resources(cpu=0, gpu=0.5)", trials=2, priority=10).until_started(2)
    elastic.until_started(2)
    urgent.finish()
    elastic.until_started(3)
    (trial,) = elastic.finish()
    steps, sizes = ([attempt[part] for attempt in elastic.attempts] for part in (1, 2))
    assert sizes == [4, 2, 4]
    assert 0 == steps[0] < steps[1] < steps[2]
    assert is_undisturbed(trial)


@pytest.mark.slow
def test_an_idle_guarantee_is_lent_and_taken_back_from_a_higher_priority(sweep):
    borrower = sweep("borrower", SEAT, trials=4, adaptive=True, priority=50).until_saved(4)
    owner = sweep("rightful", SEAT, trials=3, queue="owner").until_started(2)
    owner.until_waiting("held by borrower")
    assert len(owner.attempts) == 2
    owner.finish()
    trials = borrower.finish()
    assert sum(trial.preemptions for trial in trials) == 2 and all(map(is_undisturbed, trials))


def test_a_trial_is_killed_past_its_grace_period_even_if_its_driver_is_frozen(sweep):
    frozen = sweep("frozen", "Resources(cpu=0, gpu=2)", adaptive=True, deaf=True, grace_period=1)
    frozen.until_saved(1).driver.send_signal(signal.SIGSTOP)
    sweep("impatient", GPU, priority=10).until_started(1).finish()
    frozen.driver.send_signal(signal.SIGCONT)
    (trial,) = frozen.until_started(2).finish()
    assert frozen.attempts[1][:2] == (0, 1)
    assert trial.preemptions == 1 and is_undisturbed(trial)


@pytest.mark.slow
def test_a_cancelled_job_fails_its_driver_and_its_victim_resumes_before_one_that_never_started(
    cluster, sweep
):
    older = sweep("older", GPU, adaptive=True).until_saved(1)
    newer = sweep("newer", GPU, adaptive=True).until_saved(1)
    third = sweep("third", GPU, adaptive=True).until_waiting("in line")
    urgent = sweep("mistake", GPU, priority=10).until_started(1)
    assert "is cancelled" in cli(cluster.env, "cancel", "mistake").stdout
    assert "was cancelled" in urgent.driver.finish(status=1)
    assert urgent.job["state"] == "cancelled"
    newer.until_started(2)
    assert not third.attempts
    assert [each.finish()[0].preemptions for each in (older, newer, third)] == [0, 1, 0]


@pytest.mark.slow
def test_a_drained_node_moves_adaptive_trials_and_lets_the_others_finish(cluster, sweep):
    west = "Resources(cpu=1, label_selector={'zone': 'west'})"
    with ty.reserve(ty.Resources(cpu=2, label_selector={"zone": "east"})):
        mover = sweep("mover", CPU, adaptive=True).until_saved(1)
    stayer = sweep("stayer", west, trials=2).until_started(1)
    cli(cluster.env, "drain", "worker")
    try:
        mover.until_started(2)
        assert [node for *_, node in mover.attempts] == ["worker", "head"]
        assert [node["state"] for node in status(cluster.env)["nodes"]] == ["alive", "draining"]
        stayer.end(0)
        stayer.until(lambda: stayer.job["state"] == "waiting", "to give its slot back")
        stayer.until_waiting("1 of 2 nodes: draining")
        assert len(stayer.attempts) == 1
    finally:
        cli(cluster.env, "drain", "worker", "--undo")
    assert [trial.preemptions for trial in stayer.finish()] == [0, 0]
    assert all(map(is_undisturbed, mover.finish()))


@pytest.mark.slow
def test_a_wait_for_gpus_that_a_plain_ray_job_holds_names_it(sweep):
    import ray

    @ray.remote(num_cpus=0, num_gpus=2)
    class Squatter:
        def ready(self):
            return True

    squatter = Squatter.remote()
    try:
        assert ray.get(squatter.ready.remote())
        kept_out = sweep("kept-out", GPU).until_waiting("GPUs held by Ray jobs outside trialyard")
        assert not kept_out.attempts
    finally:
        ray.kill(squatter)
    assert all(map(is_undisturbed, kept_out.until_started(1).finish()))


@pytest.mark.parametrize(
    ("resources", "settings", "error", "says"),
    [
        ({"cpu": 1}, {"options": {"queue": "haevy"}}, ty.InvalidRequestError, "Did you mean 'heavy'"),
        ({"cpu": 1}, {"options": {"queue": "capped", "priority": 6}}, ty.InvalidRequestError, "which is 5"),
        (ty.Replicas(4), {"options": {"queue": "capped"}}, ty.InfeasibleError, "limited to 3 CPU"),
        ({"seat": 3}, {}, ty.InfeasibleError, "guaranteed to other queues"),
        (ty.Learners(num_learners=(1, 2)), {}, ty.InvalidRequestError, "adaptive=True"),
    ],
)
def test_what_a_queue_would_never_allow_is_refused_at_submit(cluster, resources, settings, error, says):
    with pytest.raises(error, match=says):
        ty.run(print, resources=resources, storage_path=".", **settings)


@pytest.mark.slow
def test_the_example_preempts_one_trial_and_loses_no_epoch():
    example = Path(__file__).parents[2] / "examples" / "preemption.py"
    printed = subprocess.check_output([sys.executable, example], text=True, timeout=280)
    assert "30 epochs, 0 preemption(s)" in printed and "30 epochs, 1 preemption(s)" in printed
