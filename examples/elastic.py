"""Two elastic trials share eight GPUs. One gets faster with more of them, and ends up with most.

The GPUs are only declared, and sleeping stands for training, so this runs on any machine.
"""

import tempfile
import time
from itertools import groupby
from pathlib import Path

import trialyard as ty

SECONDS = 75


def train(config):
    context, saved = ty.get_context(), ty.get_checkpoint()
    samples = int(Path(saved, "samples").read_text()) if saved else 0
    while time.time() < config["until"]:
        time.sleep(0.25)
        samples += 32 * (context.world_size if config["scales"] else 1)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "samples").write_text(str(samples))
            ty.report({"samples": samples, "gpus": context.world_size}, checkpoint=folder)


if __name__ == "__main__":
    with ty.LocalCluster([{"num_cpus": 8, "num_gpus": 8}]):
        results = ty.run(
            train,
            param_space={"scales": ty.grid_search([True, False]), "until": time.time() + SECONDS},
            resources=ty.Replicas((1, 8), gpu=1),
            adaptive=True,
            progress_metric="samples",
        )
    for trial in results.trials:
        sizes = [size for size, _ in groupby(report["gpus"] for report in trial.history)]
        print(f"scales={trial.config['scales']}: GPUs {' -> '.join(map(str, sizes))}")
