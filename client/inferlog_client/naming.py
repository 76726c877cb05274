"""What a captured call is known by: its model, its id, and the headers that become its tags."""

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import orjson

# The worker's limit.
MAX_MODEL_BYTES = 200
MAX_ID_BYTES = 256
MAX_TAG_BYTES = 1024
MAX_TAGS = 8
_MAX_PARSED_BYTES = 2**20
_FORM_MODEL = re.compile(rb'; name="model"\r\n(?:[^\r\n]++\r\n){0,4}\r\n([^\r\n]{1,200})\r\n--')
# Open Inference Protocol, KServe V1 and TensorFlow Serving; Azure OpenAI; TorchServe.
_PATH = re.compile(
    r"/(?:models|deployments)/([^/:]+)(?:/versions/([^/:]+))?|^/predictions/([^/]+)(?:/([^/]+))?"
)
_SECRET = re.compile(
    r"auth|cookie|token|secret|passw|credential|signature|session|jwt|assertion|bearer|oidc|saml|[cx]srf"
    r"|(?:api|access|private)[-_.]?key|key$|userinfo|client-principal$"
)
# A Referer or an X-Original-Uri brings a query along, or a login.
_URL = re.compile(r"(\w+://)(?:[^/?#]*@)?([^?#;]*)|(/[^?#;]*)")
_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*+\{")
_STRING = rb'"(?:[^"\\]|\\.)*+"'
_MEMBER = rb"\s*+" + _STRING + rb"\s*+:\s*+(?:" + _STRING + rb"|[\w.+-]++)\s*+"
_LEADING = re.compile(rb"\s*+\{(?:" + _MEMBER + rb",)++")
_FLAT = rb"(?:" + _STRING + rb'|[^"{}\[\]])'
# A member after which nothing is nested more than once, and only one object closes.
_TRAILING = re.compile(
    rb'"model"\s*+:\s*+' + _STRING + rb"(?:" + _FLAT + rb"|[{\[]" + _FLAT + rb"*+[}\]])*+\}\s*+$"
)
_PERCENT_ENCODED = re.compile(r"(?:[!#$&-~]|%[0-9A-Fa-f]{2})*+")
EDGE_BYTES = 2048
MAX_BODY_BYTES = 32 * 2**20  # the worker's limit


def is_name(value: Any, max_bytes: int = MAX_MODEL_BYTES) -> bool:
    try:
        return type(value) is str and 0 < len(value.encode()) <= max_bytes
    except UnicodeEncodeError:
        return False


def first_model(*candidates: Any) -> str | None:
    return next(filter(is_name, candidates), None)


def first_id(*candidates: Any) -> str | int | None:
    for id in candidates:
        if type(id) is int:
            return id if -(2**63) <= id < 2**63 else str(id)[:MAX_ID_BYTES]
        if id and is_name(id, MAX_ID_BYTES):
            return str(id)
    return None


@lru_cache(256)
def in_path(path: str) -> tuple[str | None, str | None]:
    """Return the model and the version that a URL's path names, or None for each."""
    if not (found := _PATH.search(path)):
        return None, None
    model, version = (unquote(part or "") for part in (found[1] or found[3], found[2] or found[4]))
    return first_model(model), first_model(version)


def in_body(body: bytes, want_model: bool) -> tuple[Any, Any]:
    """Return the id and the model among a JSON object's top-level members. Most bodies need no parsing."""
    if body.startswith(b"\x1f\x8b"):
        with suppress(zlib.error):
            body = zlib.decompressobj(31).decompress(body, MAX_BODY_BYTES)
    if body.startswith(b"--"):
        found = _FORM_MODEL.search(body) if want_model else None
        return None, found and found[1].decode(errors="replace")
    if len(body) > _MAX_PARSED_BYTES:
        id, model = in_edges(body[:EDGE_BYTES], body[-EDGE_BYTES:])
        # The model decides which rules redact the body, so it is looked for whatever that costs.
        if model or not (want_model and b'"model' in body):
            return id, model
    if not (b'"id"' in body or (want_model and b'"model' in body)) or not _OBJECT.match(body):
        return None, None
    members = _leading(body) if len(body) > EDGE_BYTES else {}
    if "id" not in members or (want_model and "model" not in members):
        members = _members(body) or _leading(body)
    return members.get("id"), members.get("model", members.get("model_name"))


def in_edges(head: bytes, tail: bytes) -> tuple[Any, Any]:
    """Return the id and the model, as far as the two ends of an oversized body show them."""
    members = _leading(head)
    if last := _TRAILING.search(tail):
        members = _members(b"{" + last[0]) | members
    return members.get("id"), members.get("model", members.get("model_name"))


def _leading(body: bytes) -> dict[str, Any]:
    found = _LEADING.match(body, 0, EDGE_BYTES)
    return _members(found[0][:-1] + b"}") if found else {}


def _members(text: bytes) -> dict[str, Any]:
    try:
        value = orjson.loads(text)
        # orjson reads an integer past 64 bits as a float.
        if not isinstance(value, dict) or type(value.get("id")) is not float:
            return value if isinstance(value, dict) else {}
    except orjson.JSONDecodeError:
        pass
    # This one reads NaN, and stops where binary tensors begin.
    try:
        value, _ = json.JSONDecoder().raw_decode(text.decode("utf-8-sig", "replace").lstrip())
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def is_secret(header: str) -> bool:
    return _SECRET.search(header.lower()) is not None


def allow_list(headers: Iterable[str]) -> list[bytes]:
    """Return the headers' names in lower case. Raise ValueError for one that may hold a credential."""
    names = [] if isinstance(headers, str) else [name.strip().lower() for name in headers]
    if isinstance(headers, str) or len(names) > MAX_TAGS:
        raise ValueError(f"the headers to log are a list of up to {MAX_TAGS} names")
    for name in names:
        if not re.fullmatch(r"[\w.-]{1,100}", name, re.ASCII):
            raise ValueError(f"{name!r} is not a header's name")
        if is_secret(name):
            raise ValueError(f"the header {name} may hold a credential, and is never logged")
    return [name.encode() for name in names]


def tags_of(headers: Mapping[bytes, bytes], allowed: Iterable[bytes]) -> dict[str, str]:
    return {name.decode(): tag(text(headers[name][:MAX_TAG_BYTES])) for name in allowed if name in headers}


def tag(value: str) -> str:
    """Return a header's value as a tag. Of a URL, only the scheme, the host and the path are kept."""
    return "".join(found.groups("")) if (found := _URL.match(value)) else value


def text(header: bytes | None) -> str:
    return header.decode(errors="replace") if header else ""


def attribute(header: str) -> str:
    """Return a CloudEvent's attribute from its HTTP header, which the sender should have percent-encoded.

    Go's SDK, and so KServe, doesn't. A value that no encoder could have written is therefore kept as it is.
    """
    with suppress(UnicodeDecodeError):
        return unquote(header, errors="strict") if _PERCENT_ENCODED.fullmatch(header) else header
    return header
