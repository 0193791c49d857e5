"""What validation reports."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    """`test` is None where the fault is in the test file as a whole. The message ends with the fix."""

    test: str | None
    level: Level
    code: str
    file: str
    line: int
    message: str
