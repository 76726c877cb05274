"""The internals of aiokafka that the wire builds on. Fetching itself is tested end to end."""

import pytest
from aiokafka import TopicPartition
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.legacy_records import LegacyRecordBatchBuilder

from inferlog.pipeline.errors import Stop
from inferlog.pipeline.kafka.records import committed_batches


def batch(legacy=False):
    builder = (
        LegacyRecordBatchBuilder(1, 0, 2**20)
        if legacy
        else DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 2**20)
    )
    for offset in range(5):
        builder.append(offset, 1000 + offset, b"k", b"v%d" % offset, [])
    return bytes(builder.build())


def read(data, start):
    fetched = committed_batches(TopicPartition("t", 0), data, [], start)
    return fetched.end, [record for records, _ in fetched.slices() for record in records]


@pytest.mark.parametrize("legacy", [False, True])
def test_a_fetch_that_begins_inside_a_batch_and_ends_in_a_cut_one(legacy):
    end, records = read(batch(legacy) + batch(legacy)[:20], 3)
    assert end == 5
    assert [(r.offset, r.timestamp, r.key, r.value, list(r.headers)) for r in records] == [
        (3, 1003, b"k", b"v3", []),
        (4, 1004, b"k", b"v4", []),
    ]


@pytest.mark.parametrize("legacy", [False, True])
def test_a_damaged_batch_is_never_written(legacy):
    assert len(read(batch(legacy) * 3, 0)[1]) == 15
    with pytest.raises(Stop, match="damaged data for t/0"):
        read(batch(legacy) * 2 + batch(legacy).replace(b"v4", b"v9"), 0)
