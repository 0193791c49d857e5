"""trialyard against Ray Tune and bare pools, on one cluster that is already up.

Each time runs from the call to its return, actor start-up included, and is the median of --repeats.
"""

import argparse
import json
import multiprocessing.forkserver
import os
import statistics
import subprocess
import sys
import tempfile
import time
from unittest import mock

import trialyard as ty

SETTLE_SECONDS = 3
CPUS = 2


def empty(config):
    return {"score": 1}


def reporting(config):
    for step in range(config["reports"]):
        ty.report({"step": step})


def reporting_to_tune(config):
    from ray import tune

    for step in range(config["reports"]):
        tune.report({"step": step})


def ours(trainable, count, reuse=False, space=None):
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        results = ty.run(
            trainable,
            param_space=space,
            num_samples=count,
            reuse_actors=reuse,
            storage_path=folder,
            verbose=0,
        )
        seconds = time.perf_counter() - began
    assert [trial.status for trial in results.trials] == ["completed"] * count, results.trials[0].error
    return seconds


def tune(trainable, count, reuse=False, space=None):
    from ray import tune

    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        results = tune.Tuner(
            trainable,
            param_space=space,
            tune_config=tune.TuneConfig(num_samples=count, reuse_actors=reuse),
            run_config=tune.RunConfig(storage_path=folder, verbose=0),
        ).fit()
        seconds = time.perf_counter() - began
    assert len(results) == count and not results.errors
    return seconds


def actor_pool(count):
    import ray
    from ray.util import ActorPool

    @ray.remote(num_cpus=1)
    class Worker:
        def run(self, config):
            return {"score": 1}

    began = time.perf_counter()
    workers = [Worker.remote() for _ in range(CPUS)]
    done = list(
        ActorPool(workers).map_unordered(lambda worker, config: worker.run.remote(config), [{}] * count)
    )
    seconds = time.perf_counter() - began
    for worker in workers:
        ray.kill(worker)
    assert len(done) == count
    return seconds


def process_pool(trainable, count, fresh=False):
    """With `fresh`, each task has a child of its own, from a fork server that has imported its module."""
    context = multiprocessing.get_context("forkserver" if fresh else "spawn")
    context.set_forkserver_preload([trainable.__module__])
    # The variables would otherwise reach our next sweep too. The fork server does not get our `sys.path`.
    path = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", PYTHONPATH=path):
        began = time.perf_counter()
        with context.Pool(CPUS, maxtasksperchild=1 if fresh else None) as pool:
            pool.map(trainable, [{}] * count, chunksize=1)
        seconds = time.perf_counter() - began
    # So that each repeat imports the libraries, as each of ours does.
    multiprocessing.forkserver._forkserver._stop()
    return seconds


def import_ray():
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import ray"], check=True)
    return time.perf_counter() - began


def cases(scale):
    """By name, the sides to time. The first is ours."""
    from digits_fit import fit

    sizes = (100, 2000, 20_000, 4, 5000, 200)
    fresh, reused, many, reporters, reports, fits = (max(1, int(n * scale)) for n in sizes)
    space = {"reports": reports}
    return {
        "one": {"trialyard": lambda: ours(empty, 1), "import_ray": import_ray},
        "fresh": {"trialyard": lambda: ours(empty, fresh), "tune": lambda: tune(empty, fresh)},
        "reused": {"trialyard": lambda: ours(empty, reused, True), "tune": lambda: tune(empty, reused, True)},
        "pool": {"trialyard": lambda: ours(empty, many, True), "actor_pool": lambda: actor_pool(many)},
        "reports": {
            "trialyard": lambda: ours(reporting, reporters, space=space),
            "trialyard_with_tunes_function": lambda: ours(reporting_to_tune, reporters, space=space),
            "tune": lambda: tune(reporting_to_tune, reporters, space=space),
        },
        "fits": {
            "trialyard": lambda: ours(fit, fits),
            "forkserver_pool": lambda: process_pool(fit, fits, fresh=True),
            "process_pool": lambda: process_pool(fit, fits),
            "tune": lambda: tune(fit, fits),
        },
    }


def settle(seconds=SETTLE_SECONDS):
    """Waits until the side before has left, and Ray has replaced the workers that it used."""
    while ty.available_resources().get("CPU") != CPUS:
        time.sleep(0.1)
    time.sleep(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="one, fresh, reused, pool, reports, fits; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tune-repeats", type=int, default=3, help="Tune's side takes minutes each time")
    parser.add_argument("--smoke-test", dest="smoke", action="store_true")
    arguments = parser.parse_args()
    chosen, figures = cases(0.005 if arguments.smoke else 1), {}
    with ty.LocalCluster([{"num_cpus": CPUS}]):
        ours(empty, 1)  # The first sweep also pays for attaching to Ray.
        for name in arguments.names or chosen:
            times = {}
            for repeat in range(1 if arguments.smoke else arguments.repeats):
                for side, timed in chosen[name].items():
                    if side != "tune" or repeat < arguments.tune_repeats:
                        settle(0 if arguments.smoke else SETTLE_SECONDS)
                        times.setdefault(side, []).append(timed())
            medians = {side: statistics.median(seconds) for side, seconds in times.items()}
            ratios = {side: medians[side] / medians["trialyard"] for side in medians if side != "trialyard"}
            figures[name] = {"seconds": medians, "times_as_fast_as": ratios}
            print(name, json.dumps(figures[name]), flush=True)
    if path := os.environ.get("TEST_OUTPUT_JSON"):
        with open(path, "w") as file:
            json.dump(figures, file)


if __name__ == "__main__":
    main()
