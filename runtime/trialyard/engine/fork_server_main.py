"""A fork server's entry point. It imports Ray only if the user's code does, and then keeps Ray from
connecting.
"""

import os
import sys
from multiprocessing.connection import Connection

from trialyard.trial.scratch import ScratchFolder
from trialyard.worker.fork_server import ForkServer
from trialyard.worker.imports import after_import


def main() -> None:
    folder, channel = sys.argv.pop(1), os.dup(0)
    # The channel to the supervisor has come as the standard input, where trials must find nothing to read.
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    server = ForkServer(ScratchFolder(folder), Connection(channel))

    def guard() -> None:
        from trialyard.engine import ray_private

        ray_private.instead_of_connecting(server.leave_for_actor, server.is_ray_initialized)
        ray_private.drop_exit_handler()

    after_import("ray", guard)
    server.serve()
    os._exit(0)


if __name__ == "__main__":
    main()
