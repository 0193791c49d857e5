"""A zygote: a process that has done the slow imports once, and forks a child whenever it is asked for one.

It forks before it reads the request. So it never holds a job's variables, paths or code, and no child can
inherit them from the job before.
"""

import gc
import marshal
import multiprocessing
import os
import resource
import signal
import socket
import sys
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
        if not all(map(may_differ, changed)) or not self._take_python_path(env):
            return False
        for name in self._variables.keys() - env.keys():
            os.environ.pop(name, None)
        os.environ.update(env)
        processes.note_variables_at_start(env)
        sys.argv = arguments
        # It admits a process to another's pools and managers, and is drawn as `multiprocessing` is imported.
        multiprocessing.current_process().authkey = os.urandom(32)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        _inherit_from(processes.peer_of(link)[0])
        # This fails if the one who asked is gone. So once the agent has found no process of a lease left, no
        # further one can appear with its mark.
        link.sendall(str(os.getpid()).encode())
        return True

    def _take_python_path(self, env: Mapping[str, str]) -> bool:
        """False if Python, started with this PYTHONPATH, might have imported other modules than it has."""
        ours, theirs = _python_path(self._variables), _python_path(env)
        if [each for each in theirs if each in ours] != ours:
            return False
        loaded = {name.partition(".")[0] for name in sys.modules} - {"__main__"} | _IMPORTED_IF_FOUND
        for added in (each for each in theirs if each not in ours and os.path.exists(each)):
            if not os.path.isdir(added) or any(x.partition(".")[0] in loaded for x in os.listdir(added)):
                return False
        first = sys.path.index(self._path[0])  # What the imports have put before it stays there.
        sys.path[first:] = dict.fromkeys([*theirs, *sys.path[first:]])
        return True


def _python_path(env: Mapping[str, str]) -> list[str]:
    folders = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
    return list(dict.fromkeys(map(os.path.abspath, folders)))


def _modification_times(folders: list[str]) -> dict[str, int]:
    return {each: os.stat(each).st_mtime_ns for each in folders if os.path.exists(each)}


def _inherit_from(pid: int) -> None:
    """What a child of that process would have. Its mark is one of the limits."""
    for limit in range(_RLIMITS):
        resource.setrlimit(limit, resource.prlimit(pid, limit))
    os.setpgid(0, os.getpgid(pid))  # Ray kills a worker's whole group when the worker ends.
    os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, pid))
    os.chdir(f"/proc/{pid}/cwd")
    Path("/proc/self/oom_score_adj").write_bytes(Path(f"/proc/{pid}/oom_score_adj").read_bytes())
