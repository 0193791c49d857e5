"""Gives a driver its job's own packages, which the objects in its param_space and search may need."""

import io
import os
import tempfile
import zipfile
from pathlib import Path

from trialyard.executor.code import Code
from trialyard.model.script import JOB_PACKAGES
from trialyard.worker.overlay import hold_overlay


def add_packages_to_path(code: Code, cache: Path) -> None:
    """Finds or builds the job's overlay in the folder `cache`, and puts it first on `sys.path` and `PATH`.

    A library that this process has imported already stays as it is. The overlay stays until this process
    ends. A failed build raises `TrialyardError`, with uv's message.
    """
    if not code.env.pip:
        return
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(io.BytesIO(code.modules)) as archive:
        archive.extractall(folder, [name for name in archive.namelist() if name.startswith(JOB_PACKAGES)])
        variables = os.environ | code.env.env_vars
        overlay = hold_overlay(Path(folder, JOB_PACKAGES), cache, "the head", variables, code.env.env_vars)
    overlay.put_libraries_on_path()
    overlay.put_programs_on_path()
