"""Lengths of time as an administrator writes them, such as `48h` or `1d 12h`."""

import re

from trialyard.model.errors import InvalidRequestError

_SECONDS = {"w": 7 * 86400, "d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = re.compile(
    r"(\d{1,9}(?:\.\d{1,9})?)\s*(w(?:eeks?)?|d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)\s*",
    re.IGNORECASE,
)


def duration_seconds(value: object, what: str) -> float:
    """A bare number is refused: Slurm would read it as minutes, and our options are in seconds."""
    text = value.strip() if isinstance(value, str) else ""
    if not text or _PART.sub("", text):
        raise InvalidRequestError(
            f"{what} must be a time with its unit, such as 90s, 30m, 48h or 7d, but is {value!r:.200}."
        )
    if any(unit == "M" for _, unit in _PART.findall(text)):
        raise InvalidRequestError(
            f"{what} is {text}, and M could be months. Write m for minutes, or use days."
        )
    if not (seconds := sum(float(n) * _SECONDS[unit[0].lower()] for n, unit in _PART.findall(text))):
        raise InvalidRequestError(f"{what} must be longer than {text}. To have none, leave it out.")
    return seconds


def format_duration(seconds: float) -> str:
    """In the largest unit of which it is a whole number."""
    unit = next((unit for unit in "dhm" if seconds % _SECONDS[unit] == 0), "s")
    return f"{seconds / _SECONDS[unit]:.10g}{unit}"
