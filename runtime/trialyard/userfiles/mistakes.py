"""Checks a YAML tree against a pydantic model, and words each mistake for the person who typed it."""

import reprlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeGuard, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError, WrapValidator, create_model, field_validator, model_validator
from pydantic_core import ErrorDetails

from trialyard.model.errors import InvalidRequestError, did_you_mean
from trialyard.userfiles.yaml_tree import Node

M = TypeVar("M", bound=BaseModel)
Kind = Literal["unknown-key", "missing-key", "wrong-type", "invalid-value"]

MAX_MISTAKES = 200

_EXPECTED = {
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "dict_type": "a mapping",
    "float_parsing": "a number",
    "float_type": "a number",
    "int_from_float": "a whole number",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "list_type": "a list",
    "model_type": "a mapping",
    "string_type": "text",
    "tuple_type": "a list",
}
_short = reprlib.Repr()
_short.maxstring = 60


@dataclass(frozen=True)
class Mistake:
    kind: Kind
    path: tuple[Hashable, ...]
    line: int
    message: str


def check(model: type[M], node: Node) -> M | list[Mistake]:
    """The model, or every mistake in line order. Unknown keys count where the model forbids extras."""
    try:
        try:
            return model.model_validate(node.plain())
        except InvalidRequestError:
            _reporting_refusals(model).model_validate(node.plain())
            raise
    except ValidationError as error:
        by_path: dict[tuple[Hashable, ...], list[ErrorDetails]] = {}
        for details in error.errors():
            by_path.setdefault(_path_in_file(details, node), []).append(details)
    # A union fails once for each member. The member that got furthest is the one that was meant.
    above = {path[:length] for path in by_path for length in range(len(path))}
    paths = sorted((path for path in by_path if path not in above), key=lambda path: node.line_of(*path))
    mistakes = [_mistake(model, node, path, by_path[path]) for path in paths[:MAX_MISTAKES]]
    if len(paths) > MAX_MISTAKES:
        message = f"{len(paths) - MAX_MISTAKES:,} more mistakes are past the limit of {MAX_MISTAKES} shown."
        mistakes.append(Mistake("invalid-value", (), node.line_of(*paths[MAX_MISTAKES]), message))
    return mistakes


def describe(value: Any) -> str:
    """A short form of a value for a message."""
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    if isinstance(value, bool):
        return str(value).lower()
    return "empty" if value is None else _short.repr(value)


def place_text(path: Iterable[Hashable]) -> str:
    """Such as `param_space.sizes[0]`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")


def located(file: Path, messages: Iterable[tuple[int, str]]) -> list[str]:
    """Each line number and text as `file:line: text`, in the order of the lines."""
    return [f"{file}:{line}: {text}" for line, text in sorted(messages)]


def not_a_boolean(value: Any) -> Any:
    """A validator for numbers, since pydantic would take `true` for 1."""
    if isinstance(value, bool):
        raise ValueError(f"expected a number, but it is {describe(value)}.")
    return value


def _path_in_file(details: ErrorDetails, node: Node) -> tuple[Hashable, ...]:
    """The error's location without the names of union members, which pydantic mixes in."""
    path: list[Hashable] = []
    for position, step in enumerate(details["loc"], start=1):
        if child := node.child(step):
            node = child
            path.append(step)
        elif position == len(details["loc"]) and details["type"] in ("missing", "extra_forbidden"):
            path.append(step)
    return tuple(path)


def _mistake(
    model: type[BaseModel], root: Node, path: tuple[Hashable, ...], errors: list[ErrorDetails]
) -> Mistake:
    details = next((error for error in errors if error["type"] not in _EXPECTED), errors[0])
    kind: Kind = "invalid-value"
    about = path
    if details["type"] in ("extra_forbidden", "invalid_key"):
        kind, about, key = "unknown-key", path[:-1], str(path[-1] if path else details["input"])
        known = _keys_at(model, about)
        hint = did_you_mean(key, known) or (f" The keys are: {', '.join(known)}." if known else "")
        problem = f"unknown key {describe(key)}.{hint}"
    elif details["type"] == "missing":
        kind, about = "missing-key", path[:-1]
        problem = f"the key {path[-1]!r} is missing." if isinstance(path[-1], str) else "an item is missing."
    elif details["type"] in _EXPECTED:
        kind = "wrong-type"
        expected = " or ".join(dict.fromkeys(_EXPECTED[error["type"]] for error in errors))
        problem = f"expected {expected}, but it is {describe(details['input'])}."
        if expected == "text" and isinstance(details["input"], int | float):
            problem += " Put it in quotes."
    elif details["type"] == "value_error":
        problem = str(details["ctx"]["error"])
    else:
        rule = details["msg"].removeprefix("Input ")
        problem = f"{rule[0].lower()}{rule[1:]}, but it is {describe(details['input'])}."
    where = place_text(about)
    return Mistake(kind, path, root.line_of(*path), f"{where}: {problem}" if where else problem)


def _keys_at(model: type[BaseModel], path: tuple[Hashable, ...]) -> list[str]:
    annotations: list[Any] = [model]
    for step in path:
        annotations = [
            member for outer in annotations for inner in _inside(outer, step) for member in _members(inner)
        ]
    return [key for annotation in annotations if _is_model(annotation) for key in _fields(annotation)]


def _inside(annotation: Any, step: Hashable) -> list[Any]:
    if _is_model(annotation):
        return [_fields(annotation).get(str(step))]
    return list(get_args(annotation))


def _members(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _members(member)
    elif get_origin(annotation) is Annotated:
        yield from _members(get_args(annotation)[0])
    else:
        yield annotation


def _fields(model: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def _is_model(annotation: Any) -> TypeGuard[type[BaseModel]]:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _reporting_refusals(annotation: Any, enclosing: tuple[type, ...] = ()) -> Any:
    """The same type, with InvalidRequestError raised as ValueError: pydantic locates only the latter."""
    if _is_model(annotation) and annotation not in enclosing:
        fields: dict[str, Any] = {
            name: (_reporting_refusals(field.annotation, (*enclosing, annotation)), field)
            for name, field in annotation.model_fields.items()
        }
        validators: dict[str, Any] = {
            "report_field_refusal": field_validator("*", mode="wrap")(_as_value_error),
            "report_model_refusal": model_validator(mode="wrap")(_as_value_error),
        }
        return create_model(annotation.__name__, __base__=annotation, __validators__=validators, **fields)
    origin = get_origin(annotation)
    if origin is Annotated:
        inner, *checks = get_args(annotation)
        report = WrapValidator(lambda value, handler: _as_value_error(object, value, handler))
        return Annotated[_reporting_refusals(inner, enclosing), *checks, report]
    if origin not in (Union, UnionType, dict, list, tuple):
        return annotation
    arguments = tuple(_reporting_refusals(argument, enclosing) for argument in get_args(annotation))
    return reduce(or_, arguments) if origin in (Union, UnionType) else origin[arguments]


def _as_value_error(cls: type, value: Any, handler: Callable[[Any], Any]) -> Any:
    try:
        return handler(value)
    except InvalidRequestError as error:
        raise ValueError(str(error)) from None
