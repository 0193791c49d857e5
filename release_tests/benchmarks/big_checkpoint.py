"""The driver's peak memory while a 2 GB checkpoint travels to storage and back, against a 1 MB one.

The trial checkpoints, fails, and on its retry checks every byte that it gets back. It needs 8 GB of disk, and
exits with status 1 if the large checkpoint costs the driver 300 MB more than the small one.
"""

import argparse
import hashlib
import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import trialyard as ty

MB = 10**6
BUDGET_MB = 300


def train(config):
    if saved := ty.get_checkpoint():
        with open(saved / "weights", "rb") as file:
            return {
                "intact": hashlib.file_digest(file, "sha256").hexdigest() == (saved / "digest").read_text()
            }
    with tempfile.TemporaryDirectory() as folder:
        digest, noise = hashlib.sha256(), os.urandom(MB - 8)
        with open(Path(folder, "weights"), "wb") as file:
            for number in range(config["megabytes"]):
                file.write(block := number.to_bytes(8) + noise)
                digest.update(block)
        Path(folder, "digest").write_text(digest.hexdigest())
        ty.report({}, checkpoint=folder)
    raise RuntimeError("This attempt fails on purpose, so that the next one gets the checkpoint back.")


def round_trip(megabytes):
    """Returns this process's peak resident memory so far, in MB. It counts the object store's pages too."""
    with tempfile.TemporaryDirectory() as storage:
        (trial,) = ty.run(
            train, param_space={"megabytes": megabytes}, max_failures=1, storage_path=storage, verbose=0
        )
    if not trial.metrics.get("intact"):
        sys.exit(f"The checkpoint did not come back intact: {trial.error or trial}")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / MB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke-test", dest="smoke", action="store_true", help="Use a checkpoint of 400 MB.")
    megabytes = 400 if parser.parse_args().smoke else 2000
    with ty.LocalCluster([{"num_cpus": 0}, {"num_cpus": 1}]):
        small, started = round_trip(1), time.monotonic()
        large, seconds = round_trip(megabytes), time.monotonic() - started
    found = {
        "checkpoint_mb": megabytes,
        "driver_peak_small_mb": round(small),
        "driver_peak_large_mb": round(large),
        "driver_extra_mb": round(large - small),
        "driver_peak_ratio": round(large / small, 2),
        "round_trip_seconds": round(seconds, 1),
    }
    print(json.dumps(found, indent=2))
    if path := os.environ.get("TEST_OUTPUT_JSON"):
        Path(path).write_text(json.dumps(found))
    sys.exit(large - small >= BUDGET_MB)


if __name__ == "__main__":
    main()
