"""The script that a node starts each Ray worker through.

Ray's own imports all of Ray only to set some variables and start Python again, which doubles the time that an
actor takes to start. This one does that simple case with no import, and hands every other case to Ray's.
It also starts the workers of a job that has packages of its own with the Python of their overlay,
and has every worker load `preload/trialyard_gpus.py`.
"""

import argparse
import json
import os
import shlex
import sys
from importlib.util import find_spec


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context")
    parser.add_argument("--language")
    parser.add_argument("--worker-preload-modules", dest="preload")
    given, rest = parser.parse_known_args()
    context = json.loads(given.context or "{}")
    variables, asked = context.get("env_vars") or {}, context.get("py_executable") or sys.executable
    python, gpu_module = (
        _python_of_overlay(variables, asked) or asked,
        "trialyard.engine.preload.trialyard_gpus",
    )
    if asked != sys.executable:
        # That Python, such as a conda environment's, need not have trialyard.
        path = variables.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        folder, gpu_module = os.path.join(os.path.dirname(__file__), "preload"), "trialyard_gpus"
        variables = context["env_vars"] = variables | {
            "PYTHONPATH": os.pathsep.join(filter(None, [path, folder]))
        }
    if given.language == "PYTHON":
        rest.append(f"--worker-preload-modules={','.join(filter(None, [gpu_module, given.preload]))}")
    expands = any("$" in value for value in variables.values())
    has_more = any(value for key, value in context.items() if key not in ("env_vars", "py_executable"))
    if given.language == "PYTHON" and asked == sys.executable and not expands and not has_more:
        os.execve(python, [python, *rest], os.environ | variables)
    if python != asked:
        # Ray's script gives the executable to a shell.
        context["py_executable"] = shlex.quote(python)
    arguments = [
        f"--serialized-runtime-env-context={json.dumps(context)}",
        f"--language={given.language}",
        *rest,
    ]
    ray = find_spec("ray")
    assert ray and ray.origin
    script = os.path.join(os.path.dirname(ray.origin), "_private", "workers", "setup_worker.py")
    os.execv(sys.executable, [sys.executable, script, *arguments])


def _python_of_overlay(variables: dict[str, str], asked: str) -> str | None:
    """By the note that `Overlay.note_for_lease` has left. A slot's own worker, part 0, never uses it."""
    lease, _, part = variables.get("TRIALYARD_MARK", "0/0").partition("/")
    if part == "0":
        return None
    try:
        with open(os.path.join(os.environ["TRIALYARD_SCRATCH"], lease, "overlay.json"), "rb") as file:
            note = json.load(file)
    except FileNotFoundError:
        return None
    return str(note["python"]) if note["base_python"] == asked else None


if __name__ == "__main__":
    main()
