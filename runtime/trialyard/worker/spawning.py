"""Starts a program in a session of its own.

`os.posix_spawnp` cannot in a Python that was built against a glibc before 2.26, as conda's are.
"""

import ctypes
import os
import signal
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_LIBC = ctypes.CDLL(None)
_SETSIGDEF, _SETSIGMASK, _SETSID = 0x04, 0x08, 0x80
_ADD = {
    os.POSIX_SPAWN_OPEN: _LIBC.posix_spawn_file_actions_addopen,
    os.POSIX_SPAWN_CLOSE: _LIBC.posix_spawn_file_actions_addclose,
    os.POSIX_SPAWN_DUP2: _LIBC.posix_spawn_file_actions_adddup2,
}
_Opaque = ctypes.c_long * 128
"""Larger than any of the C library's structures here."""


def spawn_in_session(arguments: Sequence[str], env: Mapping[str, str], actions: Iterable[Any]) -> int:
    """Returns its pid. No signal is blocked or ignored in it. `actions` are as for `os.posix_spawnp`."""
    if not arguments[0] or any(not name or "=" in name for name in env):
        raise ValueError("an empty program or an illegal variable name")
    words, variables = _strings(arguments), _strings(f"{name}={value}" for name, value in env.items())
    files, attributes, signals, pid = _Opaque(), _Opaque(), _Opaque(), ctypes.c_int()
    _check(_LIBC.posix_spawnattr_init(attributes))
    _check(_LIBC.posix_spawn_file_actions_init(files))
    try:
        for kind, *given in actions:
            _check(_ADD[kind](files, *(os.fsencode(x) if isinstance(x, str) else x for x in given)))
        _LIBC.sigemptyset(signals)
        _check(_LIBC.posix_spawnattr_setsigmask(attributes, signals))
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            _LIBC.sigaddset(signals, int(number))
        _check(_LIBC.posix_spawnattr_setsigdefault(attributes, signals))
        _check(_LIBC.posix_spawnattr_setflags(attributes, _SETSIGDEF | _SETSIGMASK | _SETSID))
        _check(_LIBC.posix_spawnp(ctypes.byref(pid), words[0], files, attributes, words, variables))
    finally:
        _LIBC.posix_spawn_file_actions_destroy(files)
        _LIBC.posix_spawnattr_destroy(attributes)
    return pid.value


def _strings(texts: Iterable[str]) -> Any:
    encoded = [os.fsencode(text) for text in texts]
    if any(b"\0" in each for each in encoded):
        raise ValueError("embedded null byte")
    return (ctypes.c_char_p * (len(encoded) + 1))(*encoded, None)


def _check(error: int) -> None:
    if error:
        raise OSError(error, os.strerror(error))
