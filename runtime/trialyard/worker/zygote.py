"""A zygote: a process that has done the slow imports once, and forks a child whenever it is asked for one.

It forks before it reads the request. So it never holds a job's variables, paths or code, and no child can
inherit them from the job before.
"""

import gc
import logging
import marshal
import multiprocessing
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from trialyard import processes
from trialyard.worker.zygote_client import FOLDER_VARIABLE

_RLIMITS = 16
"""How many Linux has. Python has no name for some, such as the one that holds a process's mark."""
_IMPORTED_IF_FOUND = {"sitecustomize", "usercustomize"}


class Zygote:
    """Make it before the imports, so that a request which comes meanwhile waits for them."""

    def __init__(self, kind: str) -> None:
        processes.die_with_parent_thread()
        self._variables, self._path = dict(os.environ), list(sys.path)
        self._modified_at = _modification_times(self._path)
        (address := Path(os.environ[FOLDER_VARIABLE], kind)).unlink(missing_ok=True)
        self._listener = socket.create_server(str(address), family=socket.AF_UNIX, backlog=socket.SOMAXCONN)

    def serve(self, may_differ: Callable[[str], object]) -> None:
        """Returns only in a child, which then has the arguments, variables and streams that were asked for.

        `may_differ` is true of the variables that nothing has read so far. A request that changes any other
        is declined, since the change would come too late.
        """
        gc.freeze()  # A collection in a child would otherwise copy every page that holds an object.
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
        while True:
            link, _ = self._listener.accept()
            with link:
                # A package was installed or removed. The node starts a new zygote, which sees that.
                if _modification_times(self._path) != self._modified_at:
                    sys.exit()
                if os.fork():
                    continue
                self._listener.close()
                with suppress(OSError, EOFError):  # The one who asked was killed, or has stopped waiting.
                    if self._become_child(link, may_differ):
                        return
                os._exit(0)

    def _become_child(self, link: socket.socket, may_differ: Callable[[str], object]) -> bool:
        link.sendall(b".")
        _, streams, _, _ = socket.recv_fds(link, 1, 3)
        with link.makefile("rb") as request:
            arguments, env = marshal.loads(request.read())
        changed = {name for name, _ in env.items() ^ self._variables.items()} - {"PYTHONPATH"}
        too_late = sorted(name for name in changed if not may_differ(name))
        if cause := f"it changes {', '.join(too_late)}" if too_late else self._obstacle_on_path(env):
            print(
                f"A process starts anew, and not from the zygote, since {cause}", file=sys.stderr, flush=True
            )
            return False
        first = sys.path.index(self._path[0])  # What the imports have put before it stays there.
        sys.path[first:] = dict.fromkeys([*_python_path(env), *sys.path[first:]])
        for name in self._variables.keys() - env.keys():
            os.environ.pop(name, None)
        os.environ.update(env)
        processes.note_variables_at_start(env)
        sys.argv = arguments
        _redo_what_imports_set()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        _inherit_from(processes.peer_of(link)[0])
        # This fails if the one who asked is gone. So once the agent has found no process of a lease left, no
        # further one can appear with its mark.
        link.sendall(str(os.getpid()).encode())
        return True

    def _obstacle_on_path(self, env: Mapping[str, str]) -> str:
        """Why Python, started with this PYTHONPATH, might have imported other modules; empty if not."""
        ours, theirs = _python_path(self._variables), _python_path(env)
        if [each for each in theirs if each in ours] != ours:
            return "its PYTHONPATH lacks the node's"
        loaded = {name.partition(".")[0] for name in sys.modules} - {"__main__"} | _IMPORTED_IF_FOUND
        for added in (each for each in theirs if each not in ours and os.path.exists(each)):
            if not os.path.isdir(added):
                return f"its PYTHONPATH has the archive {added!r}"
            if hiding := loaded.intersection(name.partition(".")[0] for name in os.listdir(added)):
                return f"its PYTHONPATH has a module {min(hiding)}"
        return ""


def _redo_what_imports_set() -> None:
    # The key admits a process to another's pools and managers, so two jobs must not share it.
    multiprocessing.current_process().authkey = os.urandom(32)
    # A log record's `relativeCreated` counts from it. Python 3.13 has changed its unit.
    vars(logging)["_startTime"] = time.time_ns() if sys.version_info >= (3, 13) else time.time()


def _python_path(env: Mapping[str, str]) -> list[str]:
    folders = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
    return list(dict.fromkeys(map(os.path.abspath, folders)))


def _modification_times(folders: list[str]) -> dict[str, int]:
    return {each: os.stat(each).st_mtime_ns for each in folders if os.path.exists(each)}


def _inherit_from(pid: int) -> None:
    """Takes what a child of that process would inherit. The limits include the mark by which the agent finds
    a lease's processes (see processes.py).
    """
    for limit in range(_RLIMITS):
        resource.setrlimit(limit, resource.prlimit(pid, limit))
    os.setpgid(0, os.getpgid(pid))
    os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, pid))
    os.chdir(f"/proc/{pid}/cwd")
    Path("/proc/self/oom_score_adj").write_bytes(Path(f"/proc/{pid}/oom_score_adj").read_bytes())
