"""The process under which a Ray node runs. It ends, with all that it started, when Ray or the agent does.

It keeps the node's zygotes. On the head it is also the Ray driver that reads Ray's resource usage for the
manager.
"""

import logging
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NoReturn

from trialyard import processes
from trialyard.children import Parent
from trialyard.engine import ray_private
from trialyard.engine.ray_usage import RayUsage
from trialyard.model.errors import TrialyardError
from trialyard.worker.zygote_client import FORK_SERVERS, RAY_WORKERS

_READ_SECONDS = 0.2
_ZYGOTE_RESTART_SECONDS = 3


def _receive_orders(parent: Iterable[dict[str, Any]], orders: queue.SimpleQueue[Any]) -> None:
    for each in parent:
        orders.put(each["remove_groups"])


def _keep_zygote(kind: str, env: dict[str, str]) -> None:
    """While there is none, processes start from scratch, which only takes longer."""
    while True:
        subprocess.run([sys.executable, "-P", "-m", "trialyard.engine.zygote_main", kind], env=env)
        time.sleep(_ZYGOTE_RESTART_SECONDS)


def main() -> None:
    parent = Parent()
    family, parameters = parent.settings["family"], parent.settings["ray"]
    head = "gcs_address" not in parameters
    # This variable keeps Ray from logging our SIGTERM as a crash. Ray read it at import, and the workers
    # should not inherit it.
    del os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"]

    def end(*_: object) -> NoReturn:
        processes.kill_until_gone(lambda mark: mark.family == family)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        os._exit(0)

    processes.set_mark(processes.Mark(family))
    processes.become_subreaper()
    processes.on_parent_death(parent.pid, end)
    signal.signal(signal.SIGTERM, end)
    # Taken now, as the raylet takes them. Attaching to Ray adds variables, which no worker would have.
    env = dict(os.environ)
    for kind in (RAY_WORKERS, FORK_SERVERS):
        threading.Thread(target=_keep_zygote, args=[kind, env], name="zygote", daemon=True).start()
    try:
        with parent.reporting_errors():
            try:
                started, vital = ray_private.start_node(head, parent.settings["gpu_models"], **parameters)
            except Exception as error:
                traceback.print_exc()
                raise TrialyardError(f"Ray did not start: {error}") from None
        parent.send(started)
        if head:
            threading.Thread(target=_report_usage, args=(parent, started["ray_address"]), daemon=True).start()
        # Reaping matters: a raylet that is a zombie keeps its actors alive.
        while os.wait()[0] not in vital:
            pass
    finally:
        end()


def _report_usage(parent: Parent, address: str) -> None:
    orders: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
    threading.Thread(target=_receive_orders, args=[parent, orders], daemon=True).start()
    usage, last, sent, pause = RayUsage(), None, None, _READ_SECONDS
    try:
        ray_private.connect(
            address,
            parent.settings["ray"]["node_ip_address"],
            parent.settings["loopback"],
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
        while True:
            with suppress(queue.Empty):
                usage.remove_groups(set(orders.get(timeout=pause)))
            started = time.monotonic()
            reading = usage.read()
            pause = _READ_SECONDS + 10 * (time.monotonic() - started)
            # A reading is not atomic, so it is wrong if a placement group comes or goes meanwhile. Only
            # send one that agrees with the one before.
            if last and reading["outside"] == last["outside"] and reading != sent:
                parent.send(sent := reading)
            last = reading
    except Exception:
        traceback.print_exc()
        os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main()
