"""Files that hold secrets: tokens, and a node's certificate with its key."""

import secrets
from pathlib import Path
from typing import NamedTuple, Self

RAY_TOKEN_FILE_VARIABLE = "RAY_AUTH_TOKEN_PATH"
"""All that a node starts finds Ray's token through this, and not in RAY_AUTH_TOKEN. That token is an admin's,
and users' programs print their variables, or send them to experiment trackers."""


class TlsFiles(NamedTuple):
    """A node's. The manager, the dashboard, Ray and the drivers that attach through the node all use them."""

    certificate: Path
    key: Path
    authority: Path

    @classmethod
    def inside(cls, folder: str | Path) -> Self:
        return cls(Path(folder, "node.crt"), Path(folder, "node.key"), Path(folder, "ca.crt"))


def ray_tls_variables(folder: str) -> dict[str, str]:
    """None without a folder, which leaves in force any that the node's admin has set."""
    names = ("RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT")
    return dict(zip(names, map(str, TlsFiles.inside(folder)), strict=True), RAY_USE_TLS="1") if folder else {}


def write_private(path: Path, data: bytes) -> None:
    """Whole or not at all, and for its owner alone."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
    draft.touch(0o600)
    draft.write_bytes(data)
    draft.replace(path)
