"""Scripts for Ray Tune, under `trialyard tune`. Each is a process, since the patch stays."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest

import trialyard as ty
from support.cluster import cli, job, wait_until
from support.separate import separate_nodes

pytestmark = pytest.mark.slow


def script(source, name="script.py"):
    Path(name).write_text(textwrap.dedent(source))
    return name


def test_a_script_runs_as_under_python_and_its_trials_as_under_tune(cluster):
    Path("helper.py").write_text("def double(x):\n    return 2 * x\n")
    source = """
        import os, pathlib, sys
        import helper, numpy, pyarrow.fs, pytest, ray
        from ray import tune

        assert (__name__, sys.argv) == ("__main__", ["script.py", "--adaptive", "-cfg"])
        with pytest.warns(UserWarning, match="num_cpus: ignored"):
            ray.init(num_cpus=64, namespace="mine")
        assert ray.get_runtime_context().namespace == "mine"
        assert ray.init(ignore_reinit_error=True).address_info

        class Odd(Exception):
            pass

        def train(config, data):
            context, seen = tune.get_context(), pathlib.Path(os.environ["TUNE_ORIG_WORKING_DIR"], "seen")
            print("printed by", context.get_trial_name())
            pathlib.Path("model.txt").write_text(context.get_trial_id())
            if config["x"] == 2 and not seen.exists():
                seen.touch()
                raise Odd("once")
            return {"y": config["act"](config["x"]) + len(data), "array": numpy.ones(2)}

        trainable = tune.with_parameters(train, data=[0] * 10)
        results = tune.Tuner(
            trainable,
            param_space={"x": tune.grid_search([1, 2]), "act": helper.double},
            tune_config=tune.TuneConfig("max", "y", trial_name_creator=lambda t: f"x{t.config['x']}"),
            run_config=tune.RunConfig("first", os.getcwd(), log_to_file="both.log"),
        ).fit()
        good, bad = results
        assert isinstance(bad.error, Odd) and bad.config["x"] == 2 and 'raise Odd("once")' in str(bad.error)
        assert good.config["act"] is helper.double and good.metrics["array"].shape == (2,)
        assert pathlib.Path(good.path, "model.txt").read_text() == good.metrics["trial_id"]
        assert pathlib.Path(good.path, "both.log").read_text() == "printed by x1\\n"

        os.rename("first", "moved")
        space = {"x": tune.grid_search([1, 2]), "act": helper.double}
        path = os.path.abspath("moved")
        restored = tune.Tuner.restore(path, trainable, param_space=space, resume_errored=True)
        assert sorted(each.metrics["y"] for each in restored.fit()) == [12, 14]

        class Counter(tune.Trainable):
            count = 0
            def step(self):
                self.count += 1
                return {"count": self.count, "cpus": self.trial_resources.required_resources["CPU"]}
            def save_checkpoint(self, folder):
                return {"count": self.count}
            def load_checkpoint(self, state):
                self.count = state["count"]

        def grow(controller, trial, result, scheduler):
            return tune.PlacementGroupFactory([{"CPU": 2}]) if result["count"] == 2 else None

        os.mkdir("bucket")
        remote = pyarrow.fs.SubTreeFileSystem(os.path.abspath("bucket"), pyarrow.fs.LocalFileSystem())
        analysis = tune.run(
            Counter, name="second", storage_path="runs", storage_filesystem=remote, stop={"count": 4},
            scheduler=tune.schedulers.ResourceChangingScheduler(None, grow), checkpoint_at_end=True,
        )
        (history,) = analysis.trial_dataframes.values()
        assert (list(history["count"]), list(history["cpus"])) == ([1, 2, 3, 4], [1, 1, 2, 2])
        assert len(list(pathlib.Path("bucket/runs/second").glob("*/checkpoint_*/*"))) == 2

        def endless(config):
            while True:
                tune.report({"step": 1})

        budget = tune.TuneConfig(num_samples=-1, max_concurrent_trials=1, time_budget_s=1)
        third = tune.RunConfig("third", os.getcwd())
        assert len(tune.Tuner(endless, tune_config=budget, run_config=third).fit()) == 1

        with pytest.raises(Exception, match="needs 99 CPU"):
            tune.run(endless, resources_per_trial={"cpu": 99}, storage_path=os.getcwd())
        sys.exit(7)
    """
    flags = ["-cfg", "queue=light,priority=2", "--adaptive", script(source), "--adaptive", "-cfg"]
    done = cli(cluster.env, "tune", *flags, check=False)
    assert done.returncode == 7, done.stdout + done.stderr
    first = job(cluster, "first")
    assert [first[key] for key in ("state", "queue", "priority", "adaptive")] == [
        "finished",
        "light",
        2,
        True,
    ]
    assert [(each.status, each.metrics["y"]) for each in ty.load("moved")] == [("completed", 14)]
    with pytest.raises(ty.InvalidRequestError, match=r"Tuner\.restore"):
        ty.resume("moved")


def test_nothing_is_lost_when_trials_and_callbacks_misbehave(cluster):
    source = """
        import json, os, pathlib, signal, tempfile, threading, time
        import ray
        from ray import tune

        HERE = pathlib.Path.cwd()

        def save(metrics):
            with tempfile.TemporaryDirectory() as folder:
                pathlib.Path(folder, "state").write_text(json.dumps(metrics))
                tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))

        def is_first(name):
            was_there = (HERE / name).exists()
            (HERE / name).touch()
            return not was_there

        def only_the_scheduler_has_me():
            return "called"

        def train(config):
            if config["case"] == "own files":
                pathlib.Path("result.json").write_text("mine")
                return {"y": config["added"]()}
            if config["case"] == "dies":
                (HERE / "dying").touch()
                threading.Timer(0.5, os._exit, [1]).start()
            if config["case"] == "shorter" and is_first("long attempt"):
                for step in range(3):
                    tune.report({"y": step})
                ray.get(ray.put(1))  # It starts again, in an actor.
            save({"y": config["case"]})

        class Adding(tune.schedulers.FIFOScheduler):
            def on_trial_add(self, controller, trial):
                trial.config["added"] = only_the_scheduler_has_me

        class Unreliable(tune.Callback):
            def on_trial_start(self, trial, **_):
                while trial.config["case"] == "dies" and not (HERE / "dying").exists():
                    time.sleep(0.05)
                time.sleep(2 * (trial.config["case"] == "dies"))

            def on_checkpoint(self, trial, **_):
                assert trial.config["case"] != "on_checkpoint"

            def on_trial_complete(self, trial, **_):
                assert trial.config["case"] != "on_trial_complete"
                if trial.config["case"] == "own files":
                    os.kill(os.getpid(), signal.SIGUSR1)

        cases = ["own files", "dies", "on_checkpoint", "on_trial_complete", "shorter"]
        tune.Tuner(
            train,
            param_space={"case": tune.grid_search(cases)},
            tune_config=tune.TuneConfig(scheduler=Adding(), max_concurrent_trials=1),
            run_config=tune.RunConfig("run", str(HERE), callbacks=[Unreliable()]),
        ).fit()
        results = {each.config["case"]: each for each in tune.Tuner.restore(str(HERE / "run"), train).fit()}
        assert [list(results[case].metrics_dataframe["y"])[-1] for case in cases] == ["called", *cases[1:]]
        assert [case for case in cases if results[case].error] == ["dies", "on_trial_complete"]
        assert [case for case in cases if not results[case].checkpoint] == ["own files", "on_checkpoint"]
        assert pathlib.Path(results["own files"].path, "files/result.json").read_text() == "mine"
    """
    cli(cluster.env, "tune", script(source))
    assert job(cluster, "run")["state"] == "finished"
    assert not list(Path("run/.trialyard").glob("*/trial-*/checkpoint_*"))


@pytest.mark.parametrize(
    "call", ["local_mode=True", "address='ray://127.0.0.1:1'", "enable_resource_isolation=True"]
)
def test_what_ray_init_cannot_honour_is_refused_by_name(cluster, call):
    done = cli(cluster.env, "tune", script(f"import ray\nray.init({call})\nprint('went on')"), check=False)
    assert (done.returncode, done.stdout) == (2, "") and f"ray.init({call.partition('=')[0]}=" in done.stderr


def test_ray_init_shapes_an_embedded_cluster_after_patch_tune(tmp_path, drivers):
    source = """
        import ray, trialyard as ty
        ty.patch_tune()
        with ray.init(num_cpus=3, resources={"seat": 1}):
            print(ray.cluster_resources()["CPU"], ty.cluster_resources()["seat"])
    """
    assert drivers.start({}, source).finish().split()[-2:] == ["3.0", "1"]


def test_a_submitted_script_takes_the_jobs_options_and_its_checkpoints_can_be_pulled(cluster):
    source = """
        import os, pathlib, tempfile
        from ray import tune

        def train(config):
            with tempfile.TemporaryDirectory() as folder:
                pathlib.Path(folder, "weights").write_text("w")
                tune.report({"loss": 1}, checkpoint=tune.Checkpoint.from_directory(folder))

        tune.Tuner(train, run_config=tune.RunConfig("on-head", os.path.abspath("results"))).fit()
    """
    flags = ["--tune", "--adaptive", "-cfg", "priority=3", script(source)]
    submitted = cli(cluster.env, "submit", *flags).stdout.strip()
    cli(cluster.env, "wait", submitted)
    assert [job(cluster, "on-head")[key] for key in ("script", "priority", "adaptive")] == [
        submitted,
        3,
        True,
    ]
    cli(cluster.env, "pull", submitted, "pulled")
    assert (ty.load("pulled").trials[0].checkpoint / "weights").read_text() == "w"


def test_ty_run_takes_pbt_and_has_a_class_save_when_it_is_asked(cluster, tune):
    class Climber(tune.Trainable):
        height = 0

        def step(self):
            self.height += self.config["rate"]
            return {"height": self.height}

        def save_checkpoint(self, folder):
            return {"height": self.height}

        def load_checkpoint(self, state):
            self.height = state["height"]

    scheduler = tune.schedulers.PopulationBasedTraining(
        "training_iteration", perturbation_interval=3, hyperparam_mutations={"rate": [10]}
    )
    space, by = {"rate": ty.grid_search([10, 1])}, {"metric": "height", "mode": "max"}
    fast, slow = ty.run(
        Climber,
        param_space=space,
        scheduler=scheduler,
        stop={"training_iteration": 9},
        max_concurrent_trials=1,
        **by,
    )
    assert [each["height"] for each in fast.history] == list(range(10, 100, 10))
    assert (slow.config, slow.history[0]["height"], slow.score) == ({"rate": 10}, 1, 90)
    assert slow.attempts[0].outcome == "paused"


@contextmanager
def running(nodes, project, *arguments):
    with (project / "log").open("a") as log:
        command = [sys.executable, "-m", "trialyard", *map(str, arguments)]
        process = subprocess.Popen(command, cwd=project, env=os.environ | nodes.env, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print((project / "log").read_text()[-5000:])


@pytest.mark.timeout(600)
def test_pbt_on_two_nodes_with_no_shared_folder_survives_a_preemption_a_lost_node_and_a_restore(tmp_path):
    def hold_both_nodes_at(step):
        (tmp_path / "new").write_text(str(step))
        (tmp_path / "new").replace(tmp_path / "limit")
        return lambda: all((tmp_path / f"{node}-{step}").exists() for node in ("near", "far"))

    def outcomes():
        return {each.outcome for trial in ty.load(project / "results/pbt") for each in trial.attempts}

    with separate_nodes(tmp_path) as nodes:
        (project := nodes.hidden / "project").mkdir()
        shutil.copy(Path(__file__).with_name("programs") / "pbt.py", project)
        arguments = ["tune", "--adaptive", "-cfg", "grace_period=1", "pbt.py", tmp_path]
        is_held = hold_both_nodes_at(2)
        with running(nodes, project, *arguments) as driver:
            wait_until(is_held, "a trial on each node", 200)
            cli(nodes.env, "exec", "-cfg", "priority=10", "--", "true")
            assert "preempted" in outcomes()
            (tmp_path / "near-2").unlink(), (tmp_path / "far-2").unlink()
            wait_until(is_held, "the preempted trial to be back", 200)
            wait_until(hold_both_nodes_at(8), "the first exploits", 200)
            nodes.far.kill("far")
            wait_until(lambda: "lost" in outcomes(), "the lost node to be noticed")
            hold_both_nodes_at(12)
            wait_until((tmp_path / "near-12").exists, "the population to go on", 200)
            driver.send_signal(signal.SIGKILL)
        hold_both_nodes_at(1000)
        with running(nodes, project, *arguments) as driver:
            assert driver.wait(300) == 0
    ends = json.loads((project / "ends.json").read_text())
    assert len(ends) == 4 and not any(has_error for has_error, _ in ends)
    histories = [history for _, history in ends]
    assert {node for each in histories for node in each["node"]} == {"near", "far"}
    for history in histories:
        assert history["step"] == history["training_iteration"] and history["step"][-1] == 20
        # By themselves, the two slow trials would have come to 0.2 and 0.4.
        assert history["score"][-1] > 5
