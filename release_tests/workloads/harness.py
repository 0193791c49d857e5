"""What the workloads share: their one flag, their checks and their figures."""

import argparse
import json
import os
from pathlib import Path


def is_smoke_test(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--smoke-test", action="store_true", help="Run the quick form.")
    return parser.parse_args().smoke_test


def require(condition, complaint):
    if not condition:
        raise SystemExit(f"FAILED: {complaint}")


def require_completed(results):
    for trial in results.trials:
        require(trial.status == "completed", f"{trial.id} is {trial.status}: {trial.error}")


def publish(figures):
    text = json.dumps(figures, indent=2)
    print(text)
    if path := os.environ.get("TEST_OUTPUT_JSON"):
        Path(path).write_text(text)
