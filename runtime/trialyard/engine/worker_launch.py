"""The script that a node starts each Ray worker through.

Ray's own imports all of Ray only to set some variables and start Python again. This one does that simple
case with hardly an import: it has the node's zygote fork the workers of leases, and starts any other itself.
Every further case goes to Ray's script. It also starts the workers of a job that has packages of its own with
the Python of their overlay, and has every worker load `preload/trialyard_gpus.py`.
"""

import json
import os
import sys

from trialyard.worker.zygote_client import RAY_WORKERS, fork_from_zygote

MARK_VARIABLE = "TRIALYARD_MARK"


def main() -> None:
    rest = sys.argv[1:]
    context = json.loads(_take_option(rest, "--serialized-runtime-env-context") or "{}")
    language, preload = _take_option(rest, "--language"), _take_option(rest, "--worker-preload-modules")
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
    if language == "PYTHON":
        rest.append(f"--worker-preload-modules={','.join(filter(None, [gpu_module, preload]))}")
    expands = any("$" in value for value in variables.values())
    has_more = any(value for key, value in context.items() if key not in ("env_vars", "py_executable"))
    if language == "PYTHON" and asked == sys.executable and not expands and not has_more:
        env = os.environ | variables
        if python == asked and MARK_VARIABLE in env and fork_from_zygote(RAY_WORKERS, rest, env):
            os._exit(0)  # The raylet goes by the pid that the worker registers with.
        os.execve(python, [python, *rest], env)
    _run_rays_script(context, python if python != asked else None, [f"--language={language}", *rest])


def _take_option(arguments: list[str], name: str) -> str:
    """The raylet writes each as `--name=value`. Importing argparse would take as long as the whole script."""
    for each in arguments:
        if each.startswith(f"{name}="):
            arguments.remove(each)
            return each.partition("=")[2]
    return ""


def _run_rays_script(context: dict[str, object], python: str | None, arguments: list[str]) -> None:
    import shlex
    from importlib.util import find_spec

    if python:
        # Ray's script gives the executable to a shell.
        context["py_executable"] = shlex.quote(python)
    ray = find_spec("ray")
    assert ray and ray.origin
    script = os.path.join(os.path.dirname(ray.origin), "_private", "workers", "setup_worker.py")
    given = f"--serialized-runtime-env-context={json.dumps(context)}"
    os.execv(sys.executable, [sys.executable, script, given, *arguments])


def _python_of_overlay(variables: dict[str, str], asked: str) -> str | None:
    """By the note that `Overlay.note_for_lease` has left. A slot's own worker, part 0, never uses it."""
    lease, _, part = variables.get(MARK_VARIABLE, "0/0").partition("/")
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
