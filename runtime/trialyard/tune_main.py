"""Runs a script as `python SCRIPT` would, after `patch_tune`; or on the head, if it cannot attach here."""

import builtins
import json
import os
import sys
import types
from collections.abc import Mapping, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NoReturn

from trialyard.model.errors import TrialyardError, exit_status_of


def command_line(adaptive: bool, options: Mapping[str, Any], script: Sequence[str]) -> list[str]:
    """The arguments for Python. With `-P`, no module in the current folder can hide one of ours."""
    return [
        "-P",
        "-m",
        "trialyard.tune_main",
        json.dumps({"adaptive": adaptive, "options": options}),
        *script,
    ]


def main() -> None:
    from trialyard.executor.patching import patch_tune
    from trialyard.executor.tune_on_head import run_on_head_if_needed

    settings = json.loads(sys.argv[1])
    del sys.argv[:2]
    try:
        if (status := run_on_head_if_needed(Path(sys.argv[0]), sys.argv[1:], **settings)) is not None:
            sys.exit(status)
    except TrialyardError as error:
        _fail(error)
    patch_tune(**settings)
    path = os.path.abspath(sys.argv[0])
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    # Unlike runpy's, this module stays `__main__` for the script's threads and exit handlers too.
    script, loader = types.ModuleType("__main__"), SourceFileLoader("__main__", path)
    vars(script).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["trialyard.tune_main"], sys.modules["__main__"] = sys.modules["__main__"], script
    try:
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(script))
    except SystemExit as ending:
        _exit(ending, script)
    except TrialyardError as error:
        _fail(error)
    except Exception as error:
        error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)
    _exit(None, script)


def _fail(error: TrialyardError) -> NoReturn:
    print(f"Error: {error}", file=sys.stderr)
    sys.exit(exit_status_of(error))


def _exit(ending: SystemExit | None, script: types.ModuleType) -> NoReturn:
    """Exits as a trial does. Python itself would spend a second on taking Ray's and torch's modules apart."""
    from trialyard.client.own_code import OwnCode
    from trialyard.worker.exiting import exit_as_python_does

    exit_as_python_does(ending, lambda: [*OwnCode(None).modules.values(), script])


if __name__ == "__main__":
    main()
