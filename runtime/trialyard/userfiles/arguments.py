"""A job's command line: split into arguments once, and filled with each trial's parameters."""

import json
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from trialyard.model.errors import InvalidRequestError, did_you_mean

# One pass finds all three, so a parameter's value is never read as one of them.
_FIELD = re.compile(
    r"\{(?P<escaped>\{[^\W\d][\w./-]*\})\}"
    r"|\$(?P<brace>\{)?(?P<variable>TRIALYARD_(?:CHECKPOINT_DIR|REPORT_FILE))\b(?(brace)\})"
    r"|(?<!\$)\{(?P<name>[^\W\d][\w./-]*)\}"
)
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_OPERATOR = re.compile(r"(?<!\S)(?:&&?|\|\|?|\d?>[>&]?\S*|<)(?!\S)|;(?!\S)")
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}


def split(line: str) -> list[str]:
    """Splits as a shell would, and refuses what only a shell could carry out."""
    line = line.replace("\\\n", " ")
    try:
        arguments = shlex.split(line)
    except ValueError as error:
        raise InvalidRequestError(f"it cannot be split into arguments: {str(error).lower()}.") from None
    if operator := _OPERATOR.search(_QUOTED.sub("_", line)):
        raise InvalidRequestError(
            f"{operator[0]!r} needs a shell, and the command runs without one. Put the steps in a script."
        )
    if arguments and re.match(r"[A-Za-z_]\w*=", arguments[0]):
        raise InvalidRequestError(f"to set a variable, start the command with `env {arguments[0]}`.")
    return arguments


def check_names(arguments: Sequence[str], known: Collection[str]) -> None:
    for name in (field["name"] for argument in arguments for field in _FIELD.finditer(argument)):
        if name and name not in known:
            raise _unknown(name, known)


def filled(arguments: Sequence[str], config: Mapping[str, Any], variables: Mapping[str, str]) -> list[str]:
    """Text goes in as it is, and any other value as JSON."""
    values, script = dict(named_values(config)), _shell_script_at(arguments)

    def fill(field: re.Match[str], for_shell: bool) -> str:
        if field["escaped"]:
            return field["escaped"]
        if field["variable"]:
            return field[0] if for_shell else variables.get(field["variable"], field[0])
        if (name := field["name"]) not in values:
            raise _unknown(name, values)
        value = values[name]
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if for_shell and shlex.quote(text) != text:
            raise InvalidRequestError(
                f"{{{name}}} is {text!r:.200}, which the shell would read as code. Pass it after the script, "
                f"as in sh -c 'echo \"$1\"' sh {{{name}}}."
            )
        return text

    return [
        _FIELD.sub(lambda field: fill(field, position == script), argument)  # noqa: B023
        for position, argument in enumerate(arguments)
    ]


def named_values(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under the name that results give it, such as `model/depth`, and each mapping too."""
    for key, value in config.items():
        yield f"{prefix}{key}", value
        if isinstance(value, dict):
            yield from named_values(value, f"{prefix}{key}/")


def _shell_script_at(arguments: Sequence[str]) -> int | None:
    """The position of the text that follows `sh -c`."""
    in_shell = False
    for position, argument in enumerate(arguments):
        if in_shell and re.fullmatch(r"-[a-z]*c[a-z]*", argument):
            return position + 1
        is_option = argument.startswith("-") or argument == "pipefail"
        in_shell = os.path.basename(argument) in _SHELLS or (in_shell and is_option)
    return None


def _unknown(name: str, known: Collection[str]) -> InvalidRequestError:
    hint = did_you_mean(name, known) or f" For the braces themselves, write {{{{{name}}}}}."
    return InvalidRequestError(f"{{{name}}} is not in param_space.{hint}")
