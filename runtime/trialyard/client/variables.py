"""Which of the driver's environment variables reach its trials."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping

from trialyard.model.messages import Variables
from trialyard.processes import variables_at_start

_OF_THIS_MACHINE = re.compile(
    r"""HOME|USER|LOGNAME|HOSTNAME|SHELL|SHLVL|PWD|OLDPWD|_|TERM|DISPLAY|LANG|LANGUAGE|TMPDIR|TEMP|TMP
    |PATH|PYTHONPATH|PYTHONHOME|VIRTUAL_ENV|CUDA_HOME|CUDA_DEVICE_ORDER|JAVA_HOME
    |(LC|LD|XDG|SSH|DBUS|CONDA|SLURM|KUBERNETES|JPY|SSL_CERT|RAY|TRIALYARD)_.*
    |.*_(VISIBLE_DEVICES|SOCKET_IFNAME|CA_BUNDLE)|(?i:(http|https|all|no|grpc)_proxy)""",
    re.VERBOSE,
)
"""They describe a machine or a login, so a node keeps its own. docs/code-and-files.md lists them."""
_SET_BY_LIBRARIES = re.compile("KMP_|TORCHINDUCTOR_|TF2_|PYTEST_|PYDEVD_")
"""A trial that imports the library gets these again."""
_ADVICE_IF_WITHHELD = {
    "CUDA_VISIBLE_DEVICES": "Each gets the GPUs that {request} asks for.",
    **dict.fromkeys(
        ["PATH", "TMPDIR", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"],
        "To set it for them, use {option}={{'env_vars': {{...}}}}.",
    ),
}


def drivers_variables(env_vars: Mapping[str, str]) -> Variables:
    changed = _changed_names()
    passed = {
        name: value
        for name, value in os.environ.items()
        # Jupyter sets a backend of matplotlib that draws into its own notebook.
        if not _OF_THIS_MACHINE.fullmatch(name) and not (name == "MPLBACKEND" and "inline" in value)
    }
    return Variables(passed, {name: passed[name] for name in changed & passed.keys()}, dict(env_vars))


def set_by_script() -> dict[str, str]:
    """For a sweep that the head may have to resume without its script, and so must store them."""
    changed = drivers_variables({}).set_by_script
    return {name: value for name, value in changed.items() if not _SET_BY_LIBRARIES.match(name)}


def adopt(env_vars: Mapping[str, str]) -> None:
    """In a driver that the head has started, whose sampler or `resources` function may read them."""
    os.environ.update(
        {name: value for name, value in env_vars.items() if not _OF_THIS_MACHINE.fullmatch(name)}
    )


def withheld(env_vars: Mapping[str, str], for_trainer: bool = False) -> list[str]:
    """Warnings for what the script has set in vain."""
    names = sorted(_changed_names() & _ADVICE_IF_WITHHELD.keys() - env_vars.keys())
    whom, request, option = (
        ("the trainer's workers", "ScalingConfig", "RunConfig's worker_runtime_env")
        if for_trainer
        else ("trials", "`resources`", "runtime_env")
    )
    return [
        f"The script has set {name}, but {whom} do not get it. "
        + _ADVICE_IF_WITHHELD[name].format(request=request, option=option)
        for name in names
    ]


def unset_since(names: Iterable[str]) -> Iterator[str]:
    """A warning for a resume, which knows the variables that the script set only by their names."""
    if missing := [name for name in names if name not in os.environ and not _SET_BY_LIBRARIES.match(name)]:
        yield (
            f"The script that started this sweep had set {', '.join(missing)}. Their values are not in this "
            "folder, so export them before you resume, if the trials need them."
        )


def _changed_names() -> set[str]:
    return {name for name, _ in os.environ.items() - variables_at_start().items()}
