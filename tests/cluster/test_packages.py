"""Jobs with packages of their own, on the shared cluster. No test needs an index."""

import json
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import trialyard as ty
from support.cluster import status, wait_until
from support.wheels import OFFLINE, make_project, make_wheel
from trialyard.executor.job_files import named, run_job
from trialyard.userfiles.job_file import load_job

COMMAND = """
    touch "$1/$2"
    until [ "$(ls "$1" | wc -l)" = 4 ]; do sleep 0.05; done
    python -c 'import tinylib; print("library", tinylib.__version__)'
    echo program $(tinylib-version)
"""


def test_jobs_run_side_by_side_with_different_versions_as_functions_and_as_commands(cluster, tmp_path):
    (running := tmp_path / "running").mkdir()

    def train(config):
        import time

        import tinylib

        (running / f"function-{config['n']}").touch()
        while len(list(running.iterdir())) < 4:
            time.sleep(0.05)
        return {"library": int(tinylib.__version__), "program": int(subprocess.getoutput("tinylib-version"))}

    def as_function(version):
        env = {"pip": [*OFFLINE, f"tinylib=={version}"]}
        return ty.run(train, param_space={"n": version}, runtime_env=env, trial_timeout=90)

    def as_command(version):
        make_wheel(f"job-{version}/wheels", "tinylib", version)
        Path(f"job-{version}/requirements.txt").write_text("\n".join([*OFFLINE, "tinylib"]))
        keys = {
            "command": ["sh", "-ec", COMMAND, "sh", str(running), f"command-{version}"],
            "metrics_from_output": {name: rf"{name} (\d)" for name in ("library", "program")},
            "runtime_env": {"pip": "requirements.txt"},
            "trial_timeout": 90,
        }
        (file := Path(f"job-{version}/job.yaml")).write_text(json.dumps(keys))
        return run_job(named(load_job(file)))

    for version in "12":
        make_wheel("wheels", "tinylib", version)
    with ThreadPoolExecutor(4) as pool:
        jobs = [(int(n), pool.submit(run, n)) for run in (as_function, as_command) for n in "12"]
    for version, job in jobs:
        (trial,) = job.result()
        seen = {name: report[name] for report in trial.history for name in {"library", "program"} & {*report}}
        assert seen == {"library": version, "program": version}, trial.error


def test_a_failed_build_fails_its_job_alone_and_blames_no_node(cluster):
    make_wheel("wheels", "tinylib", "1")
    with pytest.raises(ty.TrialyardError, match=r"(?s)cannot be installed on \w+: uv said:.*tinylib==3"):
        ty.run(lambda _: {}, name="unsolvable", runtime_env={"pip": [*OFFLINE, "tinylib==3"]})
    assert Path("trialyard_results/unsolvable/driver.log").read_text().count("granted") == 1
    assert [node["problem"] for node in status(cluster.env)["nodes"]] == ["", ""]


@pytest.mark.slow
def test_a_library_that_ray_imports_is_replaced_in_actors_and_tasks_on_every_node(cluster, drivers):
    # Ray's workers import pyarrow unasked, and must survive one that does not suit the job's numpy.
    make_wheel("wheels", "pyarrow", "0.1", "raise ImportError('needs another numpy')")
    with zipfile.ZipFile(make_wheel("wheels", "pyyaml", "0.1"), "a") as wheel:
        wheel.writestr("yaml/__init__.py", "__version__ = '0.1'")

    source = f"""
        import os, subprocess, ray, yaml, trialyard as ty
        def seen():
            program = subprocess.getoutput("pyyaml-version")
            return [os.environ["TRIALYARD_NODE_NAME"], yaml.__version__, program]
        class Learner:
            def look(self):
                return seen()
        def train(config):
            (learner,) = ty.start_learners(Learner)
            # With a `$`, the task's worker starts through Ray's own script.
            task = ray.remote(num_cpus=0, runtime_env=dict(env_vars=dict(PLACE="$HOME")))(seen)
            return dict(seen=[seen(), *ray.get([learner.look.remote(), task.remote()])])
        request = ty.Learners(num_learners=1, cpus_per_learner=2, gpus_per_learner=1)
        env = dict(pip={[*OFFLINE, "pyyaml==0.1", "pyarrow==0.1"]})
        ty.run(train, name="learners", resources=request, runtime_env=env)
    """
    output = drivers.start(cluster.env, source).finish()
    (trial,) = ty.load("trialyard_results/learners")
    assert not trial.error
    assert [each[0] for each in trial.metrics["seen"][:2]] == ["head", "worker"]
    assert [each[1:] for each in trial.metrics["seen"]] == [["0.1", "0.1"]] * 3
    assert "packages do not suit" in output and "where the driver has" not in output


@pytest.mark.slow
def test_packages_that_kill_rays_workers_fail_their_job_and_blame_no_node(cluster):
    make_wheel("wheels", "pyarrow", "0.1", "import os; os._exit(1)")
    with pytest.raises(
        ty.TrialyardError, match=r"dies as it starts on \w+\. They replace the node's pyarrow"
    ):
        ty.run(print, resources=ty.Resources(extra_cpu=1), runtime_env={"pip": [*OFFLINE, "pyarrow==0.1"]})
    assert [node["problem"] for node in status(cluster.env)["nodes"]] == ["", ""]


@pytest.mark.slow
def test_a_slow_build_is_shown_and_a_resume_and_its_driver_use_the_stored_packages(
    cluster, drivers, tmp_path
):
    gate = tmp_path / "gate"
    make_project("lib", "joblib", "0.1", f"while not os.path.exists({str(gate)!r}): time.sleep(0.05)")
    source = """
        import trialyard as ty
        ty.run(lambda _: {}, name="slow", trial_timeout=1, runtime_env={"pip": ["--no-index", "./lib"]})
    """
    driver = drivers.start(cluster.env, source)
    wait_until(lambda: "Installing the job's packages on" in driver.output, "the line about the build")
    driver.terminate()
    driver.wait()
    shutil.rmtree("lib")
    gate.touch()

    def mended(config):
        import joblib

        return {"version": joblib.__version__}

    (trial,) = results = ty.resume("trialyard_results/slow", mended)
    assert trial.metrics["version"] == "0.1"
    on_head = f"""
from pathlib import Path
from trialyard.executor.code import Code
from trialyard.executor.packages import add_packages_to_path
add_packages_to_path(Code.read(Path({str(results.path)!r}), 2), Path("cache"))
import joblib
print(joblib.__version__)
"""
    assert subprocess.check_output([sys.executable, "-c", on_head], text=True) == "0.1\n"
