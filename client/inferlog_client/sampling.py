"""Sampling before anything is serialised, by the worker's formula.

With `keep_errors`, a `timed` block copies every request, also outside the sample, since the call may yet
fail.
"""

import json
import math
import sys
import zlib
from contextlib import suppress
from dataclasses import dataclass
from hashlib import md5
from typing import Any

from .json_text import BYTES, dumps
from .messages import request_field
from .sample_key import sample_key

_MAX_INFLATED_BYTES = 2**22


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
        self._fields: dict[str, Any] = {"sample_pct": float(sample.pct), "sample_salt": sample.salt}

    def draw(self, call_id: str | int, request: Any, is_batch: bool = False) -> dict[str, Any] | None:
        """Return None if the call is sampled out, and else the fields that say how it was drawn."""
        key = None
        if path := self._path:
            key = request.get(path) if type(request) is dict else None
            if type(key) not in (str, int):
                key = sample_key(_as_received(request), path, is_batch)
        text = f"{self._salt}:{call_id if key is None else key}".encode(errors="replace")
        if int.from_bytes(md5(text, usedforsecurity=False).digest()[:4]) >= self._limit:
            return None
        return self._fields if key is None else self._fields | {"sample_key": path}


def rate_fields(
    sampler: Sampler | None, id: str | int, request: Any, failed: bool, is_batch: bool
) -> dict[str, Any] | None:
    """Return what the event says of its sampling, or None if it is sampled out."""
    return {} if not sampler or (failed and sampler.keep_errors) else sampler.draw(id, request, is_batch)


def _as_received(request: Any) -> Any:
    """Return the request as the JSON value that the worker will read, or None if it is not JSON."""
    with suppress(ValueError, RecursionError, zlib.error):
        if not isinstance(request, (str, *BYTES)):
            return json.loads(dumps(request_field(request, sys.maxsize), sys.maxsize))
        body = request.encode(errors="replace") if isinstance(request, str) else bytes(request)
        if body.startswith(b"\x1f\x8b"):
            body = zlib.decompressobj(31).decompress(body, _MAX_INFLATED_BYTES)
        with suppress(ValueError):
            return json.loads(body)
        return [json.loads(line) for line in body.splitlines() if line.strip()]
    return None
