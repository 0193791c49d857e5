"""What the archive's `JOB_PACKAGES` folder holds: all that a node needs to install a job's own packages."""

import re
from typing import NamedTuple

REQUIREMENTS = "requirements.txt"
"""One requirement or option a line, options by their long names. Paths lead to the copies beside it."""
CONSTRAINTS = "constraints-{}.txt"
PROJECT = "pyproject.toml"
"""Only if the job named one that has settings for uv."""
SUMMARY = "summary.json"


class Summary(NamedTuple):
    digest: str
    """Of every other file of the folder."""
    pinned: list[str]
    """The distributions whose versions the job has chosen, spelled as by `installed_versions`."""
    on_nodes: list[str]
    """The absolute paths that were not shipped, and that each node must have."""


def without_credentials(text: str) -> str:
    """A URL may hold a password before its host, or a token in its query."""
    return re.sub(r"(://[^\s?]*\?)[^\s`'\")]+", r"\1****", re.sub(r"(?<=://)[^/\s]+@", "****@", text))
