"""A label as a record, keyed by its id so that a correction stays behind the label that it corrects."""

from time import time_ns
from typing import Any

import orjson

from .errors import Unloggable
from .halves import Keyed
from .json_text import dumps


def label_record(model: str, id: Any, label: Any, row: Any, time_ms: Any, max_bytes: int) -> Keyed:
    text = dumps(label, max_bytes)
    if text in (b"null", b"NaN") and label is not None:
        raise Unloggable("the label is NaN or another missing value; only None withdraws a label")
    if id is None:
        raise Unloggable("a label needs the id of its call")
    # The worker makes a whole float an integer. All else is spelled as the call's id was.
    id = id if isinstance(id, float) else str.__str__(id) if isinstance(id, str) else str(id)
    fields = {"model": model, "id": id, "label": orjson.Fragment(text)}
    fields["time_ms"] = time_ns() // 1_000_000 if time_ms is None else time_ms
    if row is not None:
        fields["row"] = row
    return Keyed(str(id).encode(errors="replace"), dumps(fields, max_bytes), [])
