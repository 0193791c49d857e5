"""A driver that is killed, interrupted or out of disk, and the resume that follows."""

import os
import shutil
import signal
from pathlib import Path

import pytest

import trialyard as ty
from support.cluster import job, wait_until
from support.hosts import Host
from support.stepping import Stepping, assert_whole
from trialyard import processes

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def host(cluster, tmp_path):
    host = Host(tmp_path)
    host.env |= {name: value for name, value in cluster.env.items() if name.startswith("TRIALYARD")}
    return host


def test_a_killed_drivers_sweep_resumes_with_the_same_trials_from_their_checkpoints(host, tmp_path):
    held = [False, True, False, False]
    with Stepping(host, tmp_path / "killed", held, max_concurrent_trials=1) as sweep:
        sweep.await_stored()
        running = ty.load(sweep.path)
        assert [trial.status for trial in running] == ["completed", "running", "pending", "pending"]
        with pytest.raises(ty.InvalidRequestError, match="Another driver is running"):
            ty.resume(sweep.path)
    assert [trial.status for trial in ty.load(sweep.path)] == ["completed", "pending", "pending", "pending"]
    (tmp_path / "killed" / "stepping.py").unlink()
    sweep.release()

    results = ty.resume(sweep.path)

    assert_whole(results.trials)
    assert [trial.config for trial in results] == [trial.config for trial in running]
    first, second, third, fourth = (trial.id for trial in results)
    starts = [(note["trial"], note["step"]) for note in sweep.notes("start")]
    assert starts == [(first, 0), (second, 0), (second, 2), (third, 0), (fourth, 0)]
    assert len(list(sweep.path.glob("trial-*/*"))) == 4

    assert_whole(ty.resume(sweep.path).trials)
    assert len(sweep.notes("start")) == 5


@pytest.mark.slow
def test_a_killed_drivers_leases_return_with_nobody_resuming(cluster, host, tmp_path):
    with Stepping(host, tmp_path / "orphan") as sweep:
        pid = sweep.await_held()["pid"]
    wait_until(lambda: ty.available_resources() == ty.cluster_resources(), "its lease to return")
    assert not processes.is_running(pid)
    assert job(cluster, "orphan")["state"] == "failed"


@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, *(pytest.param(n, marks=pytest.mark.slow) for n in (signal.SIGTERM, signal.SIGHUP))],
)
def test_an_interrupt_lets_trials_checkpoint_prints_the_resume_command_and_raises(host, tmp_path, number):
    with Stepping(host, tmp_path / "interrupted") as sweep:
        sweep.await_held()
        os.killpg(sweep.driver.pid, number)
        assert sweep.driver.wait(200) != 0
    assert f"trialyard resume {sweep.path}" in sweep.output
    assert "KeyboardInterrupt" in sweep.output
    assert "run returned" not in sweep.output
    assert ty.available_resources() == ty.cluster_resources()
    (trial,) = ty.load(sweep.path)
    assert (trial.status, (trial.checkpoint / "step").read_text()) == ("pending", "3")

    host.cli("resume", sweep.path)

    assert_whole(ty.load(sweep.path).trials)
    assert [note["step"] for note in sweep.notes("start")] == [0, 3]


@pytest.mark.slow
@pytest.mark.parametrize(("grace", "presses"), [(3600, 2), (0.5, 1)])
def test_a_trial_that_ignores_ctrl_c_ends_at_a_second_one_or_with_its_grace(host, tmp_path, grace, presses):
    with Stepping(host, tmp_path / "deaf", obeys=False, options={"grace_period": grace}) as sweep:
        sweep.await_stored()
        for _ in range(presses):
            os.killpg(sweep.driver.pid, signal.SIGINT)
            wait_until(lambda: "Press Ctrl-C again" in sweep.output, "the offer to stop at once")
        assert sweep.driver.wait(200) != 0
    assert not processes.is_running(sweep.notes("held")[0]["pid"])
    (trial,) = ty.load(sweep.path)
    assert (trial.status, trial.failures, (trial.checkpoint / "step").read_text()) == ("pending", 0, "2")


def test_a_bad_storage_path_is_refused_before_any_job_starts(cluster, tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path / "file" / "below", "s3://bucket/results"):
        with pytest.raises(ty.InvalidRequestError, match="storage_path"):
            ty.run(lambda config: None, name="nowhere", storage_path=path)
    assert job(cluster, "nowhere") is None


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("experiment-*")), ids=lambda path: path.name)
def test_an_experiment_of_any_format_resumes_with_a_trainable_of_today(cluster, tmp_path, fixture):
    def train(config):
        saved = ty.get_checkpoint()
        return {"from": saved and (saved / "step").read_text()}

    path = shutil.copytree(fixture, tmp_path / "moved")
    before = ty.load(path)

    results = ty.resume(path, train)

    assert [trial.config for trial in results] == [trial.config for trial in before]
    assert results.trials[0].metrics == before.trials[0].metrics
    assert [trial.metrics["from"] for trial in results.trials[1:]] == ["2", None]
