"""The errors that users see. Each says what was asked, what is true, and what to do."""

from collections.abc import Iterable
from difflib import get_close_matches

BAD_INPUT_STATUS = 2


class TrialyardError(Exception):
    """The base of every error that trialyard raises on purpose."""


class InvalidRequestError(TrialyardError):
    """Bad input: amounts, options, queues, priorities, arguments or files."""


class InfeasibleError(TrialyardError):
    """A well-formed request that this cluster could never grant."""


class DismissedError(TrialyardError):
    """Ends a driver on the head whose job goes on without it. No user sees it."""


def exit_status_of(error: BaseException) -> int:
    """Of a command that ends with this error."""
    return BAD_INPUT_STATUS if isinstance(error, InvalidRequestError | InfeasibleError) else 1


def outcome_of(error: BaseException) -> tuple[str, str]:
    """The outcome and the reason of a job whose driver ends with this error."""
    if isinstance(error, KeyboardInterrupt):
        return "cancelled", "Its driver was interrupted."
    return "failed", str(error) if isinstance(error, TrialyardError) else f"{type(error).__name__}: {error}"


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is most likely a slip for."""
    by_folded = {_folded(candidate): candidate for candidate in known}
    matches = get_close_matches(_folded(name), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, with its leading space; empty if nothing is near."""
    match = nearest(name, known)
    return f" Did you mean {match!r}?" if match else ""


def _folded(name: str) -> str:
    """The same for names that differ only in case, or in characters that look alike."""
    return name.lower().translate(str.maketrans("ol-", "01_"))
