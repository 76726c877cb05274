"""The pages' templates, and the scripts and styles that they load."""

import hashlib
import re
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup, escape

from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.report.formatting import printable
from inferlog.pipeline.report.frame import PLOTLY, environment_of

_REPORT, _OWN = files("inferlog.pipeline.report"), files(__package__) / "static"
STATIC = {
    one.name: one.read_bytes()
    for one in (PLOTLY, _REPORT / "page.js", _REPORT / "page.css", _OWN / "ui.js", _OWN / "ui.css")
}
# It is in their URLs, so that a browser can keep them until inferlog is upgraded.
_DIGEST = hashlib.sha256(b"".join(STATIC.values())).hexdigest()[:12]
_ENVIRONMENT = environment_of(jinja2.PackageLoader(__package__))
_ENVIRONMENT.globals |= {"digest": _DIGEST, "counted": counted}
_ENVIRONMENT.filters["printable"] = printable
# A message quotes a command in backticks, as on the terminal.
_ENVIRONMENT.filters["with_code"] = lambda text: Markup(
    re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text)))
)


def render_page(name: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(f"{name}.html").render(values)


def report_template(**values: Any) -> jinja2.Template:
    """Return the report's own template. Our frame.html makes it a part of a page."""
    return _ENVIRONMENT.from_string((_REPORT / "page.html").read_text("utf-8"), values)
