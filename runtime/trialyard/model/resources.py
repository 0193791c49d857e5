"""The ways in which users ask for resources."""

import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trialyard.model import limits
from trialyard.model.checks import whole_number
from trialyard.model.errors import InvalidRequestError
from trialyard.model.labels import parse_selector
from trialyard.model.quantities import (
    CPU,
    GPU,
    GPU_MEMORY,
    MEMORY,
    Bundle,
    make_bundle,
    parse_amounts,
    parse_custom,
    plain,
    to_units,
)
from trialyard.model.request import PACK, Request

Custom = Mapping[str, float] | None
LabelSelector = Mapping[str, str] | None
Count = int | Sequence[int]


@dataclass(frozen=True)
class Layout:
    """A request, and what runs in its bundles."""

    request: Request
    env_runners: int = 0
    replicated: bool = False


class _Form:
    """Forms are immutable, checked when made, and equal when they ask for the same."""

    _layout: Layout

    @property
    def bundles(self) -> list[dict[str, float]]:
        """The bundles, with Ray's keys and no zeros. For a range, those of its minimum."""
        return [plain(bundle) for bundle in self._layout.request.bundles]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Form) and self._layout == other._layout

    def __hash__(self) -> int:
        return hash(self._layout)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._layout.request}>"


class Resources(_Form):
    """What a trial needs on one node, and with `extra_`, a second bundle for the Ray work that it starts."""

    def __init__(
        self,
        cpu: float = 1,
        gpu: float = 0,
        memory: float | str = 0,
        custom_resources: Custom = None,
        extra_cpu: float = 0,
        extra_gpu: float = 0,
        extra_memory: float | str = 0,
        extra_custom_resources: Custom = None,
        label_selector: LabelSelector = None,
        *,
        gpu_memory: float | str = 0,
    ) -> None:
        own = _bundle("{}", cpu, gpu, memory, custom_resources, gpu_memory)
        extra = _bundle("extra_{}", extra_cpu, extra_gpu, extra_memory, extra_custom_resources)
        self._layout = Layout(
            Request((own, extra) if extra else (own,), PACK, parse_selector(label_selector))
        )

    def to_json(self) -> str:
        """The arguments as a JSON object."""
        arguments: dict[str, Any] = {"label_selector": dict(self._layout.request.selector)}
        for prefix, bundle in zip(("", "extra_"), [*self.bundles, {}], strict=False):
            arguments |= {prefix + name.lower(): bundle.pop(name, 0) for name in (CPU, GPU, MEMORY)}
            if size := bundle.pop(GPU_MEMORY, 0):
                arguments["gpu_memory"] = f"{size}B"
            arguments[prefix + "custom_resources"] = bundle
        return json.dumps(arguments, sort_keys=True)

    @classmethod
    def from_json(cls, text: str | Mapping[str, Any]) -> "Resources":
        """The inverse of `to_json`. Takes the text, or the object already parsed."""
        try:
            arguments = json.loads(text) if isinstance(text, str) else text
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"Resources.from_json was not given JSON: {error}.") from None
        if not isinstance(arguments, Mapping):
            raise InvalidRequestError(f"Resources.from_json needs a JSON object, but got {arguments!r}.")
        return cls(**resource_arguments(arguments))


ARGUMENT_NAMES = tuple(inspect.signature(Resources).parameters)


class Bundles(_Form):
    """Bundles as given, placed with one of Ray's four strategies. The trial runs in the first."""

    def __init__(
        self, bundles: Sequence[Mapping[str, Any]], strategy: str = PACK, label_selector: LabelSelector = None
    ) -> None:
        if not isinstance(bundles, list | tuple):
            raise InvalidRequestError(f"Bundles takes a list such as [{{'CPU': 1}}], but got {bundles!r}.")
        limits.check_count(len(bundles), limits.BUNDLES_PER_REQUEST, "bundles in one request")
        made = tuple(
            make_bundle(parse_amounts(_with_our_names(each), f"bundle {i}")) for i, each in enumerate(bundles)
        )
        self._layout = Layout(Request(made, strategy, parse_selector(label_selector)))


class Replicas(_Form):
    """`n` bundles alike, with the trainable run once in each and torchrun's variables set."""

    def __init__(
        self,
        n: Count,
        cpu: float = 1,
        gpu: float = 0,
        memory: float | str = 0,
        custom_resources: Custom = None,
        label_selector: LabelSelector = None,
        *,
        gpu_memory: float | str = 0,
    ) -> None:
        least, most = _range(n, "n", least=1)
        bundles = (_bundle("{}", cpu, gpu, memory, custom_resources, gpu_memory),) * least
        request = Request(bundles, PACK, parse_selector(label_selector), gang=least, spare=most - least)
        self._layout = Layout(request, replicated=True)


class Learners(_Form):
    """RLlib's layout: the main process, then env runners, then learners.

    With no remote learner the main process learns, and holds a learner's resources.
    """

    def __init__(
        self,
        num_learners: Count = 0,
        cpus_per_learner: float | None = None,
        gpus_per_learner: float = 0,
        custom_resources_per_learner: Custom = None,
        num_env_runners: int = 0,
        cpus_per_env_runner: float = 1,
        gpus_per_env_runner: float = 0,
        custom_resources_per_env_runner: Custom = None,
        main_cpus: float = 1,
        colocate: bool = False,
        label_selector: LabelSelector = None,
    ) -> None:
        least, most = _range(num_learners, "num_learners", least=0)
        runners, _ = _range(whole_number(num_env_runners, "num_env_runners"), "num_env_runners", least=0)
        if colocate not in (True, False):
            raise InvalidRequestError(f"colocate must be True or False, but is {colocate!r}.")
        if cpus_per_learner is None:
            cpus_per_learner = 0 if gpus_per_learner else 1
        learner = _per("learner", cpus_per_learner, gpus_per_learner, custom_resources_per_learner)
        runner = _per("env_runner", cpus_per_env_runner, gpus_per_env_runner, custom_resources_per_env_runner)
        main = {CPU: to_units(CPU, main_cpus, "main_cpus")}
        if not least:
            main = dict(learner) | {CPU: max(main[CPU], dict(learner).get(CPU, 0))}
        bundles = (make_bundle(main),) + (runner,) * runners + (learner,) * least
        request = Request(bundles, PACK, parse_selector(label_selector), least, most - least, bool(colocate))
        self._layout = Layout(request, env_runners=runners)


ResourceSpec = Resources | Bundles | Replicas | Learners | Mapping[str, Any] | None


def layout_of(resources: object) -> Layout:
    """Reduces any form, a dict or None (one CPU) to its layout."""
    if isinstance(resources, _Form):
        return resources._layout
    if resources is None or isinstance(resources, Mapping):
        return Resources(**resource_arguments(resources or {}))._layout
    raise InvalidRequestError(
        f"resources must be a dict, ty.Resources, ty.Bundles, ty.Replicas or ty.Learners, not {resources!r}."
    )


def resource_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """`Resources`' arguments from a dict: its own names in any letter case, and the rest custom.

    `gpu_memory` with a bare number is custom too, since clusters have had such a resource of their own.
    """
    arguments: dict[str, Any] = {}
    custom = {}
    for key, value in given.items():
        name = str(key).lower()
        if name in arguments:
            raise InvalidRequestError(f"resources names {name} twice.")
        if name in ARGUMENT_NAMES and (name != "gpu_memory" or isinstance(value, str)):
            arguments[name] = value
        else:
            custom[key] = value
    if custom:
        named = plain(parse_custom(arguments.get("custom_resources"), "custom_resources"))
        if twice := sorted(named.keys() & custom.keys()):
            raise InvalidRequestError(f"resources names {twice[0]} twice.")
        arguments["custom_resources"] = named | custom
    return arguments


def _with_our_names(bundle: object) -> object:
    """For a bundle in Ray's form. As in `resource_arguments`, only text is a size of GPU memory."""
    if not isinstance(bundle, Mapping):
        return bundle
    return {
        GPU_MEMORY if str(key).lower() == "gpu_memory" and isinstance(value, str) else key: value
        for key, value in bundle.items()
    }


def _bundle(
    pattern: str, cpu: object, gpu: object, memory: object, custom: object, gpu_memory: object = 0
) -> Bundle:
    built_in = {CPU: cpu, GPU: gpu, MEMORY: memory}
    amounts = {name: to_units(name, value, pattern.format(name.lower())) for name, value in built_in.items()}
    amounts[GPU_MEMORY] = to_units(GPU_MEMORY, gpu_memory, "gpu_memory")
    return make_bundle(amounts | parse_custom(custom, pattern.format("custom_resources")))


def _per(role: str, cpus: object, gpus: object, custom: object) -> Bundle:
    amounts = {CPU: to_units(CPU, cpus, f"cpus_per_{role}"), GPU: to_units(GPU, gpus, f"gpus_per_{role}")}
    return make_bundle(amounts | parse_custom(custom, f"custom_resources_per_{role}"))


def _range(count: object, what: str, least: int) -> tuple[int, int]:
    if not isinstance(count, list | tuple):
        low = high = whole_number(count, what, least)
    elif len(count) == 2:
        low = whole_number(count[0], f"The minimum of {what}", 1)
        high = whole_number(count[1], f"The maximum of {what}", low)
    else:
        raise InvalidRequestError(f"{what} must be a number or (min, max), but is {count!r}.")
    limits.check_count(high, limits.BUNDLES_PER_REQUEST, "bundles in one request")
    return low, high
