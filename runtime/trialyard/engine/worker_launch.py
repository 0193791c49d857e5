"""The script that a node starts each Ray worker through.

Ray's own imports all of Ray only to set some variables and start Python again, which doubles the time that an
actor takes to start. This one does that simple case with no import, and hands every other case to Ray's.
"""

import argparse
import json
import os
import sys
from importlib.util import find_spec


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context")
    parser.add_argument("--language")
    given, rest = parser.parse_known_args()
    context = json.loads(given.context or "{}")
    variables = context.pop("env_vars", None) or {}
    python = context.pop("py_executable", None) or sys.executable
    expands = any("$" in value for value in variables.values())
    if given.language == "PYTHON" and python == sys.executable and not expands and not any(context.values()):
        os.execve(python, [python, *rest], os.environ | variables)
    ray = find_spec("ray")
    assert ray and ray.origin
    script = os.path.join(os.path.dirname(ray.origin), "_private", "workers", "setup_worker.py")
    os.execv(sys.executable, [sys.executable, script, *sys.argv[1:]])


if __name__ == "__main__":
    main()
