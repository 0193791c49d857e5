"""Fills the templates. Every value is escaped, and a page may run no script or style but its own."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

_TEMPLATES = Environment(
    loader=PackageLoader("trialyard.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def fragment(name: str, /, **values: object) -> str:
    return _TEMPLATES.get_template(f"{name}.html").render(values)


def page(name: str, scripts: tuple[str, ...], /, **values: object) -> str:
    """A whole document, with `name`.css and the scripts inside it."""
    style, script = _joined("base.css", f"{name}.css"), _joined(*scripts)
    policy = (
        f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    return fragment(name, style=style, script=script, policy=policy, **values)


@cache
def _joined(*names: str) -> str:
    folder = files("trialyard.web") / "templates"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
