"""The spool, with the tests playing Kafka and the deaths of its owners."""

import errno
import json
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import tracemalloc
from collections import defaultdict

import pytest

from inferlog.schemas.messages.half import decode_half
from inferlog_client import backlog
from inferlog_client.backlog import Backlog
from inferlog_client.recording import Recorder
from inferlog_client.spooling import ANY_PARTITION, BY_KEY, SpoolingOutbox
from inferlog_client.stamps import LOSSES, STAMP
from tests.client.halves import calls
from tests.client.offline import drops, take
from tests.e2e.harness import wait_until


class Topic:
    """Keeps what a worker would: the records whose number is above their sender's last on the partition."""

    def __init__(self):
        self.partitions, self.values, self.losses, self._latest = 2, [], [], defaultdict(bytes)

    def send(self, outbox, arrives=lambda: True, is_confirmed=lambda: True, down=()):
        led = [number for number in range(self.partitions) if number not in down]
        for one in outbox.with_adopted():
            for partition, batch in list(one.take(led, led, self.partitions, 2000)):
                has_arrived = arrives()
                for record in batch.records * has_arrived:
                    self._append(partition, record)
                one.settle(batch) if has_arrived and is_confirmed() else one.give_back(batch)

    def drain(self, outbox):
        outbox.adopt()
        while outbox.settled < outbox.accepted or len(outbox.with_adopted()) > 1:
            self.send(outbox)
            outbox.tend()

    def _append(self, partition, record):
        headers = dict(record.headers)
        if (stamp := headers[STAMP]) > self._latest[partition, stamp[:16]]:
            self._latest[partition, stamp[:16]] = stamp
            if LOSSES in headers:
                self.losses += [tuple(row[:3]) for row in json.loads(record.value)]
            else:
                self.values.append(int(record.value))


def new_outbox(folder, max_bytes=2**30, max_memory=2**20):
    return SpoolingOutbox(Backlog(str(folder / "topic"), max_bytes, max_memory), max_memory)


def put(outbox, *numbers):
    return [outbox.put("m", [(None, b"%100d" % number, [])]) for number in numbers]


def kill(outbox):
    for one in (outbox, *outbox._adopted):
        if one.backlog.spool:
            one.backlog.spool.unlock()


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("seed", range(40))
def test_each_message_is_stored_once_through_kills_lost_answers_and_changes_of_the_topic(
    tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(backlog, "_SEGMENT_BYTES", 3000)
    rng, topic, count, down = random.Random(seed), Topic(), 0, ()
    outboxes = [new_outbox(tmp_path, max_memory=rng.choice([500, 2**20])) for _ in range(2)]
    for _ in range(150):
        outbox, draw = rng.choice(outboxes), rng.random()
        if draw < 0.35:
            for size in rng.choices([1, 2], k=rng.randrange(8)):
                messages = [(b"%d" % count, b"%900d" % (count + half), []) for half in range(size)]
                assert outbox.put("m", messages, rng.choice([ANY_PARTITION, BY_KEY]))
                count += size
        elif draw < 0.7:
            topic.send(outbox, lambda: rng.random() < 0.8, lambda: rng.random() < 0.6, down)
        elif draw < 0.85:
            outbox.tend()
        elif draw < 0.92:
            topic.partitions, down = topic.partitions + rng.randrange(2), rng.choice([(), (0,), (1,)])
        else:
            kill(outbox) if rng.random() < 0.7 else outbox.abandon()
            outboxes[outboxes.index(outbox)] = new_outbox(tmp_path)
    for outbox in outboxes:
        kill(outbox)
    topic.drain(last := new_outbox(tmp_path))
    last.abandon()
    assert sorted(topic.values) == list(range(count)) and not topic.losses and not files(tmp_path)


@pytest.mark.parametrize("damage", ["cut", "zeros", "flipped", "state"])
def test_a_torn_end_costs_only_its_message_and_other_damage_is_on_record(tmp_path, damage):
    put(outbox := new_outbox(tmp_path), *range(10))
    kill(outbox)
    [segment] = tmp_path.rglob("*.log")
    data = segment.read_bytes()
    changed = {"cut": data[:-5], "zeros": data + bytes(999), "flipped": data[:200] + b"!" + data[201:]}
    segment.write_bytes(changed.get(damage, data))
    if damage == "state":
        (segment.parent / "state").unlink()
    (topic := Topic()).drain(new_outbox(tmp_path))
    assert set(range(10)) - set(topic.values) == {"cut": {9}, "flipped": {1}}.get(damage, set())
    assert topic.losses == [("", "damaged", 1)] * (damage == "flipped") and not files(tmp_path)


def test_a_spool_that_is_deleted_under_its_owner_is_a_loss_on_record(tmp_path):
    put(outbox := new_outbox(tmp_path), *range(10))
    for path in files(tmp_path):
        path.unlink()
    (topic := Topic()).drain(outbox)
    topic.drain(outbox)
    assert topic.losses == [("", "damaged", 10)] and outbox.stats().queued == 0


@pytest.mark.parametrize("which", [0, 2, -1])
@pytest.mark.parametrize("damage", ["deleted", "emptied", "halved", "zeros"])
def test_what_a_dead_senders_files_lack_is_counted_exactly(tmp_path, monkeypatch, damage, which):
    monkeypatch.setattr(backlog, "_SEGMENT_BYTES", 1000)
    put(outbox := new_outbox(tmp_path), *range(38))
    outbox.tend()
    kill(outbox)
    segment = sorted(tmp_path.rglob("*.log"))[which]
    half = segment.read_bytes()[:450]
    segment.write_bytes({"halved": half, "zeros": half.ljust(segment.stat().st_size, b"\0")}.get(damage, b""))
    if damage == "deleted":
        segment.unlink()
    topic, outbox = Topic(), new_outbox(tmp_path)
    outbox.adopt()
    for _ in range(2):
        topic.send(outbox)
        outbox.tend()
    kill(outbox)  # the count outlasts a second owner too
    topic.drain(new_outbox(tmp_path))
    assert topic.losses == [("", "damaged", 38 - len(topic.values))] and not files(tmp_path)


@pytest.mark.parametrize("deleted", ["topic", "*.log", "state"])
def test_a_sender_goes_on_in_new_files_when_its_own_are_deleted(tmp_path, deleted):
    put(outbox := new_outbox(tmp_path), *range(10))
    [path] = tmp_path.rglob(deleted)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    outbox.tend()
    put(outbox, *range(10, 20))
    (other := new_outbox(tmp_path)).adopt()
    assert len(other.with_adopted()) == 1
    kill(outbox)
    (topic := Topic()).drain(other)
    lost = 0 if deleted == "state" else 10
    assert sorted(topic.values) == list(range(lost, 20))
    assert topic.losses == [("", "damaged", lost)] * bool(lost)


def test_senders_share_the_limit_and_what_they_drop_outlives_them(tmp_path):
    first, second = new_outbox(tmp_path, 3000), new_outbox(tmp_path, 3000)
    kept = put(first, *range(15))
    second.tend()
    for start in (15, 25):
        kept += put(second, *range(start, start + 10))
        second.tend()
    kill(first), kill(second)
    (topic := Topic()).drain(new_outbox(tmp_path))
    assert sorted(topic.values) == list(range(sum(kept))) and 15 < sum(kept) < 25
    assert sum(count for name, _, count in topic.losses if name == "m") == 35 - sum(kept)


def test_on_a_full_disk_messages_wait_in_memory_and_a_kill_is_on_record(tmp_path, monkeypatch):
    def fail(descriptor, data):
        os.write(descriptor, data[:7])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    put(outbox := new_outbox(tmp_path, max_memory=1000), 0)
    with monkeypatch.context() as patch:
        patch.setattr(backlog, "write_all", fail)
        kept = sum(put(outbox, *range(1, 21)))
    assert "No space left" in outbox.disk_trouble
    kill(outbox)
    (topic := Topic()).drain(new_outbox(tmp_path))
    assert topic.values == [0] and sorted(topic.losses) == [
        ("", "unsent", kept),
        ("m", "queue_full", 20 - kept),
    ]


def test_with_no_usable_folder_calls_are_served_and_drops_are_told(new_client, tmp_path, caplog):
    (tmp_path / "file").touch()
    client = new_client(spool=tmp_path / "file" / "spool", max_queue_bytes=2000)
    for number in range(50):
        client.log_inference("m", {}, {}, id=number)
    client.log_inference("other", {"a": object()}, {})
    wait_until(lambda: "can't write the spool" in caplog.text)
    client.flush(0)
    records, kept = take(client._senders, notices=True), 50 - drops(client)["queue_full"]
    lost = defaultdict(int)
    for name, reason, count, *_ in (row for one in records[kept:] for row in json.loads(one.value)):
        lost[name, reason] += count
    assert kept > 5 and lost == {("m", "queue_full"): 50 - kept, ("other", "invalid"): 1}


def test_files_are_private_and_go_once_kafka_has_them(new_client, tmp_path):
    client = new_client(spool=(root := tmp_path / "spool"))
    client.log_inference("m", {"a": "planted"}, {})
    assert {stat.S_IMODE(path.stat().st_mode) for path in (root, *root.rglob("*"))} == {0o700, 0o600}
    assert client.take()
    wait_until(lambda: not list(root.rglob("*.log")))
    assert client.close(0) and not files(root)


def test_only_a_sender_for_the_same_brokers_and_topic_adopts(new_client, nowhere):
    def adopts(client):
        return [len(sender.outbox.with_adopted()) > 1 for sender in client._senders._ours()] == [True]

    (first := new_client()).log_inference("m", {}, {})
    assert not adopts(new_client())
    first.close(0)
    assert not adopts(new_client(events_topic="other"))
    assert not adopts(type(first)(f"{nowhere},{nowhere}")) and adopts(new_client())


FORKS = """
import os, signal, sys
from inferlog_client import Client, spooling
spooling._MAX_ADOPTED = 0  # or else the child would race with the test for its parent's spool
client = Client(sys.argv[1], spool=sys.argv[2])
client.log_inference("m", {}, {}, id="parent")
if os.fork():
    os.kill(os.getpid(), signal.SIGKILL)
client.log_inference("m", {}, {}, id="child")
print(os.getpid(), flush=True)
signal.pause()
"""


def test_a_dead_parents_spool_is_adopted_while_its_child_lives(new_client, nowhere, tmp_path):
    def adopted():
        left = outbox.with_adopted()[1:]
        batches = [(one, batch) for one in left for _, batch in one.take([0], [0], 1, 2**20)]
        for one, batch in batches:
            one.settle(batch)
        return [json.loads(record.value)["id"] for _, batch in batches for record in batch.records]

    with subprocess.Popen([sys.executable, "-c", FORKS, nowhere, tmp_path], stdout=subprocess.PIPE) as parent:
        child = int(parent.stdout.readline())
        try:
            parent.wait()
            outbox = new_client(spool=tmp_path)._senders.get("inference-events").outbox
            assert adopted() == ["parent"] and not adopted()
        finally:
            os.kill(child, signal.SIGKILL)
    assert wait_until(adopted) == ["child"]


@pytest.mark.parametrize("is_early", [True, False])
def test_a_call_outlasts_a_kill_as_soon_as_its_caller_has_the_answer(new_client, is_early):
    """A server may answer before the upload ends, and may keep a stream open after its last event."""
    senders = new_client()._senders
    recorder = Recorder(senders, "inference-events", 2**18, lambda _: None, model="m", service="s")
    recording = recorder.begin("POST", "/", {})
    recording.request_data(b"{}")
    if not is_early:
        recording.request_ended()
    recording.response_began(200, {b"content-type": b"text/event-stream"})
    recording.response_data(b"data: [DONE]\n\n")
    (sender := senders.get("inference-events")).stop()
    sender._thread.join()
    kill(sender.outbox)
    [left] = new_client()._senders.get("inference-events").outbox.with_adopted()[1:]
    [(_, batch)] = left.take([0], [0], 1, 2**20)
    request, response = (decode_half(record.headers, record.value) for record in batch.records)
    assert (request.cut_off, response.body, response.error) == (is_early, b"data: [DONE]\n\n", None)


@pytest.mark.parametrize("has_disk", [True, False])
def test_bodies_of_any_number_of_calls_stay_in_bounded_memory(new_client, tmp_path, has_disk):
    senders = new_client(max_queue_bytes=2**20, spool=has_disk and tmp_path)._senders
    recorder = Recorder(senders, "inference-events", 2**18, lambda _: None, model="m", service="s")
    recordings, body = (
        [recorder.begin("POST", "/", {}) for _ in range(50)],
        random.Random(0).randbytes(200_000),
    )
    tracemalloc.start()
    for start in range(0, len(body), 10_000):
        for recording in recordings:
            recording.request_data(body[start : start + 10_000])
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    for recording in recordings:
        recording.request_ended()
        recording.response_began(204, {})
    assert held < 3 * 2**20 and recorder.room.used == 0 and not list(tmp_path.rglob("*.body"))
    requests = [request for request, _ in calls(senders, senders.stats().queued // 2)]
    assert all(request.body == body or request.size == len(body) for request in requests)
    assert ([request.body for request in requests] == [body] * 50) == has_disk
