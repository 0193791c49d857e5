"""Submitted jobs, and steering, on the shared cluster."""

import json
import os
import shutil
import signal
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

import trialyard as ty
from support.cluster import job as record
from support.cluster import wait_until
from trialyard.cli.main import main
from trialyard.client.connection import Connection
from trialyard.executor import submitting


@pytest.fixture
def cli(cluster, monkeypatch):
    """In this process, which spares each command the start of Python."""
    for name in ("TRIALYARD_ADDRESS", "TRIALYARD_TOKEN"):
        monkeypatch.setenv(name, cluster.env[name])

    def run(*arguments, status=0, stderr=False):
        done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done.stderr if status or stderr else done.stdout

    return run


def counts(config):
    """Until a file lets it end, with a checkpoint at each step."""
    step = int((saved / "step").read_text()) if (saved := ty.get_checkpoint()) else 0
    while not step or not os.path.exists(config["go"]):
        step += 1
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            ty.report({"step": step}, checkpoint=folder)
        time.sleep(0.05)
    Path("ended").write_text(os.environ.get("GREETING", ""))


def statuses(job):
    return [trial.status for trial in job.results()]


def driver_of(job):
    folder = Path(job["path"]).parent
    for each in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "hosted_sweep" in "".join(each.cmdline()) and each.cwd() == str(folder):
                return each
    pytest.fail(f"No driver runs in {folder}.")


def test_a_submitted_function_is_steered_outlives_its_driver_and_is_fetched_and_deleted(
    cluster, cli, tmp_path
):
    job = ty.submit(
        counts,
        param_space={"go": str(tmp_path / "go")},
        num_samples=3,
        metric="step",
        mode="max",
        adaptive=True,
        max_concurrent_trials=1,
        name="steered",
        runtime_env={"env_vars": {"GREETING": "hello"}},
    )
    wait_until(lambda: any(trial.history for trial in job.results()), "the first report")
    cli("update", job.id, "-cfg", "priority=2,queue=light", "--max-concurrent-trials", 2, "--add-samples", 1)
    shown = record(cluster, "steered")
    assert (shown["priority"], shown["queue"], shown["running"] + shown["pending"]) == (2, "light", 4)
    assert "is stopped" in cli("cancel", "steered", "--trial", "trial-00000")
    assert statuses(job)[0] == "stopped"
    wait_until(lambda: statuses(job) == ["stopped", "running", "running", "pending"], "the next two")

    cli("pause", job.id)
    assert job.state == "paused"
    wait_until(lambda: not any(record(cluster, "steered")["held"].values()), "the trials to checkpoint")
    driver_of(shown).send_signal(signal.SIGKILL)
    assert "has not ended" in cli("delete", job.id, status=2)
    (tmp_path / "go").touch()
    cli("resume", job.id)

    results = ty.get_job("steered").wait()
    assert [trial.status for trial in results] == ["stopped", *["completed"] * 3]
    for trial in results:
        assert [report["step"] for report in trial.history] == list(range(1, len(trial.history) + 1))
    assert not list(Path(os.environ["TRIALYARD_HOME"]).glob("fetched/*/trial-*"))
    assert int((results.best.checkpoint / "step").read_text()) == results.best.score
    fetched = results.trials[3].path
    cli("delete", job.id)
    assert (fetched / "ended").read_text() == "hello"
    assert not Path(shown["path"]).parent.exists()
    assert record(cluster, "steered") is None


@pytest.mark.slow
def test_a_job_files_failed_trial_is_retried_with_mended_code(cluster, cli, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "job.yaml").write_text(
        "command: sh train.sh {x}\nparam_space: {x: {grid_search: [1, 2]}}\nruntime_env: {env_vars: {KEY: "
        "hush}}"
    )
    (folder / "train.sh").write_text('echo "x=$1 has ${#KEY}"; test "$1" = 1')
    job = cli("submit", folder / "job.yaml", "--name", "mended").removesuffix("\n")
    assert "(trial-00000) x=1 has 4" in cli("logs", job, "--follow")
    assert "1 of 2 trials failed" in cli("wait", job, status=1)
    assert "had ended already" in cli("cancel", job)
    cli("pull", job, "pulled")

    (folder / "train.sh").write_text('echo "mended has ${#KEY}"')
    (other := tmp_path / "other.yaml").write_text("command: echo {y}\nparam_space: {y: 1}")
    assert "does not fit the sweep" in cli("resume", job, "--retry-failed", "--code", other, status=2)
    assert cli("resume", job, "--code", folder / "job.yaml", stderr=True) == ""
    cli("wait", job, status=1)
    (folder / "job.yaml").write_text(
        "command: sh train.sh {x}\nparam_space: {x: {grid_search: [3]}}\nresources: {cpu: 2}\n"
        "max_failures: 1\nkeep_limit: 1GiB\nruntime_env: {env_vars: {OTHER: hush}}"
    )
    flags = ("--retry-failed", "--code", folder / "job.yaml", "-cfg", "priority=2")
    assert "in max_failures, param_space, keep_limit, resources, which" in cli(
        "resume", "mended", *flags, stderr=True
    )
    cli("wait", job)
    assert record(cluster, "mended")["priority"] == 2
    assert "no trial runs" in cli("resume", job)
    cli("wait", job)
    assert cli("logs", job, "--trial", 1).endswith("mended has 4\n")
    cli("pull", job, "pulled")
    assert [len(trial.attempts) for trial in ty.load("pulled") if trial.status == "completed"] == [1, 2]
    for archive in Path("pulled").rglob("*.zip"):
        assert not any("job.yaml" in name for name in zipfile.ZipFile(archive).namelist())
    cli("results", job, "--tensorboard", "board")
    assert list(Path("board").rglob("events.*"))


@pytest.mark.slow
def test_a_script_runs_once_with_its_folder_and_the_sweep_that_it_left_is_resumed(cluster, cli, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "data.txt").write_text("beside")
    (folder / "sweep.py").write_text(f"""
import os, sys, time, trialyard as ty
print(open("data.txt").read(), sys.argv[1:])
open("began", "a").write("once")
os.rename("data.txt", "moved.txt")
os.environ["FROM_SCRIPT"] = "7"

def train(config):
    while not os.path.exists({str(tmp_path / "go")!r}):
        time.sleep(0.05)
    return {{"value": int(os.environ["FROM_SCRIPT"])}}

ty.run(train, name="begun", options={{"priority": 1}})
""")
    script = cli("submit", folder / "sweep.py", "--epochs", 3, "-cfg", "priority=4").strip()
    wait_until(lambda: (record(cluster, "begun") or {}).get("running"), "its sweep")
    assert (record(cluster, "begun")["priority"], record(cluster, "begun")["script"]) == (4, script)
    cli("cancel", script)
    assert "cancelled" in cli("wait", script, status=1)
    assert cli("logs", script).startswith("beside ['--epochs', '3']\n")

    (tmp_path / "go").touch()
    cli("resume", script)
    cli("wait", "begun")
    cli("pull", script, "pulled")
    assert [trial.metrics["value"] for trial in ty.load("pulled")] == [7]
    assert {each.name: each.read_text() for each in Path("pulled/script").iterdir()} == {
        "began": "once",
        "moved.txt": "beside",
    }


@pytest.mark.slow
def test_a_driver_that_keeps_crashing_or_cannot_load_its_sweep_fails_the_job_with_the_cause(cluster):
    class Unloadable:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    crashing = ty.submit(print, param_space={"x": Unloadable(os.abort, ())})
    raising = ty.submit(print, param_space={"x": Unloadable(int, ("no number",))})
    with pytest.raises(ty.TrialyardError, match=r"cannot be loaded.*no number"):
        raising.wait()
    with pytest.raises(ty.TrialyardError, match=r"crashed 5 times in a row.*SIGABRT"):
        crashing.wait()


@pytest.mark.slow
def test_the_folder_of_a_run_that_went_away_from_a_machine_with_no_node_leads_to_its_job(cli, monkeypatch):
    monkeypatch.setattr(Connection, "has_node", False)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(submitting, "follow", lambda *_: sys.exit())
        ty.run(lambda config: {"x": 7}, name="lid")
    with pytest.raises(ty.InvalidRequestError, match="exists already"):
        ty.run(print, name="lid")
    job = ty.get_job("lid")
    assert f"trialyard pull {job.id} " in cli("results", "trialyard_results/lid", status=2)
    shutil.copytree("trialyard_results/lid", "never-pulled")
    assert ty.resume("trialyard_results/lid").trials[0].metrics["x"] == 7
    cli("delete", job.id)
    assert "no longer has" in cli("resume", "./never-pulled", status=2)
    cli("resume", "trialyard_results/lid", "--add-samples", 1)
    assert [trial.metrics["x"] for trial in ty.load("trialyard_results/lid")] == [7, 7]
    assert ty.get_job("lid").id != job.id


def test_an_attached_sweep_is_steered_and_read_as_a_submitted_one_is(cluster, cli, drivers, tmp_path):
    source = f"""
        import os, time, trialyard as ty
        def train(config):
            print("started")
            while not os.path.exists({str(tmp_path / "go")!r}):
                time.sleep(0.05)
        ty.run(train, num_samples=2, max_concurrent_trials=1, name="attached")
    """
    driver = drivers.start(cluster.env, source)
    wait_until(lambda: "(trial-00000) started" in driver.output, "the first trial")
    cli("pause", "attached")
    cli("update", "attached", "--add-samples", 1)
    cli("cancel", "attached", "--trial", 0)
    assert [each["status"] for each in json.loads(cli("results", "attached", "--json"))][:2] == [
        "stopped",
        "pending",
    ]
    assert cli("logs", "attached", "--trial", 0) == "started\n"
    (tmp_path / "go").touch()
    cli("resume", "attached")
    cli("wait", "attached")
    assert "2 completed, 1 stopped" in driver.finish()
