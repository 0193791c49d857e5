"""A template's entry point. It imports Ray only if the user's code does, and then keeps Ray from
connecting.
"""

import os
import sys
from multiprocessing.connection import Connection

from trialyard.trial.imports import after_import
from trialyard.trial.spool import Spool
from trialyard.trial.template import Template


def main() -> None:
    folder, channel = sys.argv[1], int(sys.argv[2])
    del sys.argv[1:]
    os.set_inheritable(channel, False)
    template = Template(Spool(folder), Connection(channel))

    def guard() -> None:
        from trialyard.engine import ray_private

        ray_private.instead_of_connecting(template.leave_for_actor)

    after_import("ray", guard)
    template.serve()
    os._exit(0)


if __name__ == "__main__":
    main()
