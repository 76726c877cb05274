"""Sampling before anything is serialised, by the worker's formula."""

import json
import math
import sys
from dataclasses import dataclass
from hashlib import md5
from typing import Any

import orjson

from .json_text import BYTES, dumps


@dataclass(frozen=True)
class Sample:
    """Keep `pct` percent of a model's calls, chosen by the request field `key`, or else by the id."""

    pct: float
    salt: str = ""
    key: str | None = None
    keep_errors: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.pct <= 100:
            raise ValueError("a sample's pct is from 0 to 100")
        if not isinstance(self.salt, str):
            raise ValueError("a sample's salt is a string")
        if self.key is not None and (
            not self.key or self.key.startswith("$.") or "[" in self.key or "*" in self.key
        ):
            raise ValueError("a sample's key is field names joined by dots, such as user.id")


class Sampler:
    def __init__(self, sample: Sample) -> None:
        self._salt, self._path, self.keep_errors = sample.salt, sample.key, sample.keep_errors
        self._limit = math.ceil(sample.pct / 100 * 2**32)
        # With these the worker can tell whether its own sample lies inside this one.
        self.fields: dict[str, Any] = {"sample_pct": float(sample.pct), "sample_salt": sample.salt}
        if sample.key:
            self.fields["sample_key"] = sample.key

    def keeps(self, event_id: str | int, request: Any) -> bool:
        key = _request_key(request, self._path) if self._path else None
        text = f"{self._salt}:{event_id if key is None else key}".encode(errors="replace")
        return int.from_bytes(md5(text, usedforsecurity=False).digest()[:4]) < self._limit


def rate_fields(sampler: Sampler | None, id: str | int, request: Any, failed: bool) -> dict[str, Any] | None:
    """What the event says of its sampling, or None if it is sampled out."""
    if not sampler or (failed and sampler.keep_errors):
        return {}
    return sampler.fields if sampler.keeps(id, request) else None


def _request_key(request: Any, path: str) -> str | int | None:
    """The string or integer that the worker will find at the path."""
    if isinstance(request, (str, *BYTES)):
        value = _body_value(request if isinstance(request, str) else bytes(request), path)
    else:
        value = _value_at(request, path)
        if type(value) not in (str, int, type(None)):
            value = _as_received(value)
    return value if type(value) in (str, int) else None


def _body_value(body: str | bytes, path: str) -> Any:
    try:
        value = _value_at(orjson.loads(body), path)
        # orjson reads an integer past 64 bits as a float. It also refuses NaN and a byte order mark.
        if type(value) is not float:
            return value
    except orjson.JSONDecodeError:
        pass
    try:
        return _value_at(json.loads(body.removeprefix("\ufeff") if isinstance(body, str) else body), path)
    except (ValueError, RecursionError):
        return None


def _value_at(members: Any, path: str) -> Any:
    if members is not None and not isinstance(members, dict):
        members = _as_received(members)
    if not isinstance(members, dict):
        return None
    if path in members:
        return members[path]
    name, _, rest = path.partition(".")
    return _value_at(members.get(name), rest) if rest else None


def _as_received(value: Any) -> Any:
    return json.loads(dumps(value, sys.maxsize))
