"""What an event and a captured call have in common: two bodies, and how the call went."""

from http import HTTPStatus
from typing import Any

import msgspec

from inferlog.agents.logs.request import any_request, object_request
from inferlog.schemas.calls.body import OBJECT, STRING, Body, Members, decode_members, opener, raw, scalar
from inferlog.schemas.calls.protocols.open_inference import is_tensor_list
from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_ERROR_BYTES, MAX_TENSORS
from inferlog.schemas.messages.event import Event

_STATUS_NAMES = {status.value: status.phrase for status in HTTPStatus if status >= 400}
# Python 3.13 renamed these, and a line must not depend on the worker's Python.
_STATUS_NAMES |= {413: "Content Too Large", 414: "URI Too Long", 416: "Range Not Satisfiable"}
_STATUS_NAMES |= {422: "Unprocessable Content"}


class Context(msgspec.Struct, gc=False):
    http_status: int | None = None
    error: str | None = None
    route: str | None = None
    tags: Members | None = None
    may_quote: bool = False  # the error is in a server's words, not ours

    def tag_texts(self) -> dict[str, Any]:
        """Every tag is text, so that its column has one type."""
        return {
            name: value if opener(value) == STRING else bytes(value).decode()
            for name, value in (self.tags or {}).items()
            if opener(value) in b'{["' or scalar(value) is not None
        }

    def members(self) -> dict[str, Any]:
        """Those that are set."""
        tags = self.tag_texts()
        fields = {"http_status": self.http_status, "error": self.error, "route": self.route, "tags": tags}
        return {name: value for name, value in fields.items() if value}


class Exchange(msgspec.Struct, gc=False):
    request: Body
    outputs: Body
    context: Context | None = None
    is_batch: bool = False  # it has a batch_size, so any of its lists may hold rows
    # The outputs are a server's response, not an event's tensors.
    is_captured: bool = False
    first_token_us: int | None = None


def event_exchange(event: Event, context: Context | None, in_envelope: bool) -> Exchange:
    failed = context is not None and context.error is not None
    if failed and bytes(memoryview(event.request)[:5]) in (b"", b"null", b'""'):
        request = Body({})
    else:
        request = any_request(event.request) if in_envelope else object_request(event.request)
    given = event.outputs
    if type(given) is dict:
        if len(given) > MAX_TENSORS:
            raise PastLimit(f"there are more outputs than the limit of {MAX_TENSORS}")
        outputs = Body(given)
    elif given is None and not failed:
        raise DataError("the event has no `outputs`")
    elif given is None or given == []:
        outputs = Body({})
    else:
        value = raw(given)
        outputs = Body({"outputs" if is_tensor_list(value) else "output": value}, is_list=type(given) is list)
    return Exchange(
        request, outputs, context, event.batch_size is not None or "batch_size" in request.members
    )


def event_context(event: Event) -> Context:
    """A field of the wrong type is ignored."""
    status, route, error = scalar(event.http_status), scalar(event.route), None
    status = status if type(status) is int and 100 <= status <= 999 else None
    if event.error and opener(event.error) == STRING:
        error = shortened(msgspec.json.decode(event.error, type=str))
    tags = decode_members(event.tags) if event.tags and opener(event.tags) == OBJECT else None
    if tags and len(tags) > MAX_TENSORS:
        raise PastLimit(f"there are more tags than the limit of {MAX_TENSORS}")
    context = Context(status, error or None, route if type(route) is str else None, tags, bool(error))
    if status and status >= 400 and not error:
        context.error = status_name(status)
    return context


def status_name(status: int | None) -> str:
    return _STATUS_NAMES.get(status, f"HTTP {status}") if status and status >= 400 else "failed"


def shortened(error: str) -> str:
    return error[:MAX_ERROR_BYTES].encode(errors="replace")[:MAX_ERROR_BYTES].decode(errors="ignore")
