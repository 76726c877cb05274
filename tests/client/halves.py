"""Reads the halves that a capture source has queued, with the worker's reader, while Kafka is away."""

from inferlog.schemas.messages.half import decode_half, is_half
from tests.e2e.harness import wait_until


def queued(senders, topic="inference-events"):
    """Does the sending thread's job, which it can't begin without a connection."""
    outbox, halves = senders.get(topic).outbox, []
    for _, batch in outbox.take([0], 1, 2**40):
        for record in batch.messages:
            assert is_half(record.headers)
            halves.append(decode_half(record.headers, record.value))
            assert halves[-1].key == record.key
        outbox.settle(batch)
    return halves


def calls(senders, count):
    """Waits for that many pairs of request and response."""
    wait_until(lambda: senders.stats().queued >= 2 * count, seconds=10)
    halves = queued(senders)
    responses = {half.key: half for half in halves if half.is_response}
    pairs = [(half, responses[half.key]) for half in halves if not half.is_response]
    assert len(pairs) == len(responses) == count == len(halves) / 2
    return pairs
