"""What commands send arrives once and unchanged, or the command says what did not."""

import json
import random

import httpx
import pytest

from inferlog.pipeline.errors import Stop
from inferlog.pipeline.kafka.send import Message, Upload, send_all
from inferlog.pipeline.settings import Settings
from inferlog_client import Client
from tests.client.proxy import Proxy
from tests.e2e.capture import capture_source, records_on
from tests.e2e.harness import event, example, request, wait_until


def test_a_label_and_its_corrections_share_a_partition_whoever_sends_them(rig):
    rig.create_topic(rig.labels, partitions=7)
    numbers = range(40, 50)
    labels = [{"model": "m", "id": kind(n), "label": n} for n in numbers for kind in (int, str, float)]
    rig.cli("send", "labels", "-", stdin="\n".join(map(json.dumps, labels)))
    (file := rig.folder / "labels.csv").write_text("id,label\n" + "".join(f"{n}.0,{n}\n" for n in numbers))
    rig.cli("send", "labels", file, "--model", "m")
    with Client(rig.address, labels_topic=rig.labels) as client:
        for label in labels:
            client.log_label(**label)
    with capture_source(rig, "collect") as collector:
        assert httpx.post(f"{collector.url}/labels", json=labels, timeout=30).status_code == 200
    found = [(json.loads(record.value)["label"], record.partition) for record in records_on(rig, rig.labels)]
    assert len(found) >= 80 and sorted(number for number, _ in set(found)) == list(numbers)


def test_partition_timestamp_key_and_headers_are_kept(rig):
    headers = [("a", b"1"), ("empty", None)]
    messages = [Message("", b"%d" % n, b"k", n % 2, 1_769_900_000_000 - n, headers) for n in range(4)]
    assert send_all(Settings(broker=rig.address), rig.events, messages) == 4
    found = [Message("", r.value, r.key, r.partition, r.timestamp, list(r.headers)) for r in records_on(rig)]
    assert sorted(found) == messages


def test_each_record_that_is_too_large_is_named_and_the_others_keep_their_order(rig):
    rig.create_topic(topic := rig.events + "-small", configs={"max.message.bytes": "20000"})
    large = {7: 30_000, 100: 300_000, 101: 25_000}
    halves = [request(n, b"k", random.Random(n).randbytes(large.get(n, 500))) for n in range(200)]
    messages = [Message(f"n{n}", one.value, one.key, headers=one.headers) for n, one in enumerate(halves)]
    with pytest.raises(Stop, match="sent 197 records, but not n7, n100, n101: too large"):
        send_all(Settings(broker=rig.address), topic, messages)
    kept = [one.value for n, one in enumerate(halves) if n not in large]
    assert [record.value for record in records_on(rig, topic)] == kept


def test_lost_acknowledgements_double_nothing(rig):
    with Proxy(rig.address) as proxy:
        proxy.replies_to_lose = 2
        proxy.listen()
        values = [b"%04d" % n for n in range(3000)]
        assert send_all(Settings(broker=proxy.address), rig.events, (Message("", v) for v in values)) == 3000
    assert not proxy.replies_to_lose and sorted(record.value for record in records_on(rig)) == values


def test_a_command_gives_up_rather_than_send_again_on_a_new_connection(rig):
    with Proxy(rig.address) as proxy, pytest.raises(Stop, match="failed after at least 0 records"):
        proxy.replies_to_lose = 10**6
        proxy.listen()
        with Upload(Settings(broker=proxy.address), rig.events) as upload:
            upload.put(Message("", b"once"))
            wait_until(lambda: records_on(rig))
            upload._sender._give_up_seconds = 0.01
    assert [record.value for record in records_on(rig)] == [b"once"]


def test_a_refusal_is_an_error_with_its_cause(rig):
    rig.create_topic(topic := rig.events + "-compacted", configs={"cleanup.policy": "compact"})
    with pytest.raises(Stop, match="INVALID_RECORD"):
        send_all(Settings(broker=rig.address), topic, [Message("", b"no key")])


def test_a_file_that_is_sent_twice_counts_once_unless_its_lines_have_no_id(rig, tmp_path):
    lines = [event(0), event(1, time_ms=1_769_900_000_000), event(2, id=None), b"broken"]
    (events := tmp_path / "events.jsonl").write_bytes(b"\n".join([*lines, *map(event, range(3, 600))]))
    (examples := tmp_path / "examples.jsonl").write_bytes(example(0))
    for again in ([], [], ["--again"]):
        rig.cli("send", "examples", examples, *again)
    for _ in range(2):
        rig.cli("send", "events", events)
    rig.drain()
    rows = rig.cli("query", rig.store, "SELECT request.n AS n FROM ctr ORDER BY n", "--format", "csv").stdout
    assert list(map(int, rows.split()[1:])) == [0, 1, 2, *range(2, 600)] and len(rig.records()) == 2
