"""Every bound on what a caller may send. docs/faults-and-security.md lists them for users."""

import re
import unicodedata

from trialyard.model.errors import InvalidRequestError

MESSAGE_BYTES = 4 * 2**20
NAME_LENGTH = 128
TEXT_LENGTH = 4096
BUNDLES_PER_REQUEST = 1024
NAMES_PER_MAPPING = 64
SHAPES_PER_JOB = 256
GPUS_PER_NODE = 256
ACTIVE_JOBS = 20_000
NODES = 20_000
USERS = 10_000
TOKEN_LENGTH = 4000
"""A terminal takes no line longer than 4,095 characters, and a token is pasted into one."""
NESTING = 16
REPORT_BYTES = 2**20
YAML_BYTES = 2 * 2**20
SHIPPED_BYTES = 100 * 2**20
SHIPPED_FILES = 10_000
KEPT_BYTES = 10 * 2**30
"""Of one attempt's folder, unless the sweep sets `keep_limit`."""
KEPT_FILES = 100_000
UPLOAD_BYTES = 512 * 2**20
"""Of all that one submit sends: the shipped files, and the pickles of the trainable and the search space."""
TRIALS = 10**9
STOPPED_TRIALS = 10_000
EXEC_START_SECONDS = 150
"""For the processes that run the command of `trialyard exec` to start, once it has a lease."""
AMOUNT = 9 * 10**14  # Its units still fit the wire's 64 bits.


def is_printable(character: str) -> bool:
    """Beyond `str.isprintable`: other spaces, emoji newer than this Python, and the invisible characters that
    join emoji, spell flags or shape Persian and Indic words. None of them can drive a terminal.
    """
    if character.isprintable():
        return True
    is_joiner = character in "\u200c\u200d" or "\U000e0020" <= character <= "\U000e007f"
    is_new_emoji = "\U0001f000" <= character <= "\U0001faff"
    return is_joiner or is_new_emoji or unicodedata.category(character) == "Zs"


def check_name(name: object, what: str) -> str:
    """Returns `name` if it is short, printable text."""
    if not isinstance(name, str) or not name.strip():
        raise InvalidRequestError(f"{what} must be text that is not empty, but is {name!r}.")
    if len(name) > NAME_LENGTH:
        raise InvalidRequestError(f"{what} has {len(name)} characters; the limit is {NAME_LENGTH}.")
    if not (name.isprintable() or all(map(is_printable, name))):
        raise InvalidRequestError(f"{what} holds a control character: {name!r}.")
    return name


def check_user_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
        raise InvalidRequestError(
            f"A user's name is up to 64 letters, digits, '_', '.', '@' and '-', and starts with none of the "
            f"last three, but this is {name!r:.200}."
        )
    return name


def check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InvalidRequestError(f"{count:,} {what} are too many; the limit is {limit:,}.")
