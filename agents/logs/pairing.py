"""Puts the two halves of a captured call together. Events pass straight through."""

from collections.abc import Iterator, Sequence

import msgspec

from inferlog.agents.contract import SLICE_BYTES, KafkaRecord
from inferlog.agents.logs.output import Output
from inferlog.agents.waiting import Held
from inferlog.schemas.errors import DataError
from inferlog.schemas.messages.half import Half, decode_half, is_half


class Halves(msgspec.Struct, gc=False):
    """What has come of a captured call. A half is None if the wait for it is over."""

    model: str
    request: Half | None
    response: Half | None
    records: list[KafkaRecord]  # in the order of their offsets


def paired(records: Sequence[KafkaRecord], output: Output) -> Iterator[tuple[KafkaRecord, Halves | None]]:
    """Yield each event, and each captured call that has ended, until the slice has used its time or memory.

    A captured call comes with its first record. A half whose other half has not come waits in the sink.
    """
    sink = output.sink
    waiting, clock, deadline = sink.waiting, sink.clock, sink.deadline
    for record in records:
        if output.taken and (output.size > SLICE_BYTES or clock() > deadline):
            break
        output.taken += 1
        if not (record.headers and is_half(record.headers)):
            yield record, None
            continue
        output.halves_read += 1
        try:
            new = Held(record, decode_half(record.headers, record.value))
        except DataError as error:
            output.reject([record], "", error)
            continue
        if (other := waiting.pair(new)) is new:
            output.halves[new.half.model, "repeated"] += 1
        elif other and (halves := _ended(output, other, new)):
            yield other.record, halves
    if output.taken and (output.halves_read or waiting):
        waiting.advance(records[output.taken - 1].timestamp)
    while waiting.has_ending and output.size <= SLICE_BYTES and clock() <= deadline:
        if halves := _ended(output, waiting.next_ending()):
            yield halves.records[0], halves


def _ended(output: Output, first: Held, second: Held | None = None) -> Halves | None:
    """Return the call of one or two halves. A health check is no call, and is counted as sampled out."""
    one, other = first.half, second.half if second else None
    request, response = (other, one) if one.is_response else (one, other)
    records = [first.record, second.record] if second else [first.record]
    if request and request.is_probe:
        output.sample_out(request.model, len(records))
        return None
    return Halves((request or one).model, request, response, records)
