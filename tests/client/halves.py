"""Reads the halves that a capture source has queued, with the worker's reader, while Kafka is away."""

from inferlog.schemas.messages.half import decode_half, is_half
from tests.client.offline import take
from tests.e2e.harness import wait_until


def queued(senders, topic="inference-events"):
    records = take(senders, topic)
    halves = [decode_half(record.headers, record.value) for record in records]
    assert all(
        is_half(one.headers) and half.key == one.key for one, half in zip(records, halves, strict=True)
    )
    return halves


def calls(senders, count):
    """Waits for that many pairs of request and response."""
    wait_until(lambda: senders.stats().queued >= 2 * count, seconds=10)
    halves = queued(senders)
    responses = {half.key: half for half in halves if half.is_response}
    pairs = [(half, responses[half.key]) for half in halves if not half.is_response]
    assert len(pairs) == len(responses) == count == len(halves) / 2
    return pairs
