"""What Python does as it exits, without the slow part: it does not take apart the libraries' modules.

A runner freezes the garbage collector's objects once the libraries are loaded, so every search here sees
only what the trial has made.
"""

import atexit
import ctypes
import gc
import io
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NoReturn

_flush_c_streams = ctypes.CDLL(None).fflush
_BUFFERED = (io.BufferedWriter, io.BufferedRandom)
_KEPT_AT_EXIT = (ModuleType, FunctionType, type, str, int, float, os.PathLike)
_IO_BASE = io.IOBase.__base__ or object
"""The class in C beneath every file, which is quicker to check for than the abstract one."""


def freeze() -> None:
    """Call it once the libraries are loaded. It also spares a fork the copy of each page with an object."""
    # Such as the temporary folder that a library makes at import, which the next trial needs too.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    gc.freeze()


def finish(
    modules: Callable[[], Iterable[ModuleType]], after_threads: Callable[[], object] = lambda: None
) -> None:
    """Joins threads, runs exit handlers, and then lets go of what the user's `modules` hold."""
    if threading.active_count() > 1:
        flush_files()  # A thread may never end, and then the process is killed.
    threading._shutdown()  # type: ignore[attr-defined]
    after_threads()
    atexit._run_exitfuncs()
    # Python stops daemon threads at this point. Ours run on, and would trip over what is gone.
    threading.excepthook = lambda _: None
    for module in reversed(list(modules())):
        names = vars(module)
        for name, value in reversed(list(names.items())):
            # Code stays, since a `__del__` may call it.
            if not name.startswith("__") and not issubclass(type(value), _KEPT_AT_EXIT):
                names.pop(name, None)
        value = None  # The loop's variable would keep the last object alive.
    # Held here, the files stay open for the finalizers that write to them. And the collector could close a
    # file before the buffer on top of it.
    files = _open_files()
    gc.collect()
    _call_each(files, "close")
    flush_streams()


def exit_as_python_does(
    raised: BaseException | None, modules: Callable[[], Iterable[ModuleType]]
) -> NoReturn:
    """For a process that a trial has forked and that has come back out of the trainable, or a Tune script."""
    status = raised.code if isinstance(raised, SystemExit) else None
    if raised and not isinstance(raised, SystemExit):
        traceback.print_exception(raised)
        status = 1
    elif not isinstance(status, int | None):
        print(status, file=sys.stderr)
        status = 1
    try:
        finish(modules)
    finally:
        os._exit((status or 0) & 0xFF)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    _flush_c_streams(None)


def flush_files() -> None:
    _call_each(_open_files(), "flush")


def _open_files() -> list[Any]:
    """From the outermost layer inwards: text, then such as gzip, then the buffer."""
    # By type, since `isinstance` would ask proxies for their class, and some import much or warn at that.
    files = [each for each in gc.get_objects() if _is_file(type(each))]
    return sorted(files, key=lambda each: (not isinstance(each, io.TextIOBase), isinstance(each, _BUFFERED)))


def _call_each(files: list[Any], action: str) -> None:
    for file in files:
        with suppress(Exception):
            if file.writable() and file.fileno() > 2:
                getattr(file, action)()


def _is_file(kind: type) -> bool:
    return type.__subclasscheck__(_IO_BASE, kind) and kind is not io.FileIO
