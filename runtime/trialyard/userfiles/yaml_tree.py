"""A user's YAML as a tree of values that know their lines, read within stated limits.

The tree is built from libyaml's events. PyYAML's own composer recurses in C, where a deeply nested
file can crash the process before anything could refuse it.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError

MAX_BYTES = limits.YAML_BYTES
MAX_DEPTH = 50
# These two count each alias as a copy of what it names.
MAX_VALUES = 200_000
MAX_CHARACTERS = 10_000_000
_TOO_DEEP = f"values are nested deeper than the limit of {MAX_DEPTH} levels."

# YAML 1.2's numbers. In 1.1, `1e-4` is text, `010` is eight and `1:30` is ninety.
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_PREFIXED_INTEGER = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(_[0-9]+)*(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_WORDS: dict[str, Any] = {
    spelling: value
    for words, value in [
        (("", "~", "null"), None),
        (("true", "yes", "on"), True),
        (("false", "no", "off"), False),
        ((".inf", "+.inf", ".Inf", "+.Inf"), float("inf")),
        (("-.inf", "-.Inf"), float("-inf")),
        ((".nan", ".NaN"), float("nan")),
    ]
    for word in words
    for spelling in (word, word.capitalize(), word.upper())
}
_STANDARD_TAG = "tag:yaml.org,2002:"
_SAFE_TAGS = {_STANDARD_TAG + name for name in ("str", "int", "float", "bool", "null", "map", "seq")}


class YamlError(InvalidRequestError):
    """A file that cannot be read as YAML at all. `line` is None where the whole file is at fault."""

    def __init__(self, path: Path, line: int | None, problem: str) -> None:
        super().__init__(f"{path}:{line}: {problem}" if line else f"{path}: {problem}")
        self.line = line
        self.problem = problem


@dataclass(frozen=True, slots=True)
class Node:
    """A scalar, a list of nodes or a dict of nodes. A mapping's value carries the line of its key."""

    value: Any
    line: int
    text: str | None = None  # A scalar as it was typed: "3.10" where the value is 3.1.

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def child(self, step: Hashable) -> Node | None:
        found: Node | None = None
        if isinstance(self.value, dict):
            found = self.value.get(step)
        elif isinstance(self.value, list) and isinstance(step, int) and step < len(self.value):
            found = self.value[step]
        return found

    def line_of(self, *path: Hashable) -> int:
        """The line of the value at `path`, or of the nearest thing above it that exists."""
        child = self.child(path[0]) if path else None
        return child.line_of(*path[1:]) if child else self.line


@dataclass(frozen=True)
class RepeatedKey:
    """A key given twice in one mapping. The tree holds the later value."""

    key: Hashable
    line: int
    first_line: int

    @property
    def message(self) -> str:
        return f"the key {self.key!r} was already given on line {self.first_line}. Remove one of the two."


@dataclass(frozen=True)
class Document:
    root: Node
    repeated_keys: list[RepeatedKey] = field(default_factory=list)


def read_bytes(path: Path) -> bytes:
    """The file's content, if it is within the size limit."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise YamlError(path, None, f"cannot read the file: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise YamlError(path, None, f"the file is larger than the limit of {MAX_BYTES // 2**20} MiB.")
    return content


def load(path: Path) -> Document:
    return parse(read_bytes(path), path)


def parse(content: bytes, path: Path) -> Document:
    """`path` only names the file in errors."""
    try:
        return _Builder(yaml.parse(content, Loader=yaml.CSafeLoader), path).document()
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise YamlError(path, line, f"this is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, content, path) from None


def _syntax_error(error: yaml.MarkedYAMLError, content: bytes, path: Path) -> YamlError:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    if "nesting depth" in str(error.problem):  # The scanner looks ahead, and can hit its own limit first.
        return YamlError(path, line, _TOO_DEEP)
    problem = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        problem += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    if "escape character" in problem:
        problem += ". A backslash stays as it is inside single quotes"
    # The parser often notices a line after the cause.
    for number, text in enumerate(content.splitlines()[max(line - 2, 0) : line], start=max(line - 1, 1)):
        if re.match(rb" *\t", text):
            return YamlError(path, number, "not valid YAML: a tab indents this line. Indent with spaces.")
        if text.startswith(b"```"):
            return YamlError(path, number, "not valid YAML: this is a Markdown code fence. Remove the line.")
        if re.search(rb"(^ *|[:-])\xc2\xa0", text):
            return YamlError(
                path, number, "not valid YAML: this line has a no-break space. Type a plain one."
            )
    return YamlError(path, line, problem + ".")


@dataclass(frozen=True, slots=True)
class _Anchor:
    node: Node
    values: int
    characters: int
    height: int


class _Builder:
    def __init__(self, events: Iterable[Any], path: Path) -> None:
        self._events = iter(events)
        self._path = path
        self._anchors: dict[str, _Anchor] = {}
        self._repeated_keys: list[RepeatedKey] = []
        self._values = 0
        self._characters = 0
        self._deepest = 0

    def document(self) -> Document:
        root = Node(None, 1)
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self._events), depth=0)
                if root.value is None:
                    root = node if node.value is not None else root
                elif node.value is not None:
                    raise self._error(event, "a second YAML document starts here. Remove the '---'.")
        return Document(root, self._repeated_keys)

    def _node(self, event: Any, depth: int) -> Node:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        if event.tag is not None and event.tag not in _SAFE_TAGS:
            tag = event.tag.replace(_STANDARD_TAG, "!!")
            raise self._error(event, f"the tag {tag!r} is not supported. Quote text that starts with '!'.")
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        line = event.start_mark.line + 1
        if isinstance(event, yaml.ScalarEvent):
            self._count(event, 1, len(event.value), depth)
            node = Node(self._scalar(event), line, event.value)
        else:
            self._count(event, 1, 0, depth)
            read = self._mapping if isinstance(event, yaml.MappingStartEvent) else self._sequence
            node = Node(read(depth + 1), line)
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(
                node, self._values - values, self._characters - characters, self._deepest - depth
            )
        self._deepest = max(self._deepest, deepest)
        return node

    def _alias(self, event: Any, depth: int) -> Node:
        anchor = self._anchors.get(event.anchor)
        if anchor is None:
            raise self._error(event, f"*{event.anchor} needs an anchor &{event.anchor} that ends before it.")
        self._count(event, anchor.values, anchor.characters, depth + anchor.height)
        return Node(anchor.node.value, event.start_mark.line + 1, anchor.node.text)

    def _count(self, event: Any, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise self._error(event, _TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            limit = f"{MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters"
            raise self._error(event, f"with its aliases expanded, the file passes the limit of {limit}.")

    def _scalar(self, event: Any) -> Any:
        text: str = event.value
        if event.tag == _STANDARD_TAG + "str" or (event.style and event.tag is None):
            return text
        if text in _WORDS:
            return _WORDS[text]
        try:
            if _INTEGER.fullmatch(text) and event.tag != _STANDARD_TAG + "float":
                return int(text)
            if _PREFIXED_INTEGER.fullmatch(text):
                return int(text, 0)
        except ValueError:
            raise self._error(event, "this number has too many digits. Quote it if it is text.") from None
        return float(text) if _FLOAT.fullmatch(text) else text

    def _sequence(self, depth: int) -> list[Node]:
        items = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._node(event, depth))
        return items

    def _mapping(self, depth: int) -> dict[Hashable, Node]:
        inherited: dict[Hashable, Node] = {}
        own: dict[Hashable, Node] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._node(event, depth)
            if key.text is None:
                raise self._error(
                    event, "a key cannot be a list or a mapping. Quote text that starts with '{'."
                )
            child = self._node(next(self._events), depth)
            if key.value == "<<":
                inherited = self._merged(event, child) | inherited
                continue
            if key.value in own:
                self._repeated_keys.append(RepeatedKey(key.value, key.line, own[key.value].line))
            own[key.value] = Node(child.value, key.line, child.text)
        return inherited | own

    def _merged(self, event: Any, sources: Node) -> dict[Hashable, Node]:
        merged: dict[Hashable, Node] = {}
        for source in reversed(sources.value) if isinstance(sources.value, list) else [sources]:
            if not isinstance(source.value, dict):
                raise self._error(event, "'<<' takes a mapping or a list of mappings.")
            merged |= source.value
        return merged

    def _error(self, event: Any, problem: str) -> YamlError:
        return YamlError(self._path, event.start_mark.line + 1, problem)
