"""Makes uv install as pip would on this node. uv reads neither pip.conf nor the PIP_* variables."""

import configparser
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

VARIABLE = re.compile(r"\$\{(\w+)\}")
"""As a requirements file names one."""

_CREDENTIALS = re.compile(r"(?<=://)([^/\s]*:[^/\s@]*@)")
"""A URL's `user:password@`. With no colon, what comes before an `@` may as well be a git repository."""

_AS_VARIABLES = {
    "timeout": ["UV_HTTP_TIMEOUT"],
    "default-timeout": ["UV_HTTP_TIMEOUT"],
    "proxy": ["HTTP_PROXY", "HTTPS_PROXY"],
    "cert": ["SSL_CERT_FILE"],
    "client-cert": ["SSL_CLIENT_CERT"],
}
_NOT_FOR_OVERLAYS = re.compile(
    "UV_(PYTHON|SYSTEM_PYTHON|MANAGED_PYTHON|CACHE_DIR|NO_CACHE|LINK_MODE|PROJECT|WORKING_DIR).*|VIRTUAL_ENV"
)
"""They would send the install or its downloads elsewhere."""


class InstallerSettings(NamedTuple):
    lines: list[str]
    """The job's requirements, and pip's settings in the form of a requirements file."""
    variables: dict[str, str]


def installer_settings(requirements: list[str], given: Mapping[str, str]) -> InstallerSettings:
    """The job's own options come first, then uv's variables and uv.toml, and then pip's settings.

    Raises `configparser.Error` or `UnicodeError` for a damaged pip.conf.
    """
    pip = _pip_settings(given)
    variables = {name: value for name, value in given.items() if not _NOT_FOR_OVERLAYS.fullmatch(name)}
    lines = [_filled(line, given) for line in requirements]

    def take(option: str) -> list[str]:
        """Removes the option's lines, and returns their values."""
        values = [line.partition(" ")[2] for line in lines if line.partition(" ")[0] == option]
        lines[:] = [line for line in lines if line.partition(" ")[0] != option]
        return values

    own, extra = take("--index-url")[-1:], take("--extra-index-url")
    if take("--no-index") or (_is_true(pip.get("no-index", "")) and not own):
        lines.append("--no-index")
    else:
        if own:
            # In a requirements file it would lose to the node's variable, which for pip it does not.
            variables.pop("UV_INDEX_URL", None)
            variables["UV_DEFAULT_INDEX"] = own[0]
        elif index := pip.get("index-url"):
            lines.append(f"--index-url {index}")
        if extra := extra + _reachable(pip.get("extra-index-url", "")):
            lines += [f"--extra-index-url {each}" for each in extra]
            # uv would look for a package only in the first index that has any version of it.
            variables.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")
    lines += [f"--find-links {each}" for each in _reachable(pip.get("find-links", ""))]
    lines += [f"--constraint {each}" for each in _reachable(pip.get("constraint", ""))]
    # uv passes over these two in a requirements file.
    if hosts := take("--trusted-host") + pip.get("trusted-host", "").split():
        variables["UV_INSECURE_HOST"] = " ".join([*hosts, *given.get("UV_INSECURE_HOST", "").split()])
    if take("--pre") or _is_true(pip.get("pre", "")):
        variables["UV_PRERELEASE"] = "allow"
    for key, names in _AS_VARIABLES.items():
        if (value := pip.get(key)) and (not key.endswith("cert") or os.path.exists(value)):
            # pip's timeout may have a fraction, and uv's may not.
            value = value.partition(".")[0] if key.endswith("timeout") else value
            variables = dict.fromkeys(names, value) | variables
    return InstallerSettings(lines, variables)


def as_credentials(value: str) -> str:
    """Otherwise a password's `/` or `#` would end the URL's host, and uv would look the rest up, and show it.

    A value that is percent-encoded already stays as it is.
    """
    return quote(value, safe="%", errors="surrogateescape")


def _filled(line: str, variables: Mapping[str, str]) -> str:
    """As in pip, a variable that is not set stays as it is written."""

    def fill(text: str, spell: Callable[[str], str]) -> str:
        return VARIABLE.sub(lambda each: spell(variables[each[1]]) if each[1] in variables else each[0], text)

    parts = enumerate(_CREDENTIALS.split(line))
    return "".join(fill(part, as_credentials if position % 2 else str) for position, part in parts)


def _pip_settings(variables: Mapping[str, str]) -> dict[str, str]:
    """From pip's files in pip's order, and then from its variables."""
    home, named = variables.get("HOME") or os.path.expanduser("~"), variables.get("PIP_CONFIG_FILE", "")
    system = [*(f"{each}/pip" for each in variables.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")), "/etc"]
    user = [f"{home}/.pip", f"{variables.get('XDG_CONFIG_HOME') or f'{home}/.config'}/pip"]
    folders = [*system, *([] if os.path.exists(named) else user), sys.prefix]
    parser = configparser.RawConfigParser()
    if named != os.devnull:
        parser.read([*(f"{folder}/pip.conf" for folder in folders), named], "utf-8-sig")
    found = [item for name in ("global", "install") if name in parser for item in parser.items(name)]
    found += [(name[4:], value) for name, value in variables.items() if name.startswith("PIP_")]
    return {key.lower().replace("_", "-"): value for key, value in found if value}


def _reachable(locations: str) -> list[str]:
    """pip passes over a folder that is missing, where uv fails. The driver's variables may well name one."""
    parts = {each: urlsplit(each) for each in locations.split()}
    return [
        each
        for each, url in parts.items()
        if url.scheme not in ("", "file") or (os.path.isabs(url.path) and os.path.exists(unquote(url.path)))
    ]


def _is_true(value: str) -> bool:
    return value.lower() in ("1", "true", "yes", "on")
