"""Users, reloading and usage on real clusters. tests/unit/manager has their rules in detail."""

import json
import os
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

import trialyard as ty
from support.cluster import SHARED_QUEUES, cli, job, wait_until
from support.hosts import Host
from support.sharing import GatedSweep, is_undisturbed
from support.stepping import Stepping, assert_whole
from trialyard.rpc.client import Client

SWEEP = """
import os, sys
import trialyard as ty

def train(config):
    from trialyard.client.finding import require_client
    return {"speaks_for": require_client().cluster().caller.name, "variables": str(os.environ)}

(trial,) = ty.run(train, name=sys.argv[1], verbose=0)
print("the trial speaks for", trial.metrics["speaks_for"], "RAY_AUTH_TOKEN_PATH" in os.environ)
print(os.environ, trial.metrics["variables"])
"""


@pytest.fixture
def admin(cluster):
    with closing(Client(cluster.address, cluster.env["TRIALYARD_TOKEN"])) as client:
        yield client


@pytest.fixture
def ada(cluster, admin):
    """Her variables. Her machine has a node, which her token must not attach to."""
    yield {"TRIALYARD_ADDRESS": cluster.address, "TRIALYARD_TOKEN": admin.add_user("ada")}
    admin.remove_user("ada")


@pytest.mark.slow
def test_what_a_user_begins_in_a_shell_or_a_script_is_theirs(cluster, ada, tmp_path):
    (tmp_path / "sweep.py").write_text(SWEEP)
    shown = cli(ada, "exec", "--name", "her-shell", "--", "python", "sweep.py", "in-her-shell").stdout
    assert "the trial speaks for ada False" in shown
    cli(ada, "submit", "sweep.py", "in-her-script", "--name", "her-script")
    log = cli(ada, "logs", "her-script", "--follow").stdout
    assert "the trial speaks for ada" in log and "TRIALYARD_TOKEN" in log
    assert cluster.env["TRIALYARD_TOKEN"] not in shown + log

    jobs = [job(cluster, name) for name in ("her-shell", "in-her-shell", "her-script", "in-her-script")]
    kinds = ["exec", "sweep", "script", "attached"]
    assert [(each["user"], each["kind"]) for each in jobs] == [("ada", kind) for kind in kinds]


TUNE = """
import pathlib, sys
from ray import tune

config = tune.RunConfig(name="her-tuner", storage_path=str(pathlib.Path("results").absolute()), verbose=0)
results = tune.Tuner(lambda config: {"score": 7}, run_config=config).fit()
pathlib.Path("best.txt").write_text(str(results[0].metrics["score"]))
print("got", sys.argv[1:])
sys.exit(3)
"""


@pytest.mark.slow
def test_a_users_tune_script_runs_on_the_head_and_its_output_status_and_files_come_back(
    cluster, ada, tmp_path
):
    (tmp_path / "tuning.py").write_text(TUNE)
    done = cli(ada, "tune", "-cfg", "priority=2", "tuning.py", "--epochs", "2", check=False)
    assert done.returncode == 3 and "got ['--epochs', '2']" in done.stdout, done.stderr
    assert (tmp_path / "best.txt").read_text() == "7"
    assert list(tmp_path.glob("results/her-tuner/*/result.json"))
    assert [job(cluster, "her-tuner")[key] for key in ("user", "priority")] == ["ada", 2]


@pytest.mark.slow
def test_a_user_resumes_a_sweep_from_before_the_upgrade(cluster, ada, tmp_path):
    path = shutil.copytree(Path(__file__).parents[1] / "fixtures/unfinished-1/command", tmp_path / "released")
    cli(ada, "resume", path)
    trials = ty.load(path).trials
    assert [(each.status, each.metrics["start"]) for each in trials] == [("completed", n) for n in (0, 2, 0)]
    assert [(each.checkpoint / "step").read_text() for each in trials] == ["4"] * 3
    assert [job(cluster, "command")[key] for key in ("user", "kind")] == ["ada", "sweep"]


def test_a_users_token_cannot_attach_or_join(cluster, ada, drivers, tmp_path):
    reserving = drivers.start(ada, "import trialyard as ty\nwith ty.reserve(): pass")
    home = {"TRIALYARD_HOME": str(tmp_path / "home")}
    joining = cli(ada | home, "start", "--address", cluster.address, check=False)
    assert joining.returncode == 1 and "needs the cluster's own token" in joining.stderr
    assert "ada's token can only submit" in reserving.finish(status=1)
    assert not (tmp_path / "home" / "token").exists()


@pytest.fixture
def reload(admin):
    def with_queue(settings):
        others = {"storage_path": None, "max_drivers": None, "fair_share_half_life": None}
        admin.reload(
            json.dumps({"queues": SHARED_QUEUES | ({"new": settings} if settings else {}), **others})
        )

    yield with_queue
    with_queue(None)


@pytest.mark.slow
def test_a_reload_spares_running_trials_and_binds_the_next(cluster, drivers, reload):
    reload({"limit": {"CPU": 2}})
    sweep = GatedSweep(cluster, drivers, "reloaded", "None", trials=3, queue="new").until_saved(2)
    # A driver tells the manager of a trial's start within a quarter of a second, which is two of these steps.
    steps = len(sweep.trials[1].history)
    sweep.until(lambda: len(sweep.trials[1].history) > steps + 4, "to report both starts")

    reload({"user_limit": {"CPU": 1}, "max_trial_time": "1s"})
    sweep.end(0)
    sweep.until_waiting("is at the user_limit")
    steps = len(sweep.trials[1].history)
    sweep.until(lambda: len(sweep.trials[1].history) > steps + 10, "to run past the new time limit")
    assert len(sweep.attempts) == 2
    sweep.end(1)
    sweep.driver.finish()

    first, second, late = sweep.trials
    assert is_undisturbed(first) and is_undisturbed(second)
    assert (late.status, late.failures) == ("failed", 1) and "max_trial_time of its queue, 1s" in late.error


def stored_until(host):
    with closing(sqlite3.connect(host.home.manager_store)) as db:
        return json.loads(db.execute("SELECT record FROM records WHERE kind = 'meter'").fetchone()[0])[
            "known_at"
        ]


@pytest.mark.slow
def test_usage_is_the_attempts_own_time_across_a_killed_manager_and_a_killed_head(tmp_path):
    (config := tmp_path / "cluster.yaml").write_text("queues: {lab: }")
    with Host(tmp_path / "host") as host:
        host.start_head("--port", 0, "--num-cpus", 1, "--config", config)
        assert "Warning" not in host.last_stderr

        def measure(name):
            """Seconds of usage, and the job."""
            with host.client() as client:
                (entry,) = [each for each in client.usage("job").entries if each.name == name]
                return entry.cpu_hours * 3600, client.job(name)

        with Stepping(host, tmp_path / "manager") as sweep:
            sweep.await_stored()
            os.kill(manager := host.status()["manager_pid"], signal.SIGSTOP)
            time.sleep(2)  # Time that passes while no manager counts it.
            os.kill(manager, signal.SIGKILL)
            wait_until(lambda: host.nodes()["head"]["usage"]["memory_bytes"], "the agent to be back")
            sweep.finish()
        assert_whole(trials := ty.load(sweep.path).trials)
        (attempt,), (seconds, record) = trials[0].attempts, measure("manager")
        assert attempt.ended - attempt.started <= seconds <= record.ended - record.submitted + 1e-3

        adas, own = host.cli("user", "add", "ada").strip(), host.home.kept_token()
        with Stepping(host, tmp_path / "head") as sweep:
            sweep.await_stored()
            held_at = time.time()
            wait_until(lambda: stored_until(host) > held_at + 2, "the store to follow a lease that just runs")
            host.kill("head")
            killed_at = time.time()
        host.env["TRIALYARD_TOKEN"] = adas
        assert "the token of the user ada" in host.cli("start", "--head", "--port", 0, "--tls", status=2)
        assert host.env.pop("TRIALYARD_TOKEN") != host.home.kept_token() == own
        host.start_head("--port", 0, "--num-cpus", 1)
        assert f"the last start had --config {config}" in host.last_stderr
        seconds, record = measure("head")
        started = ty.load(sweep.path).trials[0].attempts[0].started
        assert record.state == "failed" and held_at + 2 - started <= seconds <= killed_at - record.submitted
