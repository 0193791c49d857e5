"""The value of a flag such as --resources or --labels."""

import json
from typing import Any

from trialyard.model.errors import InvalidRequestError


def read_pairs(text: str, flag: str, numbers: bool) -> dict[str, Any]:
    """Reads JSON, or the form `a=1,b=2`, which has no quotes for a shell to strip."""
    example = "a=1,b=2" if numbers else "zone=a,disk=ssd"
    try:
        if text.lstrip().startswith("{"):
            pairs = json.loads(text, object_pairs_hook=list)
        else:
            split = [each.split("=") for each in text.split(",") if each.strip()]
            pairs = [(key.strip(), float(value) if numbers else value.strip()) for key, value in split]
    except (ValueError, RecursionError):
        raise InvalidRequestError(
            f"{flag} takes JSON or the form {example}, but what arrived is {text[:200]!r}. Shells strip "
            f"quotes from JSON, so {flag} {example} is safer."
        ) from None
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise InvalidRequestError(f"{flag} names {max(keys, key=keys.count)!r} twice.")
    return dict(pairs)
