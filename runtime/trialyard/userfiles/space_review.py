"""Finds the parameters of a job file that would not reach its command as their author probably expects."""

from collections.abc import Iterator, Mapping, Set
from typing import Any, NamedTuple

from trialyard.userfiles.arguments import ARGS
from trialyard.userfiles.foreign_spaces import foreign_space
from trialyard.userfiles.job_spaces import Place, options_of
from trialyard.userfiles.spelling import TextAsTyped


class Remark(NamedTuple):
    place: Place
    text: str
    is_mistake: bool = False
    """Otherwise it is a warning."""


def review(space: Mapping[str, Any], used: Set[str]) -> Iterator[Remark]:
    """`used` has the names in the command's braces."""
    for name, value in space.items():
        place = ("param_space", name)
        yield from _foreign(value, place, name, used)
        yield from _text_in_json(value, place, name, used)
        if ARGS not in used or ARGS in space:
            # Each option of a choice may have the same unused key, and one warning is enough.
            for unused, where in dict(_unused(value, place, name, used)).items():
                text = f"the command does not use it. Add {{{unused}}} to the command, or remove it."
                yield Remark(where, text)


def _foreign(
    value: Any, place: Place, name: str, used: Set[str], is_option: bool = False
) -> Iterator[Remark]:
    if not (options_of(value) or _is_used_by_key(name, used)) and (found := foreign_space(value)):
        # Whoever lists it in our own `choice` knows our spelling, and may mean it for the command.
        if found.is_sure and not is_option:
            constant = (
                "use its keys one by one" if isinstance(value, dict) else "make it a part of the command"
            )
            text = (
                f"this is another tuner's search space. Write {found.ours}. If it is a constant, {constant}."
            )
            yield Remark(place, text, is_mistake=True)
        else:
            yield Remark(place, f"this is a constant, and is not searched. For a space, write {found.ours}.")
        return
    for inner, inner_place, inner_name in _parts(value, place, name):
        yield from _foreign(inner, inner_place, inner_name, used, is_option=inner_name == name)


def _text_in_json(
    value: Any, place: Place, name: str, used: Set[str], in_json: bool = False
) -> Iterator[Remark]:
    """Alone, `no` is the same argument whether it means text or false. Inside JSON the two differ."""
    if in_json and isinstance(value, TextAsTyped):
        advice = "Put it in quotes if that is meant, or else write true, false or a plain number."
        yield Remark(place, f'the command gets {value} inside JSON, as the text "{value}". {advice}')
    for inner, inner_place, inner_name in _parts(value, place, name):
        is_whole = name in used and inner_name != name
        yield from _text_in_json(inner, inner_place, inner_name, used, in_json or is_whole)


def _unused(value: Any, place: Place, name: str, used: Set[str]) -> Iterator[tuple[str, Place]]:
    if name in used:
        return
    if not _is_used_by_key(name, used):
        yield name, place
        return
    for part in _parts(value, place, name):
        yield from _unused(*part, used)


def _is_used_by_key(name: str, used: Set[str]) -> bool:
    return any(each.startswith(f"{name}/") for each in used)


def _parts(value: Any, place: Place, name: str) -> Iterator[tuple[Any, Place, str]]:
    """What is directly inside a value. The options of a choice or a grid have the name of that."""
    if options := options_of(value):
        yield from ((each, (*place, *steps), name) for steps, each in options.items())
    elif isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield each, (*place, key), f"{name}/{key}"
