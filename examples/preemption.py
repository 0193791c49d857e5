"""An urgent job takes a full cluster from a long adaptive sweep, which then goes on where it stopped."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trialyard as ty

EPOCHS = 30


def train(config):
    saved = ty.get_checkpoint()
    first = int((saved / "epoch").read_text()) + 1 if saved else 0
    print(f"training from epoch {first}")
    for epoch in range(first, EPOCHS):
        time.sleep(1)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "epoch").write_text(str(epoch))
            ty.report({"epoch": epoch}, checkpoint=folder)


def long_sweep(storage):
    for trial in ty.run(train, num_samples=2, adaptive=True, name="long", storage_path=storage):
        print(f"{trial.id}: {len(trial.history)} epochs, {trial.preemptions} preemption(s)")


def main():
    with tempfile.TemporaryDirectory() as storage, ty.LocalCluster([{"name": "a", "num_cpus": 2}]) as cluster:
        colleague = subprocess.Popen([sys.executable, __file__, storage], env=os.environ | cluster.env)
        while colleague.poll() is None and not is_training(Path(storage, "long")):
            time.sleep(0.5)
        ty.run(lambda config: {"answer": 42}, options={"priority": 10}, name="urgent", storage_path=storage)
        sys.exit(colleague.wait())


def is_training(experiment):
    return not ty.available_resources().get("CPU") and all(t.checkpoint for t in ty.load(experiment).trials)


if __name__ == "__main__":
    long_sweep(sys.argv[1]) if sys.argv[1:] else main()
