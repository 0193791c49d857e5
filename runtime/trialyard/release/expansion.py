"""Turns the entries of a test file into single tests: DEFAULTS, then variations, then the matrix."""

import itertools
import math
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from trialyard.release.findings import Finding
from trialyard.release.schema import Variations, WithMatrix
from trialyard.userfiles.mistakes import check, describe
from trialyard.userfiles.yaml_tree import MAX_CHARACTERS, Node

MAX_TESTS = 5_000
MAX_VALUES = 500_000

_PLACEHOLDER = re.compile(r"\{\{ *([^{} ]+) *\}\}")


@dataclass(frozen=True)
class Expanded:
    """One test as a YAML tree, whose values keep the lines that they came from."""

    name: str | None
    node: Node

    def smoke_form(self) -> Node | None:
        smoke = self.node.child("smoke_test")
        return merge(self.node, smoke) if smoke and isinstance(smoke.value, dict) else None


def expand(root: Node, path: Path) -> tuple[list[Expanded], list[Finding]]:
    """A file that passes a limit gives no tests, and a finding that states the limit."""
    expander = _Expander(path)
    try:
        return list(expander.tests(root)), expander.findings
    except _LimitError as error:
        message = f"the file expands past the limit of {error}. Shrink the matrix, or split the file."
        return [], [Finding(None, "error", "too-large", str(path), expander.entry_line, message)]


def merge(base: Node, over: Node) -> Node:
    """Mappings merge key by key; anything else is replaced."""
    if not (isinstance(base.value, dict) and isinstance(over.value, dict)):
        return over
    merged = dict(base.value)
    for key, child in over.value.items():
        merged[key] = merge(merged[key], child) if key in merged else child
    return Node(merged, over.line)


class _LimitError(Exception):
    pass


class _Expander:
    def __init__(self, path: Path) -> None:
        self.findings: list[Finding] = []
        self.entry_line = 1
        self._path = path
        self._tests = 0
        self._values = 0
        self._characters = 0

    def tests(self, root: Node) -> Iterator[Expanded]:
        if not isinstance(root.value, list):
            problem = f"expected a list of tests, but the file is {describe(root.value)}."
            self._report(root, "wrong-type", root.line, f"{problem} Start each test with '- name:'.")
            return
        defaults = Node({}, 1)
        for entry in root.value:
            self.entry_line = entry.line
            if not isinstance(entry.value, dict):
                problem = f"expected a test, but it is {describe(entry.value)}."
                self._report(entry, "wrong-type", entry.line, f"{problem} Start each test with '- name:'.")
            elif _name(entry) == "DEFAULTS":
                defaults = _without(entry, "name")
            else:
                for variation in self._variations(merge(defaults, entry)):
                    for combination in self._combinations(variation):
                        node = self._substitute(_without(variation, "matrix"), combination)
                        yield Expanded(_name(node), node)

    def _variations(self, test: Node) -> Iterator[Node]:
        variations, bare = test.child("variations"), _without(test, "variations")
        if variations is None or variations.value is None:
            yield bare
        elif self._is_valid(Variations, test, "variations"):
            for variation in variations.value:
                merged = merge(bare, _without(variation, "__suffix__"))
                suffix, name = variation.value["__suffix__"], merged.child("name")
                if name and isinstance(name.value, str):
                    full_name = f"{name.value.strip()}.{suffix.text}"
                    merged.value["name"] = Node(full_name, suffix.line, full_name)
                yield merged

    def _combinations(self, test: Node) -> Iterator[dict[str, str]]:
        matrix = test.child("matrix")
        if matrix is None or matrix.value is None:
            self._count(tests=1)
            yield {}
            return
        if not self._is_valid(WithMatrix, test, "matrix"):
            return
        setup = matrix.value["setup"].value if "setup" in matrix.value else {}
        adjustments = matrix.value["adjustments"].value if "adjustments" in matrix.value else []
        axes = [[value.text for value in axis.value] for axis in setup.values()]
        count = (math.prod(map(len, axes)) if axes else 0) + len(adjustments)
        self._count(tests=count)
        if count == 0:
            self._report(test, "invalid-value", matrix.line, "the matrix gives no tests. Add values to it.")
        for values in itertools.product(*axes) if axes else ():
            yield dict(zip(setup, values, strict=True))
        for adjustment in adjustments:
            given = adjustment.value["with"]
            if missing := [name for name in setup if name not in given.value]:
                message = f"this adjustment has no value for {', '.join(missing)}. Set every variable."
                self._report(test, "missing-key", given.line, message)
            else:
                yield {name: value.text for name, value in given.value.items()}

    def _substitute(self, node: Node, combination: dict[str, str]) -> Node:
        self._count(values=1, characters=len(node.text or ""))
        if isinstance(node.value, dict):
            children = {key: self._substitute(child, combination) for key, child in node.value.items()}
            return Node(children, node.line)
        if isinstance(node.value, list):
            return Node([self._substitute(child, combination) for child in node.value], node.line)
        if not combination or not isinstance(node.value, str):
            return node

        def replacement(placeholder: re.Match[str]) -> str:
            value = combination.get(placeholder[1], placeholder[0])
            self._count(characters=len(value))
            return value

        text = _PLACEHOLDER.sub(replacement, node.value)
        return Node(text, node.line, text)

    def _is_valid(self, model: type[BaseModel], test: Node, key: str) -> bool:
        # It counts towards the limits, since one section in DEFAULTS is checked again for each entry.
        section = self._substitute(test.value[key], {})
        mistakes = check(model, Node({key: section}, test.line))
        if not isinstance(mistakes, list):
            return True
        for mistake in mistakes:
            self._report(test, mistake.kind, mistake.line, mistake.message)
        return False

    def _count(self, tests: int = 0, values: int = 0, characters: int = 0) -> None:
        self._tests += tests
        self._values += values
        self._characters += characters
        if self._tests > MAX_TESTS:
            raise _LimitError(f"{MAX_TESTS:,} tests")
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise _LimitError(f"{MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters")

    def _report(self, test: Node, code: str, line: int, message: str) -> None:
        self._substitute(test, {})  # A test that fails to expand counts towards the limits too.
        self.findings.append(Finding(_name(test), "error", code, str(self._path), line, message))


def _name(test: Node) -> str | None:
    name = test.child("name")
    return name.text.strip() if name and name.text else None


def _without(mapping: Node, key: Hashable) -> Node:
    return Node({name: child for name, child in mapping.value.items() if name != key}, mapping.line)
