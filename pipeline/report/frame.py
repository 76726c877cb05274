"""What all pages share: one HTML file with its style, its script and Plotly inside."""

import base64
import gzip
import hashlib
from importlib.resources import files

import jinja2


def page_template(source: str) -> jinja2.Template:
    """Return the template of a page that extends frame.html. Its variable `data` is for page.js."""
    own = files(__package__)
    script, style, frame = ((own / name).read_text("utf-8") for name in ("page.js", "page.css", "frame.html"))
    # Plotly is 4.7 MB as it comes. The browser unpacks it.
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    environment = jinja2.Environment(
        loader=jinja2.DictLoader({"frame.html": frame}), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    shared = {
        "script": script,
        "digest": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "style": style,
        "plotly": base64.b64encode(gzip.compress(plotly, 5, mtime=0)).decode(),
    }
    return environment.from_string(source, shared)
