"""A trial's code, variables and files, from a script of its own on a real cluster."""

import os
import signal
import tempfile
import time
import zipfile
from pathlib import Path

import pytest

import trialyard as ty
from support.cluster import cli, wait_until
from support.urgent import history, urgent_work


def load(tmp_path, name="sweep"):
    return ty.load(tmp_path / "trialyard_results" / name)


def test_a_script_with_no_main_guard_runs_once_and_its_helpers_in_each_trial(cluster, drivers, tmp_path):
    (tmp_path / "helper.py").write_text(
        "import numpy, os; rng, RANK = numpy.random.default_rng(), os.environ.get('RANK')"
    )
    (tmp_path / "for_driver.py").write_text("import os; assert 'RANK' not in os.environ, 'driver only'")
    source = """
        import multiprocessing, trialyard as ty, helper, for_driver
        open("started", "a").write("once")
        def double(x): return 2 * x
        def train(config):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                doubled = pool.map(config["f"], [1])
            (ty.get_context().trial_dir / f"rank-{helper.RANK}.txt").touch()
            return {"draw": helper.rng.random(), "doubled": doubled + [double(2)]}
        ty.run(train, param_space={"f": double}, num_samples=2, resources=ty.Replicas(2), name="sweep",
               max_concurrent_trials=1)
    """
    output = drivers.start(cluster.env, source).finish()
    first, second = load(tmp_path)
    assert first.metrics["doubled"] == [2, 4] and first.metrics["draw"] != second.metrics["draw"]
    assert {path.name for path in first.path.glob("*.txt")} == {"rank-0.txt", "rank-1.txt"}
    assert (tmp_path / "started").read_text() == "once"
    assert output.count("imports for_driver, but trials run without it") == 1


def test_a_name_from_a_helper_is_the_trials_own_unless_the_driver_uses_it(cluster, drivers, tmp_path):
    (tmp_path / "helper.py").write_text(
        "import os, random; rng, RUN, RANK = random.Random(), os.getpid(), os.environ.get('RANK')\n"
        "CONFIG, HERE = {'rank': RANK}, os.path.dirname(__file__)"
    )
    source = """
        import trialyard as ty
        from helper import CONFIG, HERE, RANK, RUN, rng
        def train(config): return {"draw": rng.random(), "rest": [RANK, CONFIG["rank"], HERE, RUN]}
        open("run", "w").write(str(RUN))
        ty.run(train, num_samples=2, resources=ty.Replicas(1), name="sweep")
    """
    assert "generator" not in drivers.start(cluster.env, source).finish()
    first, second = load(tmp_path)
    assert first.metrics["draw"] != second.metrics["draw"]
    assert first.metrics["rest"] == ["0", "0", str(tmp_path), int((tmp_path / "run").read_text())]


def test_an_import_in_a_function_counts_only_if_that_function_starts_the_sweep(cluster, drivers, tmp_path):
    for name in ("seeding", "plotting"):
        (tmp_path / f"{name}.py").touch()
    source = """
        import sys, trialyard as ty
        def plot():
            import plotting
        def main():
            import seeding
            plot()
            ty.run(lambda config: {"has": sorted({"seeding", "plotting"} & set(sys.modules))}, name="sweep")
        main()
    """
    drivers.start(cluster.env, source).finish()
    assert load(tmp_path).trials[0].metrics["has"] == ["seeding"]


def test_variables_reach_trials_and_their_actors_by_the_rule_and_are_not_stored(cluster, drivers, tmp_path):
    source = """
        import os, ray, trialyard as ty
        os.environ.update(HF_HOME="script", PYTEST_VERSION="script", OWN="script")
        NAMES = ["HF_HOME", "PYTEST_VERSION", "SECRET", "OMP_NUM_THREADS", "SSH_AUTH_SOCK", "OWN", "GIVEN"]
        def read(): return [os.environ.get(name) for name in NAMES]
        def train(config):
            task = ray.remote(runtime_env={"env_vars": {"OWN": "task"}})(read)
            return {"trial": read(), "task": ray.get(task.remote())}
        env = {"env_vars": {"GIVEN": "given"}}
        ty.run(train, resources=ty.Resources(cpu=1, extra_cpu=1), runtime_env=env, name="sweep")
    """
    shell = {"SECRET": "hunter2", "OMP_NUM_THREADS": "9", "SSH_AUTH_SOCK": "shell", "GIVEN": "shell"}
    drivers.start(cluster.env | shell, source).finish()
    (trial,) = results = load(tmp_path)
    common = ["script", "script", "hunter2", "1", os.environ.get("SSH_AUTH_SOCK")]
    assert trial.metrics["trial"] == [*common, "script", "given"]
    assert trial.metrics["task"] == [*common, "task", "given"]
    stored = [path.read_bytes() for path in results.path.glob("code/1/*")]
    with zipfile.ZipFile(results.path / "code/1/modules.zip") as archive:
        stored += map(archive.read, archive.namelist())
    assert not any(b"hunter2" in each for each in stored)


def test_a_library_of_another_version_is_named_once_with_both_and_the_fix(cluster, drivers, tmp_path):
    for name in ("joblib-0.1.dist-info", "selenium-0.1.dist-info"):
        (tmp_path / "site" / name).mkdir(parents=True)
    source = """
        import trialyard as ty
        def train(config):
            import joblib
        ty.run(train, num_samples=4, resources={"cpu": 2})
    """
    search_path = f"{tmp_path / 'site'}:{Path(ty.__file__).parents[1]}"
    output = drivers.start(cluster.env | {"PYTHONPATH": search_path}, source).finish()
    (warning,) = [line for line in output.splitlines() if "where the driver has" in line]
    assert f"joblib {__import__('joblib').__version__} where the driver has 0.1" in warning
    assert "pip install joblib==0.1" in warning and "selenium" not in warning
    assert "runtime_env={'pip': ['joblib==0.1']}" in warning


def test_a_command_gets_its_folder_and_links_and_only_what_it_changed_comes_back(cluster, tmp_path):
    for name in ("job/same", "job/changed", "job/skipped.tmp", "store/images"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "job/data").symlink_to(tmp_path / "store")
    (tmp_path / "job/job.yaml").write_text("""
        name: sweep
        command: sh -c 'ls; cat data/images > model.pt; echo $LEVEL > changed; mv same moved; touch x.tmp'
        runtime_env: {excludes: ["*.tmp"], links: [/nowhere/corpus], env_vars: {LEVEL: 010}}
    """)
    done = cli(cluster.env, "run", "job/job.yaml", cwd=tmp_path)
    (trial,) = load(tmp_path)
    assert {path.name: path.read_text() for path in trial.path.iterdir()} == {
        "output.log": "changed\ndata\nsame\n",
        "model.pt": "store/images",
        "changed": "010\n",
        "moved": "job/same",
    }
    assert "lacks /nowhere/corpus" in done.stderr


def test_a_trial_that_is_killed_for_another_job_keeps_its_files_and_leaves_no_temporary_ones(
    cluster, tmp_path, either_path
):
    def train(config):
        import joblib
        import numpy

        if (tmp_path / "go").exists():
            Path("both").write_text("second")
            return
        for name in ("first", "both"):
            Path(name).write_text("first")
        with joblib.Parallel(2) as parallel:
            (mapped,) = parallel([joblib.delayed(lambda array: array.filename)(numpy.ones(10**6))])
            ty.report({"left": [os.path.dirname(mapped), tempfile.mkdtemp()], "pid": os.getpid()})
            time.sleep(600)

    path, left = tmp_path / "trialyard_results/sweep", []

    def has_reported():
        for report in history(path):
            left.extend([*map(Path, report["left"]), *Path("/dev/shm").glob(f"*loky-{report['pid']}-*")])
        return left

    with urgent_work({"seat": 2}, has_reported, lambda: not (tmp_path / "go").touch()):
        (trial,) = ty.run(
            train,
            resources={"cpu": 1, "seat": 4},
            adaptive=True,
            options={"grace_period": 0},
            chdir_to_trial_dir=True,
            name="sweep",
        )
    assert (trial.status, trial.preemptions) == ("completed", 1)
    assert [(trial.path / name).read_text() for name in ("first", "both")] == ["first", "second"]
    assert len(left) > 2
    wait_until(lambda: not any(each.exists() for each in left), f"{left} to be removed", 30)


@pytest.mark.slow
def test_a_trial_that_is_killed_at_its_timeout_leaves_no_shared_memory(cluster, either_path):
    def train(config):
        from multiprocessing.shared_memory import SharedMemory

        ty.report({"name": SharedMemory(create=True, size=1).name})
        time.sleep(600)

    (trial,) = ty.run(train, trial_timeout=3, verbose=0)
    left = Path("/dev/shm", trial.history[0]["name"])
    wait_until(lambda: not left.exists(), f"{left} to be removed", 10)


@pytest.mark.parametrize("end", ["interrupted", pytest.param("killed", marks=pytest.mark.slow)])
def test_the_files_of_a_running_trial_outlive_its_driver(cluster, drivers, tmp_path, end):
    source = """
        import os, pathlib, time, trialyard as ty
        os.environ["HF_HOME"] = "/models"
        def train(config):
            if not pathlib.Path("go").exists():
                (ty.get_context().trial_dir / "half.bin").write_text("half")
                ty.report({"dir": str(ty.get_context().trial_dir)})
                time.sleep(600)
        ty.run(train, name="sweep", options={"grace_period": 0})
    """
    driver, path = drivers.start(cluster.env, source), tmp_path / "trialyard_results/sweep"
    (report,) = wait_until(lambda: history(path), "the first report")
    driver.send_signal(signal.SIGINT if end == "interrupted" else signal.SIGKILL)
    driver.wait(120)
    if end == "killed":
        (tmp_path / "go").touch()
        assert "had set HF_HOME" in cli(cluster.env, "resume", path).stderr
    assert (load(tmp_path).trials[0].path / "half.bin").read_text() == "half"
    wait_until(lambda: not Path(report["dir"]).parents[1].exists(), "the node to have cleaned up")


@pytest.mark.parametrize(
    "parse", ["return vars(parser.parse_args())", "getopt.getopt(sys.argv[1:], ''); yield {'lr': 1}"]
)
def test_a_parser_that_refuses_the_scripts_flags_still_works(cluster, drivers, tmp_path, parse):
    source = f"""
        import argparse, getopt, sys, trialyard as ty
        sys.argv += ["--samples", "3"]
        def train(config):
            parser = argparse.ArgumentParser()
            parser.add_argument("--lr", default=1)
            {parse}
        ty.run(train, name="sweep")
    """
    assert "called again without them" in drivers.start(cluster.env, source).finish()
    assert load(tmp_path).trials[0].metrics["lr"] == 1


def test_a_module_that_starts_the_sweep_as_it_is_imported_is_not_imported_again(cluster, drivers, tmp_path):
    (tmp_path / "sweep.py").write_text(
        "import pickle, trialyard as ty\nclass Net: pass\n"
        "def train(config): return {'size': len(pickle.dumps(Net()))}\nty.run(train, name='sweep')"
    )
    drivers.start(cluster.env, "import sweep").finish()
    assert [trial.status for trial in load(tmp_path)] == ["completed"]


@pytest.mark.parametrize("starter", ["multiprocessing.get_context('spawn').Process", "threading.Thread"])
def test_a_sweep_starts_from_a_child_process_or_a_thread_of_the_script(cluster, drivers, tmp_path, starter):
    (tmp_path / "helper.py").write_text("CONFIG = {'lr': 1}\ndef fit(): return CONFIG['lr']")
    source = f"""
        import multiprocessing, pickle, threading, trialyard as ty
        from helper import CONFIG, fit
        class Net: pass
        def train(config):
            CONFIG["lr"] = 2
            return dict(found=[fit(), type(pickle.loads(pickle.dumps(Net()))) is Net])
        def sweep(): ty.run(train, name="sweep")
        if __name__ == "__main__":
            (started := {starter}(target=sweep)).start()
            started.join()
    """
    drivers.start(cluster.env, source).finish()
    assert [(each.error, each.metrics.get("found")) for each in load(tmp_path)] == [(None, [2, True])]


def test_a_write_beside_a_shipped_module_is_warned_of(cluster, drivers, tmp_path):
    (tmp_path / "helper.py").write_text("def train(config): open(__file__ + '.cache', 'w').close()")
    output = drivers.start(cluster.env, "import helper, trialyard as ty; ty.run(helper.train)").finish()
    assert "writes helper.py.cache beside" in output
