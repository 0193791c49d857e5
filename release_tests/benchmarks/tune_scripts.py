"""Unchanged Tune scripts under `trialyard tune` and under Tune itself, on one cluster that is already up.

Each time is that of a whole process, imports included. Tune's side only has its `ray.init` attach to that
cluster, since a head that Ray starts by itself calls out.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import trialyard as ty

sys.path.append(str(Path(__file__).parents[1] / "workloads"))
from harness import publish, require
from tune_examples import TRIALS, TRIALYARD, example, expected, run_script

CPUS = 2
SHORT_TRIALS = """
from ray import tune

def train(config):
    for step in range(3):
        tune.report({{"loss": config["x"] / (step + 1)}})

tuning = tune.TuneConfig(num_samples={count}, metric="loss", mode="min")
print(tune.Tuner(train, param_space={{"x": tune.uniform(0, 1)}}, tune_config=tuning).fit().get_best_result())
"""
UNDER_TUNE = """
import runpy, sys, ray, trialyard
trialyard.init()
ray.init = lambda *_, **__: None
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def compare(script, wanted):
    sides = {"trialyard": [*TRIALYARD, "tune"], "tune": [sys.executable, "-c", UNDER_TUNE]}
    seconds = {}
    for side, command in sides.items():
        while ty.available_resources().get("CPU") != CPUS:
            time.sleep(0.1)
        seconds[side], statuses = run_script([*command, script, "--smoke-test"])
        require(statuses == wanted, f"under {side} the trials of {script} are {statuses}")
    print(f"{script.stem}: {seconds['trialyard']:.1f} s against {seconds['tune']:.1f} s", flush=True)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="short, or the names of examples; all by default")
    parser.add_argument("--smoke-test", dest="smoke", action="store_true")
    arguments = parser.parse_args()
    names, count = (["short"], 2) if arguments.smoke else (arguments.names or ["short", *TRIALS], 100)
    figures = {}
    with ty.LocalCluster([{"num_cpus": CPUS}]) as cluster, tempfile.TemporaryDirectory() as folder:
        os.environ.update(cluster.env)
        if "short" in names:
            (script := Path(folder, "short.py")).write_text(SHORT_TRIALS.format(count=count))
            seconds = compare(script, ["TERMINATED"] * count)
            figures["short"] = seconds | {"times_as_fast": seconds["tune"] / seconds["trialyard"]}
        if each := {name: compare(example(name), expected(name)) for name in names if name != "short"}:
            total = {side: sum(its[side] for its in each.values()) for side in ("trialyard", "tune")}
            figures["examples"] = total | {
                "share_of_tunes_time": total["trialyard"] / total["tune"],
                "each": each,
            }
    publish(figures)


if __name__ == "__main__":
    main()
