"""Runs the examples that Ray ships with Tune, unchanged and from where they are installed, with
`trialyard tune`. Beyond the smoke test they need the extra `tune-examples`.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import is_smoke_test, publish, require

TRIALS = {
    "tune_basic_example": 10,
    "custom_func_checkpointing": 5,
    "async_hyperband_example": 20,
    "hyperband_example": 20,
    "hyperband_function_example": 20,
    "pbt_example": 8,
    "pbt_function": 8,
    "pb2_example": 8,
    "optuna_example": 10,
    "optuna_define_by_run_example": 10,
    "optuna_multiobjective_example": 10,
    "lightgbm_example": 4,
    "xgboost_example": 10,
    "logging_example": 5,
    "custom_checkpointing_with_callback": 3,
    "mlflow_example": 10,
}
"""How many each runs with its own flag `--smoke-test`."""
QUICK = ("pbt_function", "custom_checkpointing_with_callback")
TRIALYARD = [sys.executable, "-m", "trialyard"]


def example(name):
    return Path(importlib.util.find_spec("ray").origin).parent / "tune" / "examples" / f"{name}.py"


def expected(name):
    """The second half of mlflow_example fails in Ray's own `setup_mlflow`, under Tune as well."""
    failing = 5 if name == "mlflow_example" else 0
    return ["ERROR"] * failing + ["TERMINATED"] * (TRIALS[name] - failing)


def run_script(command):
    """Returns the seconds that it took, and the status that Tune's own snapshots give each trial."""
    with tempfile.TemporaryDirectory() as home:
        began, env = time.perf_counter(), os.environ | {"HOME": home, "TMPDIR": home}
        done = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        require(done.returncode == 0, f"{command} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
        snapshots = [
            json.loads(each.read_text()) for each in Path(home).glob("ray_results/*/experiment_state*")
        ]
    trials = [json.loads(fields) for each in snapshots for fields, _ in each["trial_data"]]
    return seconds, sorted(trial["status"] for trial in trials)


def trials_of_jobs():
    jobs = json.loads(subprocess.check_output([*TRIALYARD, "jobs", "--all", "--json"]))
    return sum(job["trials"] for job in jobs if job["state"] == "finished")


def main():
    figures = {}
    for name in QUICK if is_smoke_test(__doc__) else TRIALS:
        before = trials_of_jobs()
        figures[name], statuses = run_script([*TRIALYARD, "tune", example(name), "--smoke-test"])
        require(statuses == expected(name), f"the trials of {name} are {statuses}")
        require(
            trials_of_jobs() - before == TRIALS[name], f"the trials of {name} did not run as a job of ours"
        )
        print(f"{name}: {figures[name]:.1f} s", flush=True)
    publish({"seconds": figures})


if __name__ == "__main__":
    main()
