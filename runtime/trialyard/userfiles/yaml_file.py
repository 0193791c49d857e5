"""Loads a user's YAML file into a pydantic model."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from trialyard.model.errors import InvalidRequestError
from trialyard.userfiles.mistakes import check, located
from trialyard.userfiles.yaml_tree import Node, load

M = TypeVar("M", bound=BaseModel)


def load_model(path: Path, model: type[M]) -> M:
    """Raises InvalidRequestError with one `file:line: message` line for each mistake.

    An empty file is an empty mapping. Unknown keys are mistakes where the model has `extra="forbid"`.
    """
    document = load(path)
    result = check(model, Node({}, 1) if document.root.value is None else document.root)
    problems = [(repeat.line, repeat.message) for repeat in document.repeated_keys]
    if isinstance(result, list):
        problems += [(mistake.line, mistake.message) for mistake in result]
    elif not problems:
        return result
    raise InvalidRequestError("\n".join(located(path, problems)))
