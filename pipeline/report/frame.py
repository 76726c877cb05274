"""What all pages share: their style, their script, and the frame that makes a page one file."""

import base64
import gzip
import hashlib
from importlib.resources import files

import jinja2

PLOTLY = files("plotly") / "package_data" / "plotly.min.js"


def environment_of(loader: jinja2.BaseLoader) -> jinja2.Environment:
    """Return the environment for a loader's templates, in which every value is escaped."""
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def page_template(source: str) -> jinja2.Template:
    """Return the template of a page that extends frame.html. Its variable `data` is for page.js."""
    own = files(__package__)
    script, style, frame = ((own / name).read_text("utf-8") for name in ("page.js", "page.css", "frame.html"))
    shared = {
        "script": script,
        "digest": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "style": style,
        # Plotly is 4.7 MB as it comes. The browser unpacks it.
        "plotly": base64.b64encode(gzip.compress(PLOTLY.read_bytes(), 5, mtime=0)).decode(),
    }
    return environment_of(jinja2.DictLoader({"frame.html": frame})).from_string(source, shared)
