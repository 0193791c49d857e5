"""Runs a role's command in one replica, with its macros filled in and each line of its output labelled.

Nodes have neither TorchX nor this plugin. So this file's text travels in the job's command, and it imports
only the standard library and trialyard.
"""

import json
import os
import selectors
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from string import Template
from typing import Any

from trialyard.processes import is_running
from trialyard.trial.command_side import CHECKPOINT_VARIABLE, REPORT_VARIABLE, TERMINATED
from trialyard.worker.output import Lines

ROLE_VARIABLE = "TORCHX_ROLE_ENV_"
"""Comes before the name of each of the role's variables, so that they do not act on trialyard's processes."""
RANK0_HOST, RANK0_PORT, NUM_REPLICAS = "TORCHX_RANK0_HOST", "TORCHX_RANK0_PORT", "TORCHX_NUM_REPLICAS"

_LINE_LENGTH = 16_000
"""In characters, which take up to 4 bytes. The trial's log would cut a longer line, and lose its label."""
_POLL_SECONDS, _LAST_READS = 0.05, 20
_NOT_STARTED = 127


def label(replica: int | str, is_stderr: bool) -> str:
    return f"[replica {replica}{' stderr' * is_stderr}] "


def prepared(
    app: Mapping[str, Any], given: Mapping[str, str], folder: str
) -> tuple[list[str], dict[str, str]]:
    """The command and the variables of the replica that trialyard has started with the `given` variables."""
    macros = {
        "app_id": app["id"],
        "replica_id": given["RANK"],
        "img_root": folder,
        "rank0_env": RANK0_HOST,
        **{name: given[name] for name in (CHECKPOINT_VARIABLE, REPORT_VARIABLE)},
    }
    env = {name: value for name, value in given.items() if not name.startswith(ROLE_VARIABLE)}
    roles = {
        name.removeprefix(ROLE_VARIABLE): Template(given[name]).safe_substitute(macros)
        for name in given.keys() - env.keys()
    }
    # To TorchX each replica is a machine. But replicas with one GPU each that share a node are shown all of
    # their GPUs, and then the first worker of each would take the same one.
    devices = given.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if app["role"]["resource"]["gpu"] == 1 and len(devices) > 1:
        env["CUDA_VISIBLE_DEVICES"] = devices[int(given["LOCAL_RANK"])]
    env |= {
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "GROUP_RANK": given["RANK"],
        RANK0_HOST: given["MASTER_ADDR"],
        RANK0_PORT: given["MASTER_PORT"],
        NUM_REPLICAS: given["WORLD_SIZE"],
        # torchrun's copy of its workers' output goes with the attempt's folder, and does not fill /tmp.
        "PET_LOG_DIR": os.path.join(os.path.dirname(given[REPORT_VARIABLE]), "torchrun"),
        **roles,
        "PATH": os.pathsep.join(filter(None, [roles.get("PATH"), given["PATH"], folder])),
    }
    entrypoint, *arguments = app["command"]
    return [entrypoint, *(Template(each).safe_substitute(macros) for each in arguments)], env


class _Replica:
    def __init__(self, number: str) -> None:
        self._number, self._is_terminated = number, False
        # The command is in this process group, so it gets the signal too. Its last output is still needed.
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def run(self, command: list[str], env: Mapping[str, str], is_torchrun: bool) -> int:
        """Returns the command's status, which is negative for a signal."""
        try:
            child = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        except OSError as error:
            self._show(f"The entrypoint {command[0]!r} could not start: {error.strerror}.", True)
            return _NOT_STARTED
        if self._is_terminated:
            child.terminate()
        self._pass_output(child)
        status = child.wait()
        # torchrun answers SIGTERM with a traceback and status 1, which would count as a failure.
        return TERMINATED if is_torchrun and self._is_terminated else status

    def _on_sigterm(self, *_: object) -> None:
        self._is_terminated = True

    def _pass_output(self, child: "subprocess.Popen[bytes]") -> None:
        assert child.stdout and child.stderr
        lines, selector = {False: Lines(), True: Lines()}, selectors.DefaultSelector()
        selector.register(child.stdout, selectors.EVENT_READ, False)
        selector.register(child.stderr, selectors.EVENT_READ, True)
        # Not simply to the end of the pipes, which a daemon that the command has left behind may keep open.
        reads_left = _LAST_READS
        while selector.get_map() and reads_left:
            for key, _ in selector.select(_POLL_SECONDS):
                if data := os.read(key.fd, 2**16):
                    self._show(lines[key.data].add(data), key.data)
                else:
                    selector.unregister(key.fileobj)
            # A shell dies of SIGTERM at once, while the program that it started may still be saving.
            if child.poll() is not None and not (self._is_terminated and _has_others_in_group()):
                reads_left -= 1
        for is_stderr, rest in lines.items():
            self._show(rest.flush(), is_stderr)

    def _show(self, text: str, is_stderr: bool) -> None:
        start = label(self._number, is_stderr)
        for line in text.splitlines():
            for at in range(0, len(line) or 1, _LINE_LENGTH):
                sys.stdout.buffer.write(f"{start}{line[at : at + _LINE_LENGTH]}\n".encode())
        sys.stdout.buffer.flush()


def _has_others_in_group() -> bool:
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            if pid != os.getpid() and os.getpgid(pid) == os.getpgrp() and is_running(pid):
                return True
    return False


def main() -> None:
    app = json.loads(json.loads(sys.argv[1]))
    status = _Replica(os.environ["RANK"]).run(*prepared(app, os.environ, os.getcwd()), app["is_torchrun"])
    if status < 0:
        # By the same signal, so that the trial's error names it.
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


if __name__ == "__main__":
    main()
