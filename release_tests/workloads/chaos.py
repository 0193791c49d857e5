"""Kills nodes, the manager and the driver at random during a sweep, and compares it with a calm one.

That is done twice: to an attached sweep, and to a submitted one that is also steered before each kill.

It starts a cluster of its own. It exits with status 1 if the results differ, a finished trial ran again, or
anything is still held at the end.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

import trialyard as ty

STEPS = 5
WORKERS = ("a", "b")
FAULTS = ("node", "manager", "driver")
PATIENCE_SECONDS = 180


def train(config):
    """Each step depends on the one before, so a wrong checkpoint changes all that follows."""
    shared, trial = Path(config["shared"]), ty.get_context().trial_id
    with open(shared / "starts", "a") as starts:
        starts.write(f"{trial}\n")
    saved = ty.get_checkpoint()
    done, value = json.loads((saved / "state").read_text()) if saved else (0, config["start"])
    for step in range(done + 1, STEPS + 1):
        # The sweep must not run away from the faults, so trials that are ahead wait, part done.
        while (
            step == config["pause"] and int(trial.rpartition("-")[2]) >= (shared / "allowed").stat().st_size
        ):
            time.sleep(0.02)
        time.sleep(0.02)
        value = config["rate"] * value * (1 - value)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state").write_text(json.dumps([step, value]))
            ty.report({"value": value}, checkpoint=folder if step % 2 else None)


def arguments(shared, seed):
    space = {"start": ty.uniform(0, 1), "rate": ty.uniform(3, 4), "pause": ty.randint(1, STEPS + 1)}
    return {"param_space": space | {"shared": str(shared)}, "metric": "value", "mode": "max", "seed": seed}


def drive(shared, trials, seed):
    if (shared / "sweep").exists():
        ty.resume(shared / "sweep")
    else:
        ty.run(
            train, num_samples=trials, name="sweep", storage_path=shared, verbose=0, **arguments(shared, seed)
        )


class Sweep:
    """A sweep whose driver is a process of its own."""

    def __init__(self, cluster, shared, trials, seed):
        self.shared, self._env, self._cluster = shared, os.environ | cluster.env, cluster
        self._trials, self._seed, self.path = trials, seed, shared / "sweep"
        self._command = [
            sys.executable,
            __file__,
            f"--drive={shared}",
            f"--trials={trials}",
            f"--seed={seed}",
        ]
        shared.mkdir()
        for name in ("starts", "allowed"):
            (shared / name).touch()

    def start(self):
        self.driver = subprocess.Popen(self._command, env=self._env)

    def steer(self, number):
        """An attached sweep is left alone."""

    def kill_driver(self):
        self.close()
        manager_pid(self._cluster)
        self.start()

    def close(self):
        self.driver.kill()
        self.driver.wait()

    def failure(self):
        return self.driver.poll() and f"The driver ended with status {self.driver.returncode}."

    def wait(self):
        self.driver.wait(PATIENCE_SECONDS)

    def allow(self, trials):
        os.truncate(self.shared / "allowed", trials)

    def starts(self):
        return (self.shared / "starts").read_text().split()

    def finished(self):
        if not self.starts():
            return set()
        return {trial.id for trial in ty.load(self.path) if trial.status == "completed"}

    def await_finished(self, count):
        def reached():
            if failure := self.failure():
                sys.exit(failure)
            return len(self.finished()) >= count

        if not eventually(reached):
            sys.exit(f"The sweep is stuck at {len(self.finished())} finished trials.")

    def outcome(self):
        self.wait()
        return [
            (
                t.id,
                t.config | {"shared": ""},
                t.status,
                t.failures,
                t.history,
                (t.checkpoint / "state").read_text(),
            )
            for t in ty.load(self.path)
        ]


class SubmittedSweep(Sweep):
    """Nobody starts its driver again but the head. It is submitted with one sample too few."""

    def start(self):
        self._job = ty.submit(train, num_samples=self._trials - 1, **arguments(self.shared, self._seed))
        self.path = Path(json.loads(self._command_line("jobs", "--json"))[-1]["path"])

    def steer(self, number):
        if not number:
            self._command_line("update", self._job.id, "--add-samples", "1")
        elif number % 2:
            self._command_line("pause", self._job.id)
            self._command_line("resume", self._job.id)
        else:
            changes = ("-cfg", f"priority={number}", "--max-concurrent-trials", str(2 + number % 3))
            self._command_line("update", self._job.id, *changes)

    def kill_driver(self):
        """It is the process that runs in the job's folder. After a restart of the manager it is an orphan."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cwd() == str(self.path.parent):
                    process.kill()

    def close(self):
        self._job.cancel()

    def failure(self):
        return self._job.state == "failed" and self._command_line("why", self._job.id)

    def wait(self):
        self._job.wait(PATIENCE_SECONDS)

    def _command_line(self, *words):
        ty.nodes()  # This waits for a manager that is restarting.
        return subprocess.check_output([sys.executable, "-m", "trialyard", *words], env=self._env, text=True)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return bool(met)


def manager_pid(cluster):
    command = [sys.executable, "-m", "trialyard", "status", "--json"]
    ty.nodes()  # This waits for a manager that is restarting.
    return json.loads(subprocess.check_output(command, env=os.environ | cluster.env))["manager_pid"]


def strike(fault, cluster, sweep, chance):
    if fault == "node":
        cluster.kill_node(name := chance.choice(WORKERS))
        cluster.add_node(name=name, num_cpus=2)
    elif fault == "manager":
        os.kill(manager_pid(cluster), signal.SIGKILL)
    else:
        sweep.kill_driver()


def run_chaos(cluster, sweep, trials, faults, chance):
    """Returns the trials that started again after they had been stored as finished."""
    window, seen = trials // (len(faults) + 1), []
    for number, fault in enumerate(faults):
        sweep.allow((number + 1) * window)
        sweep.await_finished(number * window + chance.randint(1, window))
        seen.append((sweep.finished(), len(sweep.starts())))
        print(f"{len(seen[-1][0])} of {trials} trials have finished. Killing a {fault}.", flush=True)
        sweep.steer(number)
        strike(fault, cluster, sweep, chance)
    sweep.allow(trials)
    sweep.await_finished(trials)
    starts = sweep.starts()
    return {trial for finished, count in seen for trial in finished.intersection(starts[count:])}


def compare(trials, kills, seed):
    chance = random.Random(seed)
    faults = chance.sample(FAULTS * (kills // len(FAULTS)), kills)
    nodes = [{"name": "head", "num_cpus": 0}, *({"name": name, "num_cpus": 2} for name in WORKERS)]
    with tempfile.TemporaryDirectory() as folder, ty.LocalCluster(nodes) as cluster:
        calm, attached = (Sweep(cluster, Path(folder, name), trials, seed) for name in ("calm", "attached"))
        submitted = SubmittedSweep(cluster, Path(folder, "submitted"), trials, seed)
        outcomes, ran_again, total = [], [], ty.cluster_resources()
        for sweep, its_faults in ((calm, []), (attached, faults), (submitted, faults)):
            sweep.start()
            try:
                ran_again += run_chaos(cluster, sweep, trials, its_faults, chance)
                outcomes.append(sweep.outcome())
            finally:
                sweep.close()
        return {
            "seed": seed,
            "trials": trials,
            "kills": dict(Counter(faults)),
            "attempts": {"attached": len(attached.starts()), "submitted": len(submitted.starts())},
            "trials_that_differ": sum(
                not one == two == three for one, two, three in zip(*outcomes, strict=True)
            ),
            "finished_trials_run_again": len(ran_again),
            "free_equals_total": eventually(lambda: ty.available_resources() == total),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--smoke-test", dest="smoke", action="store_true", help="24 trials and 3 kills, not 200 and 21."
    )
    parser.add_argument(
        "--seed", type=int, default=random.randrange(10**6), help="Of the sweep and the kills."
    )
    parser.add_argument("--drive", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--trials", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.drive:
        return drive(given.drive, given.trials, given.seed)
    print(f"Seed {given.seed}", flush=True)
    found = compare(*((24, 3) if given.smoke else (200, 21)), given.seed)
    print(json.dumps(found, indent=2))
    if path := os.environ.get("TEST_OUTPUT_JSON"):
        Path(path).write_text(json.dumps(found))
    sys.exit(
        bool(found["trials_that_differ"] or found["finished_trials_run_again"])
        or not found["free_equals_total"]
    )


if __name__ == "__main__":
    main()
