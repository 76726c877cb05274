"""A sender's notice of the calls, labels or examples that it had to drop."""

from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta

from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit_pb2 import Loss
from inferlog.schemas.limits import MAX_NAME_BYTES
from inferlog.schemas.messages.half import Headers

_Name = Annotated[str, Meta(max_length=MAX_NAME_BYTES)]
_Reason = Annotated[str, Meta(pattern=r"^[a-z_]{1,40}\Z")]
_Ms = Annotated[int, Meta(ge=0, le=MAX_TIME_MS)]
_Row = tuple[_Name, _Reason, Annotated[int, Meta(ge=1, le=2**48)], _Ms, _Ms]
_decode = msgspec.json.Decoder(Annotated[list[_Row], Meta(max_length=1000)]).decode


class _Named(msgspec.Struct):
    model: _Name = ""
    dataset: _Name = ""


def decode_losses(value: bytes | None) -> list[Loss]:
    try:
        rows = _decode(value or b"")
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise DataError("a notice of losses is a list of [name, reason, count, first_ms, last_ms]") from None
    return [
        Loss(name=name, reason=reason, count=count, first_ms=first, last_ms=last)
        for name, reason, count, first, last in rows
    ]


def name_of(headers: Headers, value: bytes | None) -> str:
    """Return the model or dataset of any message that is left out unread, or "" if it has none."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        named = msgspec.json.decode(dict(headers).get("ce_call") or value or b"", type=_Named)
        return named.model or named.dataset
    return ""
