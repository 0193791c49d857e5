"""What each Ray worker of a lease does as it starts, the workers of a trial's own tasks and actors
included.
"""

import os

from trialyard import processes
from trialyard.engine import variables
from trialyard.worker.package import Package

MARK_VARIABLE, PACKAGE_VARIABLE = "TRIALYARD_MARK", "TRIALYARD_PACKAGE"
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS")


def join() -> None:
    lease, part = map(int, os.environ[MARK_VARIABLE].split("/"))
    processes.join_lease(lease, part)
    variables.adopt(THREAD_VARIABLES)
    if package := Package.named(os.environ.get(PACKAGE_VARIABLE, "")):
        package.link_originals()
        package.put_on_path()
