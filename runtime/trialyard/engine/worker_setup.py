"""What each Ray worker of a lease does as it starts, the workers of a trial's own tasks and actors
included.
"""

import os
import re
import sys
from pathlib import Path

from trialyard import processes
from trialyard.engine import ray_private, variables
from trialyard.engine.worker_launch import MARK_VARIABLE
from trialyard.model.script import JOB_PACKAGES
from trialyard.model.specs import INTERFACE_VARIABLE
from trialyard.worker.imports import after_import
from trialyard.worker.overlay import CACHE_VARIABLE, Overlay, hold_overlay
from trialyard.worker.package import Package

PACKAGE_VARIABLE = "TRIALYARD_PACKAGE"
SPARE_VARIABLE = "TRIALYARD_SPARE_LEASE"
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS")


def join() -> None:
    lease = part = 0
    # Ray Train's controller has no mark: it needs the user's modules, but outlives its job's leases.
    if mark := os.environ.get(MARK_VARIABLE):
        lease, part = map(int, mark.split("/"))
        processes.join_lease(lease, part)
        if lease and not part:  # The slot's own worker only passes our messages on.
            ray_private.skip_library_serializers()
    variables.adopt(THREAD_VARIABLES)
    _default_to_nodes_interface()
    if package := Package.named(os.environ.get(PACKAGE_VARIABLE, "")):
        if part and (package.path / JOB_PACKAGES).is_dir():
            _enter_overlay(lease, package)
        package.link_originals()
        package.put_on_path()
    if part:
        after_import("ray.data", lambda: _place_ray_data(lease))


def _default_to_nodes_interface() -> None:
    """NCCL and Gloo would each pick an interface of their own, which the other nodes may not reach."""
    if not (interface := os.environ.get(INTERFACE_VARIABLE)):
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    # A variable would beat these files. Without the `=`, NCCL takes the name for a prefix.
    files = map(
        Path, [os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"]
    )
    if not any(
        re.search(rb"(?m)^\s*NCCL_SOCKET_IFNAME=", each.read_bytes())
        for each in files
        if os.access(each, os.R_OK)
    ):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def _place_ray_data(lease: int) -> None:
    from trialyard.engine import ray_data

    ray_data.take_over(lease)


def install_packages(package: Package) -> Overlay:
    """Returns at once if this node has them already."""
    given, cache = variables.published(), Path(os.environ[CACHE_VARIABLE])
    node, private = os.environ["TRIALYARD_NODE_NAME"], given.env_vars if given else {}
    return hold_overlay(package.path / JOB_PACKAGES, cache, node, os.environ, private)


def _enter_overlay(lease: int, package: Package) -> None:
    if not ((overlay := Overlay.of_lease(lease)) and overlay.python == sys.executable):
        # A task that has left the trial's placement group may be on a node that the lease is not on.
        overlay = install_packages(package)
        overlay.put_libraries_on_path()
    overlay.put_programs_on_path()
    ray_private.survive_broken_pyarrow()
