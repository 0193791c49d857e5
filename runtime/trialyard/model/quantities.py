"""Amounts of resources, as integers in Ray's step of 0.0001."""

import math
import re
from collections.abc import Iterable, Mapping

from trialyard.model import limits
from trialyard.model.checks import finite_number
from trialyard.model.errors import InvalidRequestError

STEP = 10_000
CPU, GPU, MEMORY = "CPU", "GPU", "memory"
BUILT_IN = (CPU, GPU, MEMORY)
GPU_MEMORY = "GPU memory"
"""Only in requests: bytes of one device. The manager turns it into `GPU` when it has chosen the device."""

Amounts = Mapping[str, int]
Bundle = tuple[tuple[str, int], ...]
"""Resources that must sit on one node: (name, units) pairs, sorted by name, with no zeros."""

_IN_BYTES = (MEMORY, GPU_MEMORY)
_CANONICAL = {name.lower(): name for name in BUILT_IN}
_MEMORY_TEXT = re.compile(r"\s*(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE)


def resource_name(name: object) -> str:
    """Ray's spelling of CPU, GPU and memory in any letter case; a custom name as it is."""
    text = limits.check_name(name, "A resource's name")
    if text == "bundle" or "_group_" in text or text.startswith("node:") or text == "object_store_memory":
        raise InvalidRequestError(f"Ray keeps the resource name {text!r} for itself. Choose another.")
    return _CANONICAL.get(text.lower(), text)


def memory_bytes(value: object, what: str = MEMORY) -> int:
    """Bytes, from a number or from text such as `4GiB` (powers of 1024) or `4GB` (powers of 1000)."""
    if isinstance(value, str):
        match = _MEMORY_TEXT.fullmatch(value)
        if not match:
            raise InvalidRequestError(f"{what} must be bytes or a size such as '4GiB', but is {value!r}.")
        number, prefix, binary = match.groups()
        value = float(number) * (1024 if binary else 1000) ** (" kmgtp".index((prefix or " ").lower()))
    if 0 < (size := finite_number(value, what)) < 1:
        raise InvalidRequestError(f"{what} is in bytes, but is {size:g}. Write a size such as '{size:g}GiB'.")
    return int(size)


def to_units(name: str, value: object, what: str | None = None) -> int:
    """Rounds down, so that three requests of 1/3 fit in 1."""
    what = what or name
    amount = memory_bytes(value, what) if name in _IN_BYTES else finite_number(value, what)
    if name == GPU_MEMORY and 0 < amount < 2**20:
        raise InvalidRequestError(
            f"{what} is {amount} bytes, and the least is 1 MiB. Write a size such as '10GiB'."
        )
    if amount > limits.AMOUNT:
        raise InvalidRequestError(f"{what} is {amount:g}; the limit is {limits.AMOUNT:g}.")
    whole, part = divmod(amount, 1)
    # The margin keeps 0.57, whose float lies just below it, at 5700. It is wide enough for a float32.
    units = int(whole) * STEP + math.floor(part * STEP + 1e-3)
    if amount and not units:
        raise InvalidRequestError(f"{what} is {amount:g}, but the smallest amount is 0.0001.")
    return units


def gpu_share(asked: int, device: int) -> int:
    """The GPU units that `asked` takes of a device's memory. It rounds down, as `to_units` does."""
    return max(1, asked * STEP // device)


def parse_amounts(given: object, what: str) -> dict[str, int]:
    """Units by name, zeros included, from a mapping that a user wrote."""
    if not isinstance(given, Mapping):
        raise InvalidRequestError(f"{what} must map resource names to amounts, but is {given!r}.")
    limits.check_count(len(given), limits.NAMES_PER_MAPPING, f"resource names in {what}")
    amounts: dict[str, int] = {}
    for key, value in given.items():
        name = resource_name(key)
        if name in amounts:
            raise InvalidRequestError(f"{what} names {name} twice.")
        amounts[name] = to_units(name, value)
    return amounts


def parse_custom(given: object, what: str) -> dict[str, int]:
    amounts = parse_amounts({} if given is None else given, what)
    for name in (*BUILT_IN, GPU_MEMORY):
        if name in amounts:
            raise InvalidRequestError(f"{what} names {name}, which is built in and has its own argument.")
    return amounts


def make_bundle(amounts: Amounts) -> Bundle:
    return tuple(sorted((name, units) for name, units in amounts.items() if units))


def total_of(bundles: Iterable[Bundle]) -> dict[str, int]:
    total: dict[str, int] = {}
    for bundle in bundles:
        for name, units in bundle:
            total[name] = total.get(name, 0) + units
    return total


def add_into(target: dict[str, int], amounts: Amounts, sign: int = 1) -> None:
    """Adds in place, and drops the names that reach zero."""
    for name, units in amounts.items():
        if result := target.get(name, 0) + sign * units:
            target[name] = result
        else:
            target.pop(name, None)


def from_units(units: int) -> float:
    return units // STEP if units % STEP == 0 else units / STEP


def plain(amounts: Amounts | Bundle) -> dict[str, float]:
    """Amounts as users and Ray write them."""
    return {name: from_units(units) for name, units in _in_reading_order(amounts)}


def format_bytes(size: float) -> str:
    power = min(int(math.log2(size)) // 10, 5) if size >= 1 else 0
    return f"{round(size / 1024**power, 1):g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def format_amount(name: str, amount: float) -> str:
    return format_bytes(amount) if name in _IN_BYTES else f"{amount:.10g}"


def describe(amounts: Amounts | Bundle) -> str:
    """For messages: `2 CPU + 0.5 GPU`."""
    parts = (f"{format_amount(name, units / STEP)} {name}" for name, units in _in_reading_order(amounts))
    return " + ".join(parts) or "nothing"


def _in_reading_order(amounts: Amounts | Bundle) -> list[tuple[str, int]]:
    return sorted(dict(amounts).items(), key=lambda pair: (pair[0] not in (*BUILT_IN, GPU_MEMORY), pair[0]))
