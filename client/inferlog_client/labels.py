"""A label as a record, keyed by its id so that a correction stays behind the label that it corrects."""

import re
from time import time_ns
from typing import Any

import numpy as np
import orjson

from .errors import Unloggable
from .halves import Keyed
from .json_text import dumps

_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)\.0+")


def label_key(id: str) -> bytes:
    """Return the Kafka key of a call's labels. Every sender uses it, and 42 and 42.0 have the same."""
    whole = _WHOLE_NUMBER.fullmatch(id)
    return (whole[1] if whole else id).encode(errors="replace")


def is_whole_float(id: Any) -> bool:
    """Return whether an id is a float that stands for an integer, as in a pandas column that has a gap."""
    return isinstance(id, float | np.floating) and float(id).is_integer() and abs(float(id)) < 2**53


def label_record(model: str, id: Any, label: Any, row: Any, time_ms: Any, max_bytes: int) -> Keyed:
    """Return the record of a label, or raise Unloggable."""
    text = dumps(label, max_bytes)
    if text in (b"null", b"NaN") and label is not None:
        raise Unloggable("the label is NaN or another missing value; only None withdraws a label")
    if id is None:
        raise Unloggable("a label needs the id of its call")
    id = int(id) if is_whole_float(id) else id
    # Any other float may have been rounded. It stays a number, so that the worker rejects it.
    id = id if isinstance(id, float) else str.__str__(id) if isinstance(id, str) else str(id)
    fields = {"model": model, "id": id, "label": orjson.Fragment(text)}
    fields["time_ms"] = time_ns() // 1_000_000 if time_ms is None else time_ms
    if row is not None:
        fields["row"] = row
    return Keyed(label_key(str(id)), dumps(fields, max_bytes), [])
