"""Whatever the sender does with its batches, each message settles once, in the order of its key."""

import random

import pytest

from inferlog_client.halves import partition_of
from inferlog_client.outbox import Outbox, Record


@pytest.mark.parametrize("seed", range(30))
def test_messages_keep_their_order_and_a_flush_waits_for_all_earlier_ones(seed):
    rng, outbox = random.Random(seed), Outbox()
    partitions, in_flight, sent = rng.randint(1, 4), {}, []

    def key_of(number):
        return b"%d" % (number % 5) if number % 3 else None

    while outbox.accepted < 300 or outbox.settled < outbox.accepted:
        for number in range(outbox.accepted, min(outbox.accepted + rng.randrange(9), 300)):
            value, key = b"%d" % number, key_of(number)
            outbox.add(Record(key, value))
        idle = [number for number in range(partitions) if number not in in_flight and rng.random() < 0.7]
        in_flight |= outbox.take(idle, idle, partitions, rng.choice([100, 1500, 10_000]))
        for partition in [number for number in in_flight if rng.random() < 0.6]:
            batch = in_flight.pop(partition)
            if rng.random() < 0.3:
                outbox.give_back(batch)
                continue
            for record in batch.records:
                sent.append(int(record.value))
                key = key_of(sent[-1])
                assert not key or partition_of(key, partitions) == partition
            outbox.settle(batch)
        assert set(sent) >= set(range(outbox.settled))
    assert sorted(sent) == list(range(300)) and outbox.memory == 0
    for key in {key_of(number) for number in sent} - {None}:
        own = [number for number in sent if key_of(number) == key]
        assert own == sorted(own)


def test_a_batch_for_a_partition_that_is_gone_goes_to_another():
    outbox = Outbox()
    key = next(key for key in (b"a", b"b", b"c", b"d") if partition_of(key, 2))
    outbox.add(Record(key, b"v"))
    [(_, batch)] = outbox.take([0, 1], [0, 1], 2, 1000)
    assert not list(outbox.take([0], [0], 1, 1000))
    outbox.give_back(batch)
    assert not list(outbox.take([0], [0], 1, 1000))  # our count of partitions may be out of date
    assert [(partition, one.records) for partition, one in outbox.take([0], [0], 1, 1000, True)] == [
        (0, batch.records)
    ]
