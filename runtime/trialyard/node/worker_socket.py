"""The socket at which this node's Ray workers reach its agent, with one line of JSON each way.

A worker asks for its GPUs (`engine/preload/trialyard_gpus.py`), and a supervisor for what its trial has used
(`worker/metering.py`).
"""

import json
import os
import select
import socket
import socketserver
import threading
from typing import Any

from trialyard import processes
from trialyard.model.quantities import STEP
from trialyard.model.slots import lease_of_group
from trialyard.node.lease_watch import LeaseWatch


class WorkerSocket(socketserver.ThreadingUnixStreamServer):
    daemon_threads, request_queue_size = True, socket.SOMAXCONN

    def __init__(self, name: str, watch: LeaseWatch) -> None:
        super().__init__(f"\0{name}", _Handler)
        self.watch = watch
        threading.Thread(target=self.serve_forever, name="worker-socket", daemon=True).start()

    def verify_request(self, request: Any, client_address: object) -> bool:
        """An abstract socket has no file whose mode would keep other users out."""
        return processes.peer_of(request)[1] == os.geteuid()

    def close(self) -> None:
        self.socket.shutdown(socket.SHUT_RDWR)  # It wakes the loop, which would look only twice a second.
        self.shutdown()
        self.server_close()


class _Handler(socketserver.StreamRequestHandler):
    server: WorkerSocket

    def handle(self) -> None:
        watch = self.server.watch
        try:
            match json.loads(self.rfile.readline() or "null"):
                case {"gpus": {"amount": amount, "group": group, "bundle": bundle}}:
                    holder = None if (lease := lease_of_group(group)) is None else (lease, bundle)
                    with watch.gpus.claim(holder, round(amount * STEP), self._is_open) as ids:
                        self._answer(ids)
                        self.rfile.read()
                case {"usage": {"lease": lease, "part": part, "since": since, "failed": has_failed}}:
                    ending = watch.ending_of(lease, has_failed)
                    self._answer({"samples": watch.samples(lease, part, since), "ending": ending})
        except ConnectionError:
            pass  # The worker was killed, or has stopped waiting.

    def _is_open(self) -> bool:
        closed = select.poll()
        closed.register(self.connection, select.POLLIN)
        return not closed.poll(0)

    def _answer(self, answer: object) -> None:
        self.wfile.write(f"{json.dumps(answer)}\n".encode())
