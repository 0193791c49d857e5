import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import trialyard as ty
from trialyard.executor import loop
from trialyard.rpc.client import Client


def test_a_grid_is_repeated_with_fresh_draws_and_stored(cluster):
    space = {"a": ty.grid_search([1, 2, 3]), "deep": {"x": ty.uniform(0, 1)}, "shape": (3, 4), "act": abs}
    results = ty.run(
        lambda c: {"score": c["a"] + c["deep"]["x"]},
        param_space=space,
        num_samples=2,
        metric="score",
        mode="max",
        name="grid",
        storage_path="out",
    )
    assert ty.available_resources() == ty.cluster_resources()
    assert [t.config["a"] for t in results.trials] == [1, 2, 3, 1, 2, 3]
    assert len({t.config["deep"]["x"] for t in results.trials}) == 6
    assert results.best.metrics["score"] == max(t.metrics["score"] for t in results.trials)
    assert results.best.config["act"] is abs
    assert results.path == Path("out/grid").absolute()
    loaded = ty.load("out/grid")
    assert loaded.best.config == results.best.config | {"act": "abs"}
    assert list(loaded.to_dataframe()["config/a"]) == [1, 2, 3, 1, 2, 3]
    with pytest.raises(ty.InvalidRequestError, match=r"exists already.*resume"):
        ty.run(lambda c: {}, name="grid", storage_path="out")


@pytest.mark.slow
def test_each_way_of_failing_fails_that_trial_alone(cluster, either_path):
    def train(config):
        ty.report({"began": 1})
        if config["way"] == "raise":
            raise ValueError("the user's own words")
        if config["way"] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if config["way"] == "hang":
            time.sleep(600)
        return {"loss": 1}

    ways = ty.grid_search(["raise", "kill", "hang", "fine"])
    results = ty.run(train, param_space={"way": ways}, metric="loss", mode="min", trial_timeout=5)
    raised, killed, hung, fine = results.trials
    assert [t.status for t in results.trials] == ["failed", "failed", "failed", "completed"]
    assert "the user's own words" in raised.error and "in train" in raised.error
    assert "trialyard/" not in raised.error
    assert "memory" in killed.error
    assert "trial_timeout" in hung.error
    assert raised.history == [{"began": 1, "training_iteration": 1}]
    assert results.best is fine


def test_a_retry_starts_from_the_checkpoint_and_replaces_later_reports(cluster, either_path, tmp_path):
    def train(config):
        start = int((ty.get_checkpoint() / "step").read_text()) if ty.get_checkpoint() else 0
        for step in range(start + 1, 7):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "step").write_text(str(step))
                ty.report({"step": step, "start": start, "loss": abs(step - 2)}, None if step % 2 else folder)
            if step == 3 and not start:
                raise RuntimeError

    (trial,) = ty.run(train, max_failures=1, metric="loss", mode="min").trials
    assert (trial.status, trial.failures, trial.error) == ("completed", 1, None)
    assert [(r["step"], r["start"], r["training_iteration"]) for r in trial.history] == [
        (1, 0, 1), (2, 0, 2), (3, 2, 3), (4, 2, 4), (5, 2, 5), (6, 2, 6),
    ]  # fmt: skip
    assert (trial.checkpoint / "step").read_text() == "6"
    assert (trial.best_checkpoint / "step").read_text() == "2"
    assert sorted(trial.checkpoint.parent.iterdir()) == [trial.best_checkpoint, trial.checkpoint, trial.path]


@pytest.mark.slow
def test_retries_run_out(cluster):
    (trial,) = ty.run(lambda c: 1 / 0, max_failures=2).trials
    assert (trial.status, trial.failures) == ("failed", 3)


@pytest.mark.slow
def test_a_stop_condition_ends_the_trial_at_that_report(cluster, either_path):
    def train(config):
        for step in range(10**9):
            ty.report({"eval": {"accuracy": step * config["rate"]}})

    stop = {"eval/accuracy": 1, "training_iteration": 5}
    results = ty.run(train, param_space={"rate": ty.grid_search([0.5, 0])}, stop=stop)
    assert [(t.status, len(t.history)) for t in results.trials] == [("stopped", 3), ("stopped", 5)]


@pytest.mark.slow
def test_metrics_may_be_numpy_nested_nan_or_missing(cluster):
    reports = [{"m": np.float32(0.5), "n": {"k": np.arange(2)}}, {"m": math.nan}, {"other": 1}, {"m": 0.25}]
    space = {"i": ty.grid_search(range(4))}
    results = ty.run(lambda c: ty.report(reports[c["i"]]), param_space=space, metric="m", mode="max")
    assert results.best.metrics == {"m": 0.5, "n": {"k": [0, 1]}, "training_iteration": 1}
    assert type(results.best.metrics["m"]) is float
    assert math.isnan(results.trials[1].metrics["m"])


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.slow
def test_process_wide_state_is_seen_only_with_reuse(cluster, either_path, reuse):
    def train(config):
        seen = os.environ.get("LEFT_BEHIND"), hasattr(sys, "left_behind")
        os.environ["LEFT_BEHIND"] = sys.left_behind = "yes"
        return {"seen": seen}

    results = ty.run(train, num_samples=2, max_concurrent_trials=1, reuse_actors=reuse)
    assert [t.metrics["seen"] for t in results.trials] == [
        [None, False],
        ["yes", True] if reuse else [None, False],
    ]


def test_forked_trials_draw_their_own_random_numbers(cluster):
    import random

    def train(config):
        return {"draws": [random.random(), np.random.random()], "parent": os.getppid()}

    results = ty.run(train, num_samples=6, max_concurrent_trials=1)
    assert len({t.metrics["parent"] for t in results.trials}) == 1
    assert len({draw for t in results.trials for draw in t.metrics["draws"]}) == 12


def test_a_forked_trial_that_calls_ray_moves_to_an_actor_without_a_retry(cluster):
    def train(config):
        import ray

        return {"value": ray.get(ray.put(7)), "actor": bool(ray.get_runtime_context().get_actor_id())}

    results = ty.run(train, num_samples=3, max_concurrent_trials=2)
    assert [(t.metrics["value"], t.metrics["actor"], t.failures) for t in results.trials] == [
        (7, True, 0)
    ] * 3


def test_a_trainable_may_hold_an_object_reference(cluster):
    import ray

    data = ray.put(np.ones(10**6))
    assert ty.run(lambda c: {"sum": ray.get(data).sum()}).trials[0].metrics["sum"] == 10**6


@pytest.mark.slow
def test_max_concurrent_trials_holds_across_shapes(cluster):
    def train(config):
        began = time.monotonic()
        time.sleep(0.2)
        return {"span": [began, time.monotonic()]}

    space = {"cpu": ty.grid_search([0.5, 1])}
    results = ty.run(train, param_space=space, num_samples=4, resources=dict, max_concurrent_trials=2)
    spans = [t.metrics["span"] for t in results.trials]
    assert max(sum(a <= moment < b for a, b in spans) for moment, _ in spans) <= 2


def test_a_daemon_is_gone_before_the_next_trial(cluster, either_path, tmp_path):
    def train(config):
        earlier = [int(each.name[4:]) for each in tmp_path.glob("pid-*")]
        alive = [
            pid for pid in earlier if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"
        ]
        (tmp_path / f"pid-{subprocess.Popen(['sleep', '600'], start_new_session=True).pid}").touch()
        return {"earlier": len(earlier), "alive": alive}

    second = ty.run(train, num_samples=2, max_concurrent_trials=1).trials[1]
    assert (second.metrics["earlier"], second.metrics["alive"]) == (1, [])


def test_one_snapshot_a_tick_with_a_thousand_trials_pending(cluster, monkeypatch):
    reads, executors = [], []
    read = Client.snapshot

    class Watched(loop.Executor):
        def run(self, *given, **named):
            executors.append(self)
            with monkeypatch.context() as patch:
                patch.setattr(Client, "snapshot", lambda *a: reads.append(self.ticks) or read(*a))
                super().run(*given, **named)

    monkeypatch.setattr(loop, "Executor", Watched)
    results = ty.run(
        lambda c: {},
        num_samples=1000,
        reuse_actors=True,
        resources=lambda c: {"cpu": ty.cluster_resources()["CPU"] / 2},
    )
    assert [t.status for t in results.trials] == ["completed"] * 1000
    assert 1 <= len(reads) <= executors[0].ticks
    assert len(set(reads)) == len(reads)


def test_two_threads_run_sweeps_at_once(cluster):
    found = {}

    def sweep(name):
        found[name] = ty.run(lambda c: {"by": name}, num_samples=5, name=name, max_concurrent_trials=1)

    threads = [threading.Thread(target=sweep, args=[name]) for name in ("one", "two")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {name: {t.metrics["by"] for t in r.trials} for name, r in found.items()} == {
        "one": {"one"},
        "two": {"two"},
    }


def test_a_pipe_gets_plain_lines_and_what_trials_print(cluster, either_path, capsys):
    results = ty.run(lambda c: print("from the trial") or {"m": 1}, metric="m", mode="max", name="plain")
    shown = capsys.readouterr().out
    assert "\x1b" not in shown
    for line in ("(trial-00000) from the trial", "plain: 1 completed", "Best: m=1 by trial-00000"):
        assert line in shown
        assert line in (results.path / "output.log").read_text()


def test_a_misspelt_metric_or_stop_key_is_pointed_out(cluster, capsys):
    ty.run(lambda c: {"loss": 1}, metric="los", mode="min", stop={"training_iterations": 2}, verbose=0)
    shown = capsys.readouterr().err
    assert "no 'los'" in shown and "no 'training_iterations'" in shown
