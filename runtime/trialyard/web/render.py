"""Fills the templates. Every value is escaped, and a page may run no script or style but its own."""

import base64
import hashlib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

_TEMPLATES = Environment(
    loader=PackageLoader("trialyard.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
_STYLES = ("base.css", "cluster.css", "sweep.css")
_COMMON = ("dom.js", "format.js", "address.js")
_SWEEP = (
    "charts.js",
    "scales.js",
    "cells.js",
    "table.js",
    "curves.js",
    "errors.js",
    "filters.js",
    "importance.js",
    "parameters.js",
    "sweep.js",
    "trial.js",
)
_SCRIPTS = {
    "cluster": (
        *_COMMON,
        "head.js",
        "charts.js",
        "nodes.js",
        "jobs.js",
        "leases.js",
        "queues.js",
        "past.js",
        "cluster.js",
    ),
    "job": (*_COMMON, "head.js", *_SWEEP, "jobs.js", "files.js", "sizes.js", "job.js"),
    "report": (*_COMMON, *_SWEEP, "report.js"),
    "refusal": (*_COMMON, "head.js"),
}
"""Each page's scripts become one, so they share their names."""


def fragment(name: str, /, **values: object) -> str:
    return _TEMPLATES.get_template(f"{name}.html").render(values)


def page(name: str, /, **values: object) -> str:
    """A whole document, with its styles and scripts inside it."""
    style, script = _joined("styles", _STYLES), _joined("scripts", _SCRIPTS[name])
    library = "" if name == "refusal" else _joined("vendor", ("echarts.common.min.js",))
    policy = (
        f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(library)}' "
        f"'{_digest(script)}'; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    return fragment(name, style=style, library=library, script=script, policy=policy, **values)


def report_page(data: Mapping[str, Any]) -> str:
    return page("report", data=data)


@cache
def _joined(folder: str, names: tuple[str, ...]) -> str:
    return "\n".join((files("trialyard.web") / folder / name).read_text(encoding="utf-8") for name in names)


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
