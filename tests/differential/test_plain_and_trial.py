"""Runs each script with `python`, and as a trial that is forked, reused or in an actor, and compares them."""

import json
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import trialyard as ty
from differential.scripts import SCRIPTS
from support.cluster import wait_until

WAYS = ["forked", "reused", "actor"]

FOOTER = """
if __name__ == "__main__" and "AS_TRIAL" not in __import__("os").environ:
    main()
elif __name__ == "__main__":
    import json as _json, os as _os, trialyard as _ty, trialyard.executor.experiment as _experiment
    for _name in _json.loads(_os.environ["AS_TRIAL"]):
        setattr(_experiment, "_MAY_FORK", _name != "actor")
        _ty.run(
            lambda _: main(), name=_name, chdir_to_trial_dir=True, reuse_actors=_name == "reused",
            num_samples=1 if _name == "actor" else 2, max_concurrent_trials=1,
        )
"""


def files_in(folder):
    def content(path):
        if path.is_symlink():
            return os.readlink(path)
        return None if path.is_dir() else (path.read_bytes(), os.access(path, os.X_OK))

    paths = (path for path in folder.rglob("*") if path != folder / "output.log")
    return {str(path.relative_to(folder)): content(path) for path in paths}


def without_frames(output):
    """A trial's traceback starts at its function, and a plain one at the script."""
    return [line for line in output.splitlines() if not line.startswith("  ")]


def python(script, arguments, folder, env):
    folder.mkdir()
    env = os.environ | env | {"WANDB_MODE": "offline", "PWD": str(folder)}
    # As from a terminal: a shell starts a background job, as these tests may be, with SIGINT ignored.
    command = ["env", "--default-signal=INT", sys.executable, "-u", script, *arguments]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(
        command, cwd=folder, env=env, text=True, timeout=200, start_new_session=True, **streams
    )


def run_both(script, ways, env, folder):
    for name, text in {"train.py": textwrap.dedent(script.source) + FOOTER, **script.beside}.items():
        (path := Path(os.path.normpath(folder / "project/code" / name))).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(text)
    train = folder / "project/code/train.py"
    plain = python(train, script.arguments, folder / "plain", {})
    driver = python(train, script.arguments, folder / "driver", env | {"AS_TRIAL": json.dumps(ways)})
    return plain, driver, folder


def compare(script, ways, plain, driver, folder):
    assert driver.returncode == 0, driver.stdout
    assert plain.stdout or files_in(folder / "plain")

    for way in ways:
        for number, trial in enumerate(ty.load(folder / "driver/trialyard_results" / way)):
            assert (way, trial.status) == (way, "failed" if plain.returncode else "completed"), trial.error
            assert len(trial.attempts) == 1
            if way == "reused" and (script.needs_exit or (script.needs_import and number)):
                continue
            assert (way, files_in(trial.path)) == (way, files_in(folder / "plain"))
            log = (trial.path / "output.log").read_text()
            if plain.returncode == 1:
                assert (way, without_frames(log)) == (way, without_frames(plain.stdout))
            elif plain.returncode:
                assert way == "actor" or ("SIGKILL" if plain.returncode < 0 else str(plain.returncode)) in log
            else:
                assert (way, log.splitlines()) == (way, plain.stdout.splitlines())


@pytest.mark.skipif("config.getoption('--slow')", reason="The slow test below compares these too.")
@pytest.mark.parametrize("name", [name for name, script in SCRIPTS.items() if script.is_quick])
def test_a_forked_trial_does_what_the_plain_script_does(name, cluster, tmp_path):
    compare(SCRIPTS[name], ["forked"], *run_both(SCRIPTS[name], ["forked"], cluster.env, tmp_path))


@pytest.fixture(scope="module")
def runs(request, _shared_cluster, tmp_path_factory):
    """The runs of the selected scripts, by name. They go two at a time, since each keeps one core busy."""
    names = [
        item.callspec.params["name"]
        for item in request.session.items
        if "runs" in item.fixturenames and item.module is request.module
    ]
    pool, env = ThreadPoolExecutor(2), _shared_cluster.env
    yield {
        name: pool.submit(run_both, SCRIPTS[name], WAYS, env, tmp_path_factory.mktemp("run"))
        for name in names
    }
    pool.shutdown(cancel_futures=True)
    wait_until(lambda: ty.available_resources() == ty.cluster_resources(), "everything to be free again")


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_every_kind_of_trial_does_what_the_plain_script_does(name, runs):
    compare(SCRIPTS[name], WAYS, *runs[name].result())
