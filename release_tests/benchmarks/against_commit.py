"""This checkout against an earlier commit, on trialyard's side of the rows of against_tune.py, and on the
time from a victim's checkpoint to the urgent trial's start.

Each version has a cluster of its own, and they take turns, so that a machine whose speed drifts slows both.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from against_tune import CPUS, cases, settle

import trialyard as ty

ROOT = Path(__file__).parents[2]


def rows_of(cluster):
    return cases(1) | {"preemption": {"trialyard": lambda: preemption(cluster)}}


def preemption(cluster):
    """The median of the workload's ten rounds."""
    command = [sys.executable, ROOT / "release_tests/workloads/preemption.py"]
    figures = json.loads(subprocess.check_output(command, env=os.environ | cluster.env))
    return figures["checkpoint_to_urgent_start_seconds"]["median"]


def serve():
    """Times each row that is named on standard input. It runs with one of the two versions."""
    assert Path(ty.__file__).is_relative_to(os.environ["PYTHONPATH"]), f"{ty.__file__} is the wrong version"
    with ty.LocalCluster([{"num_cpus": CPUS}]) as cluster:
        rows = rows_of(cluster)
        for line in sys.stdin:
            name, side = line.split()
            seconds = rows[name][side]()
            settle()
            print(seconds, flush=True)


def start(version):
    # Otherwise the version that happens to have no bytecode yet would start each slot more slowly.
    compileall.compile_dir(version / "runtime", quiet=1)
    return subprocess.Popen(
        [sys.executable, __file__, "--serve"],
        env=os.environ | {"PYTHONPATH": str(version / "runtime")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def timed(server, name, side):
    print(name, side, file=server.stdin, flush=True)
    return float(server.stdout.readline() or sys.exit("One of the versions has failed; its error is above."))


def compare(before, after, name, side, repeats):
    times = {before: [], after: []}
    for repeat in range(repeats):
        for server in (after, before) if repeat % 2 else (before, after):
            times[server].append(timed(server, name, side))
    ratios = [new / old for old, new in zip(times[before], times[after], strict=True)]
    earlier, current, ratio = map(statistics.median, (times[before], times[after], ratios))
    print(
        f"{name}, {side}: {earlier:.2f} s -> {current:.2f} s, "
        f"{ratio:.2f} times as long (pairs from {min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument(
        "names", nargs="*", help="one, fresh, reused, pool, reports, fits, preemption; all by default"
    )
    parser.add_argument("--repeats", type=int, default=7)
    arguments, rows = parser.parse_args(), rows_of(None)
    if unknown := set(arguments.names) - set(rows):
        parser.error(f"there is no row {min(unknown)}")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        earlier, current = Path(folder, "earlier"), Path(folder, "current")
        archive = Path(folder, "earlier.tar")
        subprocess.run(["git", "archive", "-o", archive, arguments.commit, "runtime"], cwd=ROOT, check=True)
        shutil.unpack_archive(archive, earlier)
        shutil.copytree(ROOT / "runtime", current / "runtime")
        before, after = (servers.enter_context(start(version)) for version in (earlier, current))
        for server in (before, after):
            timed(server, "fresh", "trialyard")  # The first sweep also pays for attaching to Ray.
        for name in arguments.names or rows:
            for side in rows[name]:
                if side.startswith("trialyard"):
                    compare(before, after, name, side, arguments.repeats)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
