"""The settings of Python itself that a script makes at its top level, which never runs in a trial."""

import builtins
import logging
import multiprocessing
import os
import re
import sys
import warnings
from contextlib import suppress
from typing import Any

READ_AT_START = re.compile(
    r"(LD_|LC_|LANG|MALLOC_|MIMALLOC_|GLIBC_|OPENSSL_|COVERAGE_|COV_CORE_|SETUPTOOLS_).*"
    r"|PYTHON(?!PATH$|BREAKPOINT|UNBUFFERED).*|TZ|TZDIR|HOME|LOCPATH|GCONV_PATH"
)
"""The variables that cannot be changed once Python runs, since the linker, the C library, Python itself or
the `.pth` file of a well-known package has read them. A trial's path and streams are set up anew anyway."""

_STYLES = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}


def read(libraries: set[str]) -> dict[str, Any]:
    """In the driver. `libraries` are top-level names; their loggers get their handlers as they import."""
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    described = {}
    for name, logger in loggers.items():
        if isinstance(logger, logging.Logger) and (top := name.partition(".")[0]) not in ("ray", "trialyard"):
            handlers = [] if top in libraries else list(filter(None, map(_described, logger.handlers)))
            if logger.level or handlers:
                propagate = logger.propagate or not handlers
                described[name] = {"level": logger.level, "propagate": propagate, "handlers": handlers}
    return {
        "loggers": described,
        "logging_disabled": logging.root.manager.disable,
        "ignored_warnings": [
            [_pattern(message), category.__name__, _pattern(module)]
            for action, message, category, module, _ in reversed(warnings.filters)
            if action == "ignore" and isinstance(category, type) and category.__module__ == "builtins"
        ],
        "recursion_limit": sys.getrecursionlimit(),
        "start_method": multiprocessing.get_start_method(allow_none=True),
    }


def apply_before_imports(settings: dict[str, Any]) -> None:
    for message, category, module in settings.get("ignored_warnings", ()):
        # Python's own filters, which the driver has too, must keep their place behind the others.
        if message or module or category not in ("DeprecationWarning", "PendingDeprecationWarning"):
            warnings.filterwarnings("ignore", message, getattr(builtins, category), module)
    if sys.version_info >= (3, 12) and len(os.listdir("/proc/self/task")) > 1:
        # Python warns of each fork in a process that has threads. Those that are here before the user's code
        # are Ray's, in an actor, so a plain run of the script would get no such warning.
        warnings.filterwarnings(
            "ignore", r"This process .* is multi-threaded, use of fork", DeprecationWarning
        )
    sys.setrecursionlimit(max(sys.getrecursionlimit(), settings.get("recursion_limit", 0)))
    if method := settings.get("start_method"):
        # As the default, and not with `set_start_method`, after which the trial's own call of it would raise.
        context: Any = multiprocessing.context
        context._default_context._default_context = multiprocessing.get_context(method)


def apply_after_imports(settings: dict[str, Any]) -> None:
    """A logger that the user's modules have given a handler as they were imported gets no second one."""
    if level := settings.get("logging_disabled"):
        logging.disable(level)
    for name, described in settings.get("loggers", {}).items():
        logger = logging.getLogger(name)
        if logger.level != described["level"]:
            logger.setLevel(described["level"])
        if described["handlers"] and not logger.handlers:
            logger.handlers = [_handler(**each) for each in described["handlers"]]
            logger.propagate = described["propagate"]


def _pattern(matcher: Any) -> str:
    return str(getattr(matcher, "pattern", matcher or ""))


def _described(handler: logging.Handler) -> dict[str, Any] | None:
    if isinstance(handler, logging.NullHandler):
        return None
    formatter = handler.formatter or logging.Formatter()
    return {
        "level": handler.level,
        "file": getattr(handler, "baseFilename", None),
        "to_stdout": getattr(handler, "stream", None) in (sys.stdout, sys.__stdout__),
        # Another class of formatter may fill in fields that the standard one would fail on.
        "format": [formatter._fmt, formatter.datefmt, _STYLES.get(type(formatter._style), "%")]
        if type(formatter) is logging.Formatter and not handler.filters
        else [logging.BASIC_FORMAT],
    }


def _handler(level: int, file: str | None, to_stdout: bool, format: list[Any]) -> logging.Handler:
    handler: logging.Handler = logging.StreamHandler(sys.stdout if to_stdout else sys.stderr)
    if file:
        with suppress(OSError):  # On a node that lacks its folder, the lines go to the trial's log.
            handler = logging.FileHandler(file, encoding="utf-8")
    handler.setLevel(level)
    handler.setFormatter(logging.Formatter(*format))
    return handler
