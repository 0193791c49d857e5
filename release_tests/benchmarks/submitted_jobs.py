"""What submitted jobs cost: the time to their first trial, memory while they wait, and their downloads.

It starts a cluster of its own, and needs 8 GB of disk. It exits with status 1 if memory passes its budget.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

import trialyard as ty
from trialyard.client.finding import require_client

MB = 10**6
BUDGET_MB = 300
COMMAND = [sys.executable, "-m", "trialyard"]


def trialyard(*arguments):
    return subprocess.run([*COMMAND, *arguments], check=True, capture_output=True, text=True).stdout.strip()


def first_trial(verb, folder):
    """Seconds from the start of the command to that of the trial's program."""
    began = time.time()
    printed = trialyard(verb, str(folder / "project/job.yaml"))
    if verb == "submit":
        # Waited for without a further process, which on two cores would slow the job's own start.
        ty.get_job(printed).wait()
    return float((folder / "began").read_text()) - began


def compare_starts(folder, rounds):
    (folder / "project").mkdir()
    (folder / "project/job.yaml").write_text(f"command: sh -c 'date +%s.%N > {folder}/began'")
    pairs = [{verb: first_trial(verb, folder) for verb in ("run", "submit")} for _ in range(rounds)]
    return {
        f"{verb}_to_first_trial_seconds": statistics.median(each[verb] for each in pairs) for verb in pairs[0]
    }


def resident(processes):
    """In MB, by process."""
    found = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found[process] = process.memory_info().rss / MB
    return found


def waiting_jobs(count):
    """The memory that the cluster's processes gain, while a reservation holds its only CPU.

    A process that shrinks or ends meanwhile, as those of earlier jobs do, is not set against the others.
    """
    with ty.reserve():
        before, began = resident(psutil.Process().children(recursive=True)), time.monotonic()
        jobs = [ty.submit(print, num_samples=10) for _ in range(count)]
        seconds, states = time.monotonic() - began, {job.state for job in jobs}
        trialyard("status")
        after = resident(psutil.Process().children(recursive=True))
        for job in jobs:
            job.cancel()
    if states != {"waiting"}:
        sys.exit(f"The jobs were {states}, and should all have waited.")
    return {
        "waiting_jobs": count,
        "waiting_jobs_extra_mb": sum(max(0, size - before.get(each, 0)) for each, size in after.items()),
        "submits_a_second": count / seconds,
    }


def save(config):
    with tempfile.TemporaryDirectory() as folder:
        with open(Path(folder, "weights"), "wb") as file:
            file.writelines([os.urandom(MB)] * config["megabytes"])
        ty.report({}, checkpoint=folder)


def tick_milliseconds(client, ended):
    """The manager answers a cancel, of a job that has ended too, only after its next tick."""
    time.sleep(0.02)
    began = time.monotonic()
    client.cancel(ended.id)
    return (time.monotonic() - began) * 1000


def downloads(folder, megabytes, followers):
    job = ty.submit(save, param_space={"megabytes": megabytes})
    job.wait()
    manager = psutil.Process(json.loads(trialyard("status", "--json"))["manager_pid"])
    with ExitStack() as stack:
        client = stack.enter_context(require_client())
        idle = [tick_milliseconds(client, job) for _ in range(20 + megabytes // 10)]
        waiting = ty.submit(print, resources={"absent": 1}, options={"node_wait_timeout": 3600})
        for _ in range(followers):
            follower = stack.enter_context(
                subprocess.Popen([*COMMAND, "logs", waiting.id, "--follow"], stderr=subprocess.DEVNULL)
            )
            while not psutil.Process(follower.pid).net_connections():
                time.sleep(0.05)
        stack.callback(waiting.cancel)
        began, peak, ticks = time.monotonic(), 0, []
        pull = psutil.Popen([*COMMAND, "pull", job.id, folder / "pulled"], stdout=subprocess.DEVNULL)
        while pull.poll() is None:
            peak = max(peak, *resident([pull, manager, *manager.children()]).values())
            ticks.append(tick_milliseconds(client, job))
        seconds = time.monotonic() - began
    if (ty.load(folder / "pulled").trials[0].checkpoint / "weights").stat().st_size != megabytes * MB:
        sys.exit("The checkpoint did not arrive whole.")
    return {
        "pulled_mb": megabytes,
        "pull_seconds": seconds,
        "pull_peak_mb_of_any_process": peak,
        "tick_ms_idle": statistics.median(idle),
        "tick_ms_idle_longest": max(idle),
        "tick_ms_during_pull": statistics.median(ticks),
        "tick_ms_during_pull_longest": max(ticks),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke-test", dest="smoke", action="store_true")
    rounds, jobs, megabytes, followers = (1, 10, 20, 1) if parser.parse_args().smoke else (7, 1000, 2000, 20)
    output = os.environ.get("TEST_OUTPUT_JSON")
    with tempfile.TemporaryDirectory() as name, ty.LocalCluster([{"num_cpus": 1}]) as cluster:
        os.environ.update(cluster.env, TRIALYARD_HOME=name)
        os.chdir(folder := Path(name))
        found = compare_starts(folder, rounds) | downloads(folder, megabytes, followers) | waiting_jobs(jobs)
    found = {name: round(value, 2) for name, value in found.items()}
    print(json.dumps(found, indent=2))
    if output:
        Path(output).write_text(json.dumps(found))
    sys.exit(max(found["waiting_jobs_extra_mb"], found["pull_peak_mb_of_any_process"]) >= BUDGET_MB)


if __name__ == "__main__":
    main()
