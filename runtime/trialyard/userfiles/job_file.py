"""A job file: the arguments of `ty.run`, with a command as the trainable."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError, did_you_mean
from trialyard.model.metrics import ITERATION
from trialyard.model.options import DECLARED, resolve_options
from trialyard.model.param_space import ParamSpace
from trialyard.model.points import read_point
from trialyard.model.quantities import memory_bytes
from trialyard.model.resources import ARGUMENT_NAMES, Replicas, Resources, resource_arguments
from trialyard.model.runtime_env import checked_runtime_env
from trialyard.userfiles import arguments
from trialyard.userfiles.foreign_spaces import OUR_SPACES
from trialyard.userfiles.job_spaces import Place, names_for_command, read_space, unquoted
from trialyard.userfiles.mistakes import check, located, not_a_boolean, place_text
from trialyard.userfiles.space_review import review
from trialyard.userfiles.spelling import as_typed
from trialyard.userfiles.yaml_tree import Node, load

_TYPO_SIMILARITY = 0.8
"""How like a known resource a name must be to be refused as a typo: `gpus` is, and `tpu` is not."""
_TEXT_KEYS = ("name", "metric", "storage_path")
_SHORTHANDS = {"search": ["tpe"], "early_stopping": ["asha", "median"]}


_Whole = Annotated[int, BeforeValidator(not_a_boolean)]
_Number = Annotated[float, BeforeValidator(not_a_boolean), Field(allow_inf_nan=False)]


class _Keys(BaseModel):
    model_config = ConfigDict(extra="forbid")

    command: str | list[str]
    name: str | None = None
    param_space: dict[str, Any] = {}
    num_samples: _Whole = Field(1, ge=1)
    points_to_evaluate: list[dict[str, Any]] = []
    metrics_from_output: dict[str, str] = {}
    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    rank_by: Literal["last", "best"] = "last"
    resources: dict[str, Any] = {}
    replicas: _Whole | list[_Whole] | None = None
    adaptive: bool = False
    progress_metric: str | None = None
    options: dict[str, Any] = {}
    storage_path: str | None = None
    max_concurrent_trials: _Whole | None = Field(None, ge=1)
    max_failures: _Whole = Field(0, ge=-1)
    reuse_actors: bool = False
    search: str | None = None
    early_stopping: str | None = None
    stop: dict[str, _Number] = {}
    trial_timeout: _Number | None = Field(None, gt=0)
    time_budget_s: _Number | None = Field(None, gt=0)
    max_failed_trials: _Whole | None = Field(None, ge=1)
    seed: _Whole | None = None
    verbose: int = Field(1, ge=0)
    chdir_to_trial_dir: bool = True
    runtime_env: dict[str, Any] = {}
    keep_limit: _Number | str = float(limits.KEPT_BYTES)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_absent(cls, given: Any) -> Any:
        """As when the lines under a key have been commented out."""
        if not isinstance(given, dict):
            return given
        return {key: each for key, each in given.items() if each is not None or key not in cls.model_fields}

    @field_validator("param_space", mode="before")
    @classmethod
    def _not_a_list(cls, given: Any) -> Any:
        """Katib, Ax, SageMaker and Vertex list their parameters, each with a key for its name."""
        if isinstance(given, list):
            raise ValueError(
                f"expected a mapping, but it is a list. Give each name a constant or {OUR_SPACES}."
            )
        return given


@dataclass(frozen=True)
class Job:
    path: Path
    command: list[str]
    run_arguments: dict[str, Any]
    metrics_from_output: dict[str, str]
    warnings: list[str]
    """Each as `file:line: message`."""


def load_job(path: Path, options: Mapping[str, Any] | None = None) -> Job:
    """`options` beat the file's. Raises `InvalidRequestError` with `file:line: message` for each mistake."""
    document = load(path)
    reader = _Reader(_with_text_as_typed(document.root))
    reader.problems += [(repeat.line, repeat.message) for repeat in document.repeated_keys]
    keys = check(_Keys, reader.root)
    if isinstance(keys, list):
        reader.problems += [(mistake.line, mistake.message) for mistake in keys]
    else:
        job = reader.job(path, keys, options or {})
    if reader.problems:
        raise InvalidRequestError("\n".join(located(path, reader.problems)))
    return job


def _with_text_as_typed(root: Node) -> Node:
    """`name: 2024` and `[sleep, 1.50]` are text, though YAML sees numbers in them."""

    def typed(node: Node) -> Node:
        if isinstance(node.value, list):
            return Node([typed(each) for each in node.value], node.line)
        if isinstance(node.value, dict) and [each.value for each in node.value.values()] == [None]:
            return Node(f"{{{next(iter(node.value))}}}", node.line)  # A bare {lr}.
        return Node(node.text, node.line) if node.text and node.value is not None else node

    if not isinstance(root.value, dict):
        return Node({}, 1) if root.value is None else root
    texts = {key: typed(root.value[key]) for key in ("command", *_TEXT_KEYS) if key in root.value}
    if (env := root.value.get("runtime_env")) and isinstance(env.value, dict):
        texts["runtime_env"] = _all_text(env)
    return Node(root.value | texts, root.line)


def _all_text(node: Node) -> Node:
    """Paths and variables are text, as in `env_vars: {DEBUG: 1}`."""
    if isinstance(node.value, dict):
        return Node({key: _all_text(each) for key, each in node.value.items()}, node.line)
    if isinstance(node.value, list):
        return Node(list(map(_all_text, node.value)), node.line)
    return Node(node.text, node.line) if node.text else node


class _Reader:
    """Checks what the types of the keys cannot say."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self.problems: list[tuple[int, str]] = []
        self._warnings: list[tuple[int, str]] = []

    @contextmanager
    def at(self, place: Place) -> Iterator[None]:
        try:
            yield
        except InvalidRequestError as error:
            self.problems.append(self._message(place, str(error)))

    def _message(self, place: Place, text: str) -> tuple[int, str]:
        return self.root.line_of(*place), f"{place_text(place)}: {text}"

    def job(self, path: Path, keys: _Keys, options: Mapping[str, Any]) -> Job:
        self._check_settings(keys)
        self._check_patterns(keys)
        given = keys.model_dump(exclude={"command", "replicas", "metrics_from_output"})
        given["param_space"] = space = self._space(keys)
        given["points_to_evaluate"] = points = self._points(keys, space)
        names = names_for_command(space, points, keys.num_samples)
        given["resources"] = self._resources(keys)
        given["options"] = self._options(keys) | dict(options)
        given["runtime_env"] = self._runtime_env(keys, path)
        if keys.storage_path and "://" not in keys.storage_path:
            given["storage_path"] = path.parent / Path(keys.storage_path).expanduser()
        command = []
        with self.at(("command",)):
            command = arguments.split(keys.command) if isinstance(keys.command, str) else keys.command
            if not command or not command[0]:
                raise InvalidRequestError("it is empty. Give one such as `python train.py`.")
            arguments.check_names(command, names)
        for place, text, is_mistake in review(space, set(arguments.used_names(command))) if command else ():
            (self.problems if is_mistake else self._warnings).append(self._message(place, text))
        return Job(path, command, given, keys.metrics_from_output, located(path, self._warnings))

    def _check_patterns(self, keys: _Keys) -> None:
        patterns = keys.metrics_from_output
        for name, pattern in patterns.items():
            with self.at(("metrics_from_output", name)):
                _check_pattern(name, pattern)
        needed: dict[Place, str | None] = {("stop", name): name for name in keys.stop}
        needed |= {("metric",): keys.metric, ("progress_metric",): keys.progress_metric}
        for place, metric in needed.items():
            if patterns and metric and metric not in (*patterns, ITERATION):
                text = f"metrics_from_output has no {metric!r}, so the command must report it by itself."
                self._warnings.append(self._message(place, text + did_you_mean(metric, patterns)))

    def _check_settings(self, keys: _Keys) -> None:
        for key in ("name", "metric", "progress_metric"):
            with self.at((key,)):
                if (text := getattr(keys, key)) is not None:
                    limits.check_name(text, "it")
        for key, needed in [("metric", "mode"), ("mode", "metric"), *((k, "metric") for k in _SHORTHANDS)]:
            with self.at((key,)):
                if getattr(keys, key) is not None and getattr(keys, needed) is None:
                    raise InvalidRequestError(f"it needs the key {needed!r} too, to know what is better.")
        with self.at(("rank_by",)):
            if keys.rank_by == "best" and keys.metric is None:
                raise InvalidRequestError("it needs the key 'metric' too, to know what is better.")
        for key, known in _SHORTHANDS.items():
            with self.at((key,)):
                if (chosen := getattr(keys, key)) is not None and chosen.lower() not in known:
                    raise InvalidRequestError(
                        f"expected {' or '.join(known)}, but it is {chosen!r}.{did_you_mean(chosen, known)}"
                    )

    def _space(self, keys: _Keys) -> dict[str, Any]:
        typed = as_typed(self.root.value["param_space"]) if keys.param_space else {}
        space = {key: read_space(each, ("param_space", key), self.at) for key, each in typed.items()}
        with self.at(("param_space",)):
            limits.check_count(ParamSpace(space).grid_size * keys.num_samples, limits.TRIALS, "trials")
        return space

    def _points(self, keys: _Keys, space: dict[str, Any]) -> list[dict[str, Any]]:
        typed = as_typed(self.root.value["points_to_evaluate"]) if keys.points_to_evaluate else []
        points, is_space_sound = [], not self.problems
        for index, given in enumerate(typed):
            place = ("points_to_evaluate", index)
            # Read as a space is, so that one that is written in a point is refused and not passed as text.
            points.append({key: read_space(each, (*place, key), self.at) for key, each in given.items()})
            with self.at(place):
                if is_space_sound:
                    read_point(ParamSpace(space), points[-1], "it")
        return points

    def _runtime_env(self, keys: _Keys, path: Path) -> dict[str, Any]:
        folder = path.parent
        for key, value in keys.runtime_env.items():
            with self.at(("runtime_env", key)):
                folder /= Path(checked_runtime_env({key: value}).working_dir or "").expanduser()
        with self.at(("keep_limit",)):
            memory_bytes(keys.keep_limit, "it")
        with self.at(("chdir_to_trial_dir",)):
            if not keys.chdir_to_trial_dir:
                raise InvalidRequestError("a command always starts in a folder of its own. Remove this key.")
        return keys.runtime_env | {"working_dir": folder.resolve()}

    def _options(self, keys: _Keys) -> dict[str, Any]:
        options = {}
        for name, value in keys.options.items():
            node = self.root.value["options"].child(name)
            is_text = name in DECLARED and DECLARED[name].type is str and value is not None
            with self.at(("options", name)):
                options[name] = (node.text or value) if is_text else unquoted(value)
                resolve_options({name: options[name]})
        return options

    def _resources(self, keys: _Keys) -> Resources | Replicas | None:
        given, before = {}, len(self.problems)
        for name, value in keys.resources.items():
            with self.at(("resources", name)):
                given[name] = _amounts(name, value)
                Resources(**resource_arguments({name: given[name]}) | _padding_for(name))
                if keys.replicas is not None and name.lower().startswith("extra_"):
                    raise InvalidRequestError("replicas have no extra bundle. Remove this, or replicas.")
        if len(self.problems) == before:
            with self.at(("resources",)):
                arguments = resource_arguments(given)
                alone = Resources(**arguments)
                return alone if keys.replicas is None else self._replicas(keys, arguments)
        return None

    def _replicas(self, keys: _Keys, arguments: dict[str, Any]) -> Replicas | None:
        assert keys.replicas is not None
        with self.at(("replicas",)):
            replicas = Replicas(keys.replicas, **arguments)
            if isinstance(keys.replicas, list) and len(set(keys.replicas)) > 1 and not keys.adaptive:
                raise InvalidRequestError(
                    "a range needs `adaptive: true`, since a resize restarts the command."
                )
            return replicas
        return None


def _check_pattern(name: str, pattern: str) -> None:
    limits.check_name(name, "a metric's name")
    if name == ITERATION or name.startswith("trialyard_"):
        raise InvalidRequestError("trialyard sets this name in reports itself. Choose another.")
    try:
        groups = re.compile(pattern).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"this is not a regular expression: {error}.") from None
    if not groups:
        raise InvalidRequestError(r"the pattern needs parentheses around the value, as in 'loss=(\S+)'.")
    if "\b" in pattern:
        raise InvalidRequestError(r"in double quotes, YAML reads \b as a backspace. Use single quotes.")


def _amounts(name: str, value: Any) -> Any:
    lowered = name.lower()
    # With a number, a name such as `gpu_mem` is a custom resource, as `gpu_memory` itself is.
    names = [each for each in ARGUMENT_NAMES if each != "gpu_memory" or isinstance(unquoted(value), str)]
    near = get_close_matches(lowered.removeprefix("num_"), names, 1, _TYPO_SIMILARITY)
    if near and lowered not in ARGUMENT_NAMES:
        raise InvalidRequestError(
            f"unknown key {name!r}. Did you mean {near[0]!r}? A custom resource of this name goes under "
            "custom_resources."
        )
    if isinstance(value, dict) and lowered != "label_selector":
        return {key: unquoted(each) for key, each in value.items()}
    return unquoted(value)


def _padding_for(name: str) -> dict[str, Any]:
    """Each key is checked alone, to find its line. `cpu: 0` alone would be refused as an empty request."""
    return {"memory": 1} if name.lower() == "cpu" else {}
