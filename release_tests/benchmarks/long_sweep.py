"""What a sweep's length costs its driver, and what the snapshot cache saves it."""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

from against_tune import CPUS, empty, ours

import trialyard as ty


def drive(count):
    """In a process of its own, so that its peak memory is the sweep's."""
    ty.init()
    seconds = ours(empty, count, reuse=True)
    print(json.dumps([seconds / count * 1000, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000]))


def measured(cluster, count, repeats):
    command = [sys.executable, __file__, "--drive", str(count)]
    runs = [
        json.loads(subprocess.check_output(command, env=os.environ | cluster.env)) for _ in range(repeats)
    ]
    milliseconds, megabytes = map(statistics.median, zip(*runs, strict=True))
    return {"trials": count, "ms_per_trial": milliseconds, "peak_mb": megabytes}


def snapshot_cost(repeats):
    """A resources function runs inside a tick, where the cache answers. Outside one, each call reads."""

    def thousand_looks():
        began = time.perf_counter()
        for _ in range(1000):
            ty.available_resources()
        return (time.perf_counter() - began) * 1000

    cached = []

    def resources(config):
        if len(cached) < repeats:
            cached.append(thousand_looks())

    with tempfile.TemporaryDirectory() as folder:
        ty.run(
            empty, num_samples=1000, resources=resources, reuse_actors=True, storage_path=folder, verbose=0
        )
    read = statistics.median(thousand_looks() for _ in range(repeats))
    return {"cached_ms": statistics.median(cached), "read_each_time_ms": read}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke-test", dest="smoke", action="store_true")
    parser.add_argument("--drive", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.drive:
        return drive(arguments.drive)
    counts, repeats = ((100, 1000), 1) if arguments.smoke else ((10_000, 100_000), 3)
    with ty.LocalCluster([{"num_cpus": CPUS}]) as cluster:
        short, long = (measured(cluster, count, repeats) for count in counts)
        figures = {
            "short": short,
            "long": long,
            "time_per_trial_ratio": long["ms_per_trial"] / short["ms_per_trial"],
            "memory_growth_mb": long["peak_mb"] - short["peak_mb"],
            "snapshots_for_1000_pending": snapshot_cost(repeats),
        }
    print(json.dumps(figures, indent=2))
    if path := os.environ.get("TEST_OUTPUT_JSON"):
        with open(path, "w") as file:
            json.dump(figures, file)


if __name__ == "__main__":
    main()
