"""The entry point of a node's two zygotes: the one for Ray workers, and the one for fork servers.

They are two since a trial that does not import Ray should not pay for its pages at each fork.
"""

import os
import re
import sys
import sysconfig

from trialyard.interpreter_settings import READ_AT_START
from trialyard.worker.zygote import Zygote
from trialyard.worker.zygote_client import RAY_WORKERS

_SET_FOR_EACH_WORKER = re.compile(
    r"TRIALYARD_\w+|\w+_NUM_THREADS|SPT_NOENV|__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"
    r"|RAY_(ADDRESS|JOB_ID|RAYLET_PID|LD_PRELOAD_ON_WORKERS|kill_child_processes_on_worker_exit)"
)
"""By the raylet and by us. Ray and the libraries that it imports might have read any other variable."""


def _serve_ray_workers(zygote: Zygote) -> None:
    from trialyard.engine import ray_private, worker  # noqa: F401
    from trialyard.engine.preload import trialyard_gpus  # noqa: F401

    serve_as_worker = ray_private.load_worker_script()
    zygote.serve(_SET_FOR_EACH_WORKER.fullmatch)
    # When a worker ends, as it does with its driver, Ray kills its process group, but only if it led that.
    os.setpgid(0, 0)
    serve_as_worker()


def _serve_fork_servers(zygote: Zygote) -> None:
    import cloudpickle  # noqa: F401

    from trialyard.engine import fork_server_main

    sysconfig.get_paths()  # The first call loads Python's build settings, which every fork server needs.
    zygote.serve(lambda name: not READ_AT_START.fullmatch(name))
    fork_server_main.main()


if __name__ == "__main__":
    (_serve_ray_workers if sys.argv[1] == RAY_WORKERS else _serve_fork_servers)(Zygote(sys.argv[1]))
