"""Code written for Ray Tune, under `ty.run`."""

import ast
import os
import time
from pathlib import Path

import pytest
import ray

import trialyard as ty
from support.cluster import cli, wait_until
from support.urgent import history, urgent_work

pytestmark = pytest.mark.slow

EAST = ty.Resources(cpu=2, label_selector={"zone": "east"})


@pytest.fixture
def counter(tune):
    class Counter(tune.Trainable):
        def setup(self, config, stride=1):
            self.total, self.stride = 0, stride

        def step(self):
            time.sleep(self.config.get("pause", 0))
            self.total += self.stride
            done = self.total == self.config.get("last") or os.path.exists(self.config.get("gate", ""))
            return {"total": self.total, "before": self.iteration, "timesteps_this_iter": 10, "done": done}

        def save_checkpoint(self, folder):
            return {"total": self.total}

        def load_checkpoint(self, state):
            self.total = state["total"]

        def cleanup(self):
            if "cleaned" in self.config:
                Path(self.config["cleaned"], self.trial_id).touch()

    return Counter


def test_one_trainable_file_gives_the_same_metrics_under_tuner_and_under_run(cluster, example):
    lines = example("tune_trainable.py", cluster.env).splitlines()
    theirs, ours = (
        next(ast.literal_eval(line[8:]) for line in lines if line.startswith(label))
        for label in ("Tuner:  ", "ty.run: ")
    )
    assert ours == theirs
    assert [(lr, iteration) for lr, iteration, _ in ours] == [(0.01, 5), (0.1, 5), (0.3, 5)]


def test_a_function_has_tunes_context_and_a_working_folder_of_its_own(cluster, tune, either_path, tmp_path):
    def train(config):
        context = tune.get_context()
        tune.report(
            {
                "names": [context.get_experiment_name(), context.get_trial_id(), context.get_trial_name()],
                "bundles": context.get_trial_resources().bundles,
                "found": os.listdir(),
                "is_in_trial_dir": os.path.samefile(".", context.get_trial_dir()),
                "origin": os.environ["TUNE_ORIG_WORKING_DIR"],
            }
        )
        Path("model.pt").touch()

    trainable = tune.with_resources(train, {"gpu": 0.5})
    trials = ty.run(trainable, num_samples=2, name="own", storage_path=tmp_path, reuse_actors=True).trials
    for trial in trials:
        expected = {"names": ["own", trial.id, trial.id], "bundles": [{"GPU": 0.5}], "found": []}
        assert (
            trial.metrics.items() >= (expected | {"is_in_trial_dir": True, "origin": str(tmp_path)}).items()
        )


@pytest.mark.parametrize(
    ("statement", "is_ahead"), [("from ray import tune", True), ("tune = __import__('ray.tune').tune", False)]
)
def test_reports_arrive_when_only_the_trial_imports_tune(cluster, drivers, statement, is_ahead):
    source = """
        import sys
        import trialyard as ty

        def train(config):
            assert ("ray.tune" in sys.modules) == IS_AHEAD
            STATEMENT
            tune.report({"loss": 1})
            tune.report({"loss": 2, "done": True})
            tune.report({"loss": 3})

        (trial,) = ty.run(train).trials
        print("Result:", trial.status, [each["loss"] for each in trial.history])
    """.replace("STATEMENT", statement).replace("IS_AHEAD", str(is_ahead))
    assert "Result: completed [1, 2]" in drivers.start(cluster.env, source).finish()


def test_a_function_is_preempted_and_goes_on_from_tunes_checkpoint(cluster, tune, tmp_path):
    def train(config):
        step = 0
        if checkpoint := tune.get_checkpoint():
            step = int(Path(checkpoint.to_directory("restored"), "step").read_text())
        os.mkdir("saved")
        while True:
            step += 1
            Path("saved/step").write_text(str(step))
            metrics = {"step": step, "done": bool(checkpoint)}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory("saved"))
            time.sleep(0.1)

    with urgent_work(EAST, lambda: history(tmp_path / "sweep")):
        (trial,) = ty.run(train, resources=EAST, adaptive=True, name="sweep", storage_path=tmp_path).trials
    assert (trial.status, trial.preemptions) == ("completed", 1)
    assert [each["step"] for each in trial.history] == [each["training_iteration"] for each in trial.history]


def test_a_class_ends_by_done_or_stop_with_its_last_state_saved(cluster, tune, counter, tmp_path):
    trainable = tune.with_resources(
        tune.with_parameters(counter, stride=2), lambda config: {"cpu": 0.5 if config["last"] else 1}
    )
    space = {"last": tune.grid_search([6, None]), "cleaned": str(tmp_path)}
    trials = ty.run(trainable, param_space=space, stop={"training_iteration": 5}).trials
    assert [(trial.status, trial.metrics["total"]) for trial in trials] == [("completed", 6), ("stopped", 10)]
    for trial in trials:
        state = ray.cloudpickle.loads(next(trial.checkpoint.glob("*.pkl")).read_bytes())
        assert state == {"total": trial.metrics["total"]}
        assert (tmp_path / trial.id).exists()


def test_a_class_is_preempted_and_keeps_its_state_and_its_counters(cluster, counter, tmp_path):
    space, gate = {"pause": 0.05, "gate": str(tmp_path / "gate")}, tmp_path / "gate"
    with urgent_work(EAST, lambda: len(history(tmp_path / "sweep")) > 2, then=gate.touch):
        results = ty.run(
            counter, param_space=space, resources=EAST, adaptive=True, name="sweep", storage_path="."
        )
    (trial,) = results.trials
    assert (trial.status, trial.preemptions) == ("completed", 1)
    counts = [(each["total"], each["before"], each["timesteps_total"]) for each in trial.history]
    assert counts == [(n + 1, n, 10 * n + 10) for n in range(len(counts))]


def test_a_class_that_cannot_save_still_runs_and_its_error_is_the_trials(cluster, tune):
    class Failing(tune.Trainable):
        def step(self):
            return {"ratio": 1 / (2 - self.iteration)}

    (trial,) = ty.run(Failing).trials
    assert (trial.status, len(trial.history), trial.checkpoint) == ("failed", 2, None)
    assert "ZeroDivisionError" in trial.error


def test_a_placement_group_factory_gives_room_to_the_trials_tasks(cluster, tune):
    def train(config):
        other = ray.get(ray.remote(lambda: os.environ["TRIALYARD_NODE_NAME"]).remote())
        yield {"nodes": sorted([other, ty.get_context().node_name])}

    factory = tune.PlacementGroupFactory([{"CPU": 1}, {"CPU": 1}], strategy="STRICT_SPREAD")
    assert ty.run(train, resources=factory).trials[0].metrics["nodes"] == ["head", "worker"]


def test_with_parameters_survives_its_driver(cluster, drivers, tmp_path):
    source = """
        import os, time
        from ray import tune
        import trialyard as ty

        def train(config, data):
            tune.report({"total": sum(data) * config["twice"]})
            while not os.path.exists(config["gate"]):
                time.sleep(0.05)

        ty.init()
        space = {"x": 2, "twice": tune.sample_from(lambda c: 2 * c["x"]), "gate": os.path.abspath("gate")}
        ty.run(tune.with_parameters(train, data=[1, 2]), param_space=space, name="sweep", storage_path=".")
    """
    driver = drivers.start(cluster.env, source)
    wait_until(lambda: history(tmp_path / "sweep"), "the first report")
    driver.kill()
    driver.wait()
    (tmp_path / "gate").touch()
    cli(cluster.env, "resume", tmp_path / "sweep")
    (trial,) = ty.load(tmp_path / "sweep").trials
    assert (trial.status, trial.metrics["total"]) == ("completed", 12)
