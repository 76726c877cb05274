"""Puts the two halves of a captured call together. Events pass straight through.

A record that came in pieces gets its value here. They wait until then, so that a commit names them all.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec

from inferlog.agents.contract import SLICE_BYTES, KafkaRecord
from inferlog.agents.logs.output import Output
from inferlog.agents.record import PlainRecord
from inferlog.agents.waiting import Held
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.dead_letter import is_replayed
from inferlog.schemas.journal.commit_pb2 import Loss
from inferlog.schemas.messages.event import Event
from inferlog.schemas.messages.half import Half, decode_half
from inferlog.schemas.messages.pieces import Contents, contents_of, without_contents

# Takes a request, its response and the offset of the first. It returns True if it has logged the call.
ShortCut = Callable[[Half, Half, int, Output], bool]


class Halves(msgspec.Struct, gc=False):
    """What has come of a captured call. A half is None if the wait for it is over."""

    model: str
    request: Half | None
    response: Half | None
    records: list[KafkaRecord]  # in the order of their offsets


def whole(
    records: Iterable[tuple[KafkaRecord, Event | Halves | None]], output: Output
) -> Iterator[tuple[KafkaRecord, Event | Halves | None]]:
    """Pass records on, and give each event that came in pieces its value."""
    for record, message in records:
        if found := record if message or record.value else _whole_event(record, output):
            yield found, message


def overdue(records: Sequence[KafkaRecord], output: Output) -> Iterator[tuple[KafkaRecord, Halves]]:
    """Yield the halves whose wait is over after the records that were taken, until the slice is full."""
    sink = output.sink
    if output.taken and (output.halves_read or sink.waiting):
        sink.waiting.advance(records[output.taken - 1].timestamp)
    while sink.waiting.has_ending and output.size <= SLICE_BYTES and sink.clock() <= sink.deadline:
        if halves := _ended(output, sink.waiting.next_ending()):
            yield halves.records[0], halves


def meet(record: KafkaRecord, output: Output, short_cut: ShortCut) -> Halves | None:
    """Return the call that this half completes, unless `short_cut` logs it. Else it waits, or is rejected."""
    output.halves_read += 1
    try:
        new = Held(record, half := decode_half(record.headers, record.value))
        if not half.body:
            contents_of(record.headers)  # so that a wrong header is refused before the wait
    except DataError as error:
        output.reject([record], "", error)
        return None
    if (held := output.sink.waiting.pair(new)) is None:
        return None
    other = held.half
    if half.body and other.body and not (half.is_piece or other.is_piece):
        request, response = (other, half) if half.is_response else (half, other)
        _take_body_id(request, response)
        if short_cut(request, response, held.record.offset, output):
            return None
    return _ended(output, held, new)


def _take_body_id(request: Half, response: Half) -> None:
    if request.body_id is not None and request.body_id == response.body_id:
        request.id = request.body_id


def _ended(output: Output, first: Held, second: Held | None = None) -> Halves | None:
    """Return the call of one or two halves. A health check is no call, and is counted as sampled out."""
    if first.half.is_piece:  # of an attempt to send that broke off
        output.pieces += 1
        return None
    for held in (first, second):
        if held and not held.record.value:
            _fill_in(held, output)
    one, other = first.half, second.half if second else None
    request, response = (other, one) if one.is_response else (one, other)
    records = [first.record, second.record] if second else [first.record]
    if request and request.is_probe:
        output.sample_out(request.model, len(records))
        return None
    if other is None and one.is_followed:
        _lose(output, first)
        return None
    if request and response:
        _take_body_id(request, response)
    return Halves((request or one).model, request, response, records)


def _whole_event(record: KafkaRecord, output: Output) -> KafkaRecord | None:
    """Return an event's record with the value that came in pieces, or reject it and return None."""
    try:
        contents = contents_of(record.headers)
        if found := _joined(record, contents, output) if contents else record:
            return found
        raise DataError("some of its pieces were lost before they were read")
    except DataError as error:
        output.reject([record], "", error)
        return None


def _fill_in(held: Held, output: Output) -> None:
    """Give a half the body that came in pieces, or its size and checksum if some were lost."""
    if contents := contents_of(held.record.headers):
        if record := _joined(held.record, contents, output):
            held.record, held.half.body = record, record.value or b""
        else:
            held.half.size, held.half.sha256 = contents.size, contents.sha256


def _joined(record: KafkaRecord, contents: Contents, output: Output) -> PlainRecord | None:
    pieces = [held.record for held in map(output.sink.waiting.take_piece, contents.piece_ids) if held]
    output.pieces += len(pieces)
    if (value := contents.joined([piece.value for piece in pieces])) is None:
        return None
    output.size += len(value)
    headers, offsets = without_contents(record.headers), [piece.offset for piece in pieces]
    return PlainRecord(record.offset, record.timestamp, value, record.key, headers, offsets)


def _lose(output: Output, held: Held) -> None:
    """Record a call whose other half we lost. A line with an error would blame the model."""
    half = held.half
    missing = "request" if half.is_response else "response"
    output.reject([held.record], half.model, DataError(f"its {missing} was lost before it was read"))
    if not is_replayed(held.record.headers):
        ms = half.time_ms
        output.sink.lose(Loss(name=half.model, count=1, first_ms=ms, last_ms=ms, reason="half_missing"))
