"""The Ray driver of one `trialyard exec`, whose client is no node and so cannot be one itself.

The manager starts it on the head. It only owns the lease's placement group and actor: neither the command nor
its streams pass through it. It does not end with the manager, so that the command outlives a restart.
"""

import os
import threading
import traceback
from contextlib import closing, suppress

from trialyard.children import Parent
from trialyard.engine import driver
from trialyard.engine.sole_actor import SoleActor
from trialyard.model import limits
from trialyard.model.errors import TrialyardError
from trialyard.node.exec_actor import ExecActor
from trialyard.node.settings import is_loopback
from trialyard.private_files import ray_tls_variables

_ACTOR_SECONDS = limits.EXEC_START_SECONDS - 30
"""Ray tries for ever to start an actor on a node whose processes all crash as they start."""


def _give_up_if_told(parent: Parent, actor: SoleActor) -> None:
    """The manager's only message says that the lease has ended while the actor was being started."""
    for _ in parent:
        actor.close()
        os._exit(0)


def main() -> None:
    parent = Parent()
    settings = parent.settings
    # Ray puts a driver's folder on its workers' import path, and fails if that folder has been removed.
    os.chdir("/")
    ray_address, loopback = settings["ray_address"], is_loopback(settings["ray_address"])
    actor = SoleActor(settings["lease"], settings["bundle"])
    threading.Thread(target=_give_up_if_told, args=[parent, actor], daemon=True).start()
    with parent.reporting_errors(), closing(actor):
        try:
            access = {"RAY_AUTH_MODE": "token"} | ray_tls_variables(settings["tls_folder"])
            driver.attach(ray_address, settings["head_ip"], None, loopback, access, None)
            if not actor.start(ExecActor, settings["ray_id"]):
                return parent.send({"started": False})
            actor.call("__ray_ready__", timeout=_ACTOR_SECONDS)
        except Exception as error:
            traceback.print_exc()
            raise TrialyardError(
                f"The command could not be started on node {settings['node']}, and has not run: {error} "
                "logs/agent-*.err in the head's TRIALYARD_HOME has the details."
            ) from None
        parent.send({"started": True})
        # The usual end is that the actor is killed with its lease.
        with suppress(TrialyardError):
            actor.call(
                "serve", *(settings[name] for name in ("address", "token", "may_attach", "key", "lease"))
            )


if __name__ == "__main__":
    main()
