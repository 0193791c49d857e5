"""From a new Python process, with no cluster running, to the first result: trialyard against Ray Tune.

Tune's side calls ray.init(), whose head asks cloud metadata addresses where it runs. So each side runs in a
network namespace of its own, which needs `unshare` and `ip`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

SIDES = {
    "trialyard": """
import trialyard as ty
assert ty.run(lambda config: {"score": 1}, storage_path=".", verbose=0).trials[0].metrics["score"]
""",
    "tune": """
import os, ray
from ray import tune
ray.init(address="local", include_dashboard=False)
settings = tune.RunConfig(storage_path=os.getcwd(), verbose=0)
assert tune.Tuner(lambda config: {"score": 1}, run_config=settings).fit()[0].metrics["score"]
""",
}
ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def first_result(source):
    with tempfile.TemporaryDirectory() as folder:
        env = {
            name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "TRIALYARD_"))
        }
        command = [*ISOLATED, sys.executable, "-c", f"{source}import time; print(time.time())"]
        began = time.time()
        output = subprocess.check_output(command, cwd=folder, env=env | {"HOME": folder}, timeout=300)
    return float(output.split()[-1]) - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke-test", dest="smoke", action="store_true")
    rounds = [
        {side: first_result(SIDES[side]) for side in SIDES}
        for _ in range(1 if parser.parse_args().smoke else 3)
    ]
    figures = {side: statistics.median(each[side] for each in rounds) for side in SIDES}
    figures["times_as_fast"] = figures["tune"] / figures["trialyard"]
    print(json.dumps(figures))
    if path := os.environ.get("TEST_OUTPUT_JSON"):
        with open(path, "w") as file:
            json.dump(figures, file)


if __name__ == "__main__":
    main()
