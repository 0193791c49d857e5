"""Asks one of the node's zygotes for a process. `zygote.py` is the other side.

Each Ray worker starts through this module, so it imports only what loads in no time: `_socket`, for one,
takes a tenth as long as `socket`.
"""

import _socket
import marshal
import os
import struct

FOLDER_VARIABLE = "TRIALYARD_ZYGOTES"
"""The folder with a socket for each kind of zygote. Only the node's own user can enter it."""
RAY_WORKERS, FORK_SERVERS = "workers", "forks"

_PATIENCE_SECONDS = 10
"""A zygote answers at once, unless it is still importing."""


def fork_from_zygote(kind: str, arguments: list[str], env: dict[str, str], stdin: int = 0) -> int | None:
    """Returns the pid of a process that is like a child of the caller, but for who its parent is.

    None if there is no such zygote, or if a fork of it would differ from a new process with these variables.
    """
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        return None
    link = _socket.socket(_socket.AF_UNIX)
    try:
        link.settimeout(_PATIENCE_SECONDS)
        link.connect(os.path.join(folder, kind))
        if not link.recv(1):
            return None
        # From here on the fork may go ahead, so giving up on it could leave two processes with one task.
        link.settimeout(None)
        link.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("3i", stdin, 1, 2))])
        link.sendall(marshal.dumps((arguments, env)))
        link.shutdown(_socket.SHUT_WR)
        return int(link.recv(16) or 0) or None
    except OSError:
        return None
    finally:
        link.close()
