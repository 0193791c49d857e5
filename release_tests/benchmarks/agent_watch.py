"""What watching many trials costs a node's agent, as a share of one core.

python release_tests/benchmarks/agent_watch.py [--smoke-test]

Each trial holds 100 MiB, which two forked children share, and has a memory request that is enforced.
"""

import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

import trialyard as ty
from trialyard.rpc.client import Client

TRIALS, SECONDS = (4, 3) if "--smoke-test" in sys.argv else (64, 40)
CONFIG = dict.fromkeys(["queues", "storage_path", "max_drivers", "fair_share_half_life"])


def train(config):
    folder, held = Path(config["folder"]), b"x" * (100 * 2**20)
    for _ in range(2):
        if not os.fork():
            time.sleep(3600)
    (folder / "started" / str(os.getpid())).touch()
    while not (folder / "done").exists():
        time.sleep(1)
    return {"held": len(held)}


def share_of_a_core(agent):
    began, before = time.monotonic(), sum(agent.cpu_times()[:2])
    time.sleep(SECONDS)
    return (sum(agent.cpu_times()[:2]) - before) / (time.monotonic() - began)


def main():
    node = {"num_cpus": TRIALS, "num_gpus": TRIALS // 4, "memory": f"{TRIALS}GiB"}
    with ty.LocalCluster([node]) as cluster, tempfile.TemporaryDirectory() as folder:
        with Client(cluster.address, cluster.env["TRIALYARD_TOKEN"]) as client:
            client.reload(json.dumps(CONFIG | {"enforce_memory": True}), "")
        (started := Path(folder, "started")).mkdir()
        agent = psutil.Process(ty.nodes()[0]["agent_pid"])
        shares = [share_of_a_core(agent)]

        def measure():
            while len(list(started.iterdir())) < TRIALS:
                time.sleep(1)
            shares.append(share_of_a_core(agent))
            Path(folder, "done").touch()

        threading.Thread(target=measure, daemon=True).start()
        results = ty.run(
            train,
            param_space={"folder": folder},
            num_samples=TRIALS,
            resources={"gpu": 0.25, "memory": "256MiB"},
            storage_path=folder,
            verbose=0,
        )
        assert all(trial.status == "completed" for trial in results), results
        peak = max(trial.attempts[0].peak_memory_bytes for trial in results)
        print(f"Idle: {shares[0]:.1%} of a core.")
        print(
            f"{TRIALS} trials, enforced by {ty.nodes()[0]['memory_enforcement']}: {shares[1]:.1%} of a core."
        )
        print(f"The largest peak that was recorded: {peak / 2**20:.0f} MiB.")


if __name__ == "__main__":
    main()
