"""Fills the cluster with adaptive trials, then runs urgent jobs that each need a whole node.

It reports the seconds from the last victim's checkpoint to the first line of the urgent trial. Every victim
must end with the history that an undisturbed run gives.
"""

import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

from harness import is_smoke_test, publish, require, require_completed

import trialyard as ty

PATIENCE_SECONDS = 120


def advance(value):
    return (value * 1103515245 + 12345) % 2**31


def train(config):
    """Each report is a step of a recurrence, so a lost or repeated one shows in all that follow."""
    start = ty.get_checkpoint()
    value = int((start / "value").read_text()) if start else config["seed"]
    with tempfile.TemporaryDirectory() as folder:
        while not Path(config["gate"]).exists():
            time.sleep(0.1)
            value = advance(value)
            Path(folder, "value").write_text(str(value))
            ty.report({"value": value, "time": time.time()}, checkpoint=folder)


def urgent(config):
    return {"time": time.time()}


def run_background(storage, count):
    space = {"seed": ty.grid_search(range(count)), "gate": str(storage / "gate")}
    ty.run(train, param_space=space, adaptive=True, name="background", storage_path=storage, verbose=0)


def await_progress(path, count, since):
    """Until every background trial has reported after `since`."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        trials = ty.load(path).trials if (path / "output.log").exists() else []
        if sum(trial.metrics.get("time", 0) > since for trial in trials) == count:
            return
        require(time.monotonic() < deadline, "the background trials did not all get going")
        time.sleep(0.2)


def measure(storage, rounds):
    count = int(ty.cluster_resources()["CPU"])
    whole_node = max(node["total"].get("CPU", 0) for node in ty.nodes())
    path, starts = storage / "background", []
    driver = multiprocessing.get_context("spawn").Process(target=run_background, args=(storage, count))
    driver.start()
    try:
        await_progress(path, count, 0)
        for _ in range(rounds):
            results = ty.run(
                urgent,
                resources={"cpu": whole_node},
                options={"priority": 10},
                storage_path=storage,
                verbose=0,
            )
            require_completed(results)
            starts.append(results.trials[0].metrics["time"])
            await_progress(path, count, starts[-1])
    finally:
        (storage / "gate").touch()
        driver.join(PATIENCE_SECONDS)
        driver.kill()
    return ty.load(path), starts, whole_node


def main():
    rounds = 1 if is_smoke_test(__doc__) else 10
    require(len({node["ip"] for node in ty.nodes()}) == 1, "the nodes must share one clock and one disk")
    with tempfile.TemporaryDirectory() as storage:
        results, starts, victims = measure(Path(storage), rounds)
        require_completed(results)
        checkpoints = []
        for trial in results.trials:
            value = trial.config["seed"]
            for report in trial.history:
                value = advance(value)
                require(report["value"] == value, f"{trial.id} left the undisturbed run's path at {report}")
            require(not trial.failures, f"{trial.id} spent a retry")
            checkpoints.append([report["time"] for report in trial.history])
        preemptions = sum(trial.preemptions for trial in results.trials)
    require(
        preemptions == rounds * victims, f"{preemptions} preemptions, where {rounds * victims:g} would do"
    )
    delays = []
    for start in starts:
        # Trials on other nodes go on reporting, so the victims are those whose last reports are oldest.
        last_reports = sorted(max(each for each in times if each < start) for times in checkpoints)
        delays.append(round(start - last_reports[int(victims) - 1], 3))
    seconds = {"median": round(statistics.median(delays), 3), "max": max(delays), "each": delays}
    publish({"rounds": rounds, "preemptions": preemptions, "checkpoint_to_urgent_start_seconds": seconds})


if __name__ == "__main__":
    main()
