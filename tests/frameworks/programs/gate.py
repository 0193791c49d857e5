"""Holds a trial half way, so that a test need not race it. The test copies this file into each project."""

import json
import os
import time
from pathlib import Path

import trialyard as ty

HELD_EPOCH = 2


def wait(epoch, unless=lambda: False):
    """Notes what this node sees of the project, and waits until the test opens the gate."""
    if epoch != HELD_EPOCH:
        return
    gate = Path(os.environ["GATE_FOLDER"])
    note = gate / f"{ty.get_context().node_name}.partial"
    note.write_text(json.dumps({"sees_project": os.path.exists(os.environ["GATE_PROJECT"])}))
    note.rename(note.with_suffix(".json"))
    while not ((gate / "open").exists() or unless()):
        time.sleep(0.05)
