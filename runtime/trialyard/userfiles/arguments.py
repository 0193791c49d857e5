"""A job's command line: split into arguments once, and filled with each trial's parameters."""

import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from trialyard.model.errors import InvalidRequestError, did_you_mean
from trialyard.userfiles.spelling import NullAsTyped, argument_text

ARGS, TRIAL_ID = "args", "trial_id"
"""The names that a command may use without having a parameter of that name."""

# One pass finds all three, so a parameter's value is never read as one of them.
_FIELD = re.compile(
    r"\{(?P<escaped>\{[^\W\d][\w./-]*\})\}"
    r"|\$(?P<brace>\{)?(?P<variable>TRIALYARD_(?:CHECKPOINT_DIR|REPORT_FILE))\b(?(brace)\})"
    r"|(?<!\$)\{(?P<name>[^\W\d][\w./-]*)\}"
)
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_CONTINUATION = re.compile(rf"(?<=\s)\\ (?=\S)|(?P<quoted>{_QUOTED.pattern})", re.DOTALL)
"""A backslash that ended a line, which YAML has folded into one with the next."""
_OPERATOR = re.compile(r"(?<!\S)(?:&&?|\|\|?|\d?>[>&]?\S*|<)(?!\S)|;(?!\S)")
_NO_BREAK_SPACE = re.compile(r"^\S*\xa0|\xa0-| -[\w-]+\xa0")
"""Where it stands for a plain one, as when pasted from a page: after the program, or next to an option."""
_PLAIN_NEGATIVE = re.compile(r"-\d*\.?\d+")
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}


def split(line: str) -> list[str]:
    """Splits as a shell would, and refuses what only a shell could carry out."""
    line = _CONTINUATION.sub(lambda found: found["quoted"] or " ", line.replace("\\\n", " "))
    try:
        arguments = shlex.split(line)
    except ValueError as error:
        raise InvalidRequestError(f"it cannot be split into arguments: {str(error).lower()}.") from None
    if operator := _OPERATOR.search(_QUOTED.sub("_", line)):
        raise InvalidRequestError(
            f"{operator[0]!r} needs a shell, and the command runs without one. Put the steps in a script."
        )
    if _NO_BREAK_SPACE.search(_QUOTED.sub("_", line)):
        raise InvalidRequestError("it has a no-break space, which separates no arguments. Type a plain one.")
    if arguments and re.match(r"[A-Za-z_]\w*=", arguments[0]):
        raise InvalidRequestError(f"to set a variable, start the command with `env {arguments[0]}`.")
    return arguments


def used_names(arguments: Sequence[str]) -> list[str]:
    return [field["name"] for argument in arguments for field in _FIELD.finditer(argument) if field["name"]]


def check_names(arguments: Sequence[str], known: Collection[str]) -> None:
    script = _shell_script_at(arguments)
    for position, argument in enumerate(arguments):
        for name in used_names([argument]):
            if name not in known and name not in (ARGS, TRIAL_ID):
                raise _unknown(name, known)
            if name == ARGS and name not in known and argument != "{args}" and position != script:
                raise InvalidRequestError(
                    f"{{args}} becomes several arguments, so it cannot be a part of {argument!r:.200}. "
                    "Let it stand alone, or name the parameters one by one."
                )


def filled(
    arguments: Sequence[str], config: Mapping[str, Any], variables: Mapping[str, str], trial_id: str
) -> list[str]:
    """Each field fills a part of one argument, except `{args}`, which becomes as many as it needs."""
    values, script = {TRIAL_ID: trial_id} | dict(named_values(config)), _shell_script_at(arguments)

    def fill(field: re.Match[str], for_shell: bool) -> str:
        if field["escaped"]:
            return field["escaped"]
        if field["variable"]:
            return field[0] if for_shell else variables.get(field["variable"], field[0])
        if (name := field["name"]) == ARGS and name not in values:
            return " ".join(_shell_word(name, each) for each in _options(config))
        if name not in values:
            raise _unknown(name, values)
        if not for_shell:
            return argument_text(values[name])
        # The shell would turn ~ into the home folder.
        return _shell_word(
            name, argument_text(None if isinstance(values[name], NullAsTyped) else values[name])
        )

    result: list[str] = []
    for position, argument in enumerate(arguments):
        if argument == "{args}" and ARGS not in values and position != script:
            result += _options(config)
        else:
            result.append(_FIELD.sub(lambda field: fill(field, position == script), argument))  # noqa: B023
    return result


def _options(config: Mapping[Any, Any], prefix: str = "--") -> Iterator[str]:
    """Nested names are joined by dots, as LightningCLI, jsonargparse and tyro expect them."""
    for key, value in config.items():
        option = f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _options(value, f"{option}.")
        elif isinstance(value, list):
            yield from (option, *map(_option_value, value))
        elif value is True:
            yield option
        elif not (value is False or value is None or isinstance(value, NullAsTyped)):
            text = _option_value(value)
            looks_like_option = text.startswith("-") and not _PLAIN_NEGATIVE.fullmatch(text)
            yield from [f"{option}={text}"] if looks_like_option else [option, text]


def _option_value(value: Any) -> str:
    """argparse takes -1e-05 for an option, but -0.00001 for a number."""
    text = argument_text(value)
    return f"{Decimal(text):f}" if isinstance(value, float) and re.fullmatch(r"-[\d.]+e.*", text) else text


def _shell_word(name: str, text: str) -> str:
    """Quoting it would not do, since the script may have put the field inside quotes of its own."""
    if shlex.quote(text) != text:
        verb, use = ("holds", 'python train.py "$@"') if name == ARGS else ("is", 'echo "$1"')
        raise InvalidRequestError(
            f"{{{name}}} {verb} {text!r:.200}, which the shell would read as code. Pass it after the script, "
            f"as in sh -c '{use}' sh {{{name}}}."
        )
    return text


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
