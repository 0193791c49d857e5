"""A role's image and workspace. Nodes run no containers, so the only image is a folder that is shipped."""

import os
import re
from pathlib import Path
from typing import Any

import fsspec
from torchx.specs import NONE
from torchx.workspace.api import TORCHX_IGNORE, walk_workspace

from trialyard.model.errors import InvalidRequestError

_SHIPPED = "file://"
_TORCHX_IMAGE = "ghcr.io/pytorch/torchx:"
"""The default of the built-in components, which the user has not asked for."""


def image_of(workspace: str) -> str:
    if "://" in (path := workspace.removeprefix(_SHIPPED)) or not os.path.isdir(os.path.expanduser(path)):
        raise InvalidRequestError(
            f"The workspace must be a folder of this machine, but is {workspace!r}. To ship nothing, pass "
            "--workspace ''."
        )
    return f"{_SHIPPED}{Path(path).expanduser().resolve()}"


def check_image(image: str) -> str | None:
    """Refuses a container's image. Every role must name one, so a mere placeholder only gets a warning."""
    if image in ("", NONE) or image.startswith((_SHIPPED, _TORCHX_IMAGE)):
        return None
    if not os.path.isabs(image) and re.search("[:/]", image):
        raise InvalidRequestError(
            f"The role's image is {image!r}, but trialyard runs no containers: replicas use their node's "
            'programs and libraries. Leave --image out, or give the role image="".'
        )
    return f"The role's image {image!r} is not used. Replicas use their node's programs and libraries."


def shipped(image: str) -> dict[str, Any]:
    """As a part of `runtime_env`."""
    if not image.startswith(_SHIPPED):
        return {}
    folder = image.removeprefix(_SHIPPED)
    return {"working_dir": folder, "excludes": _ignored_by_torchx(folder)}


def _ignored_by_torchx(folder: str) -> list[str]:
    """TorchX's patterns mean something else than ours. So it applies them, and we name each path left out."""
    if not os.path.isfile(os.path.join(folder, TORCHX_IGNORE)):
        return []
    left_out = [
        os.path.relpath(os.path.join(parent, name), folder)
        for parent, folders, files in walk_workspace(fsspec.filesystem("file"), folder)
        for name in set(os.listdir(parent)) - {*folders, *files}
    ]
    return ["/" + re.sub(r"([\\*?\[ ])", r"\\\1", path) for path in sorted(left_out)]
