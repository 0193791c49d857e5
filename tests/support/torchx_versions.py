"""The two versions of TorchX that scripts/torchx-versions installs, each for processes of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PLUGIN = ROOT / "plugins/torchx"
VERSIONS = ("release", "nightly")
CLI = ("-m", "torchx.cli.main")


def env_of(version):
    """The installed plugin gives the entry points, and its source the code as it is now."""
    folder = ROOT / f"{os.environ.get('TRIALYARD_VENV', '.venv')}-torchx" / version
    assert folder.is_dir(), "Run scripts/torchx-versions."
    paths = [PLUGIN / "src", folder, os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}


def python(version, env, *arguments, status=0, cwd=None):
    command, env = [sys.executable, *map(str, arguments)], os.environ | env | env_of(version)
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=240)
    assert done.returncode == status, done.stdout + done.stderr
    return done
