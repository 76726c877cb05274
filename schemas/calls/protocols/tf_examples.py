"""TensorFlow Serving's classify and regress: a row for each of the `examples`, which share the `context`."""

from inferlog.schemas.calls.body import LIST, OBJECT, REQUEST, Body, Format, Rows, Side, first_byte, without
from inferlog.schemas.calls.protocols.instances import listed_rows

_KEYS = {"examples", "context", "signature_name"}


def _split(body: Body, side: Side, other: Body) -> list[Rows]:
    members = body.members
    # Beside other keys, or with text as the context, `examples` are more likely those of a prompt.
    if not members.keys() <= _KEYS or ("context" in members and first_byte(members["context"]) != OBJECT):
        return []
    if first_byte(members["examples"]) != LIST:
        return []
    rows = listed_rows("examples", members["examples"], without(members, "examples"))
    return [rows] if rows.records else []


FORMAT = Format(split=_split, marks={REQUEST: ("examples",)}, holders={REQUEST: ("examples",)})
