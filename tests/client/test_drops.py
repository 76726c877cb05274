"""Nothing reaches the caller; what is lost is counted and warned of."""

import logging
import socket
import threading
import tracemalloc

import numpy as np
import pytest

from inferlog_client import Client
from inferlog_client.backlog import Backlog
from inferlog_client.sender import SenderLog
from inferlog_client.spooling import SpoolingOutbox
from tests.client.offline import drops
from tests.e2e.harness import wait_until

SECRET = "planted-secret"


class Broken:
    def __array__(self, dtype=None, copy=None):
        raise RuntimeError(SECRET)

    def __str__(self):
        raise RuntimeError(SECRET)


CYCLE = {"secret": SECRET}
CYCLE["self"] = CYCLE


def warnings(caplog, word):
    return [record.getMessage() for record in caplog.records if word in record.getMessage()]


@pytest.mark.parametrize("value", [object(), Broken(), CYCLE, np.array([1j])], ids=type)
def test_a_value_with_no_json_form_is_counted_and_never_quoted(client, caplog, value):
    caplog.set_level(logging.DEBUG)
    client.log_inference("m", {"a": value, "b": SECRET}, {})
    client.log_inference("m", {}, {"y": value})
    client.log_example("d", value)
    with client.timed("m", {"a": value}):
        pass
    with client.timed("m", {}) as call:
        call.outputs = {"y": value}
    assert drops(client) == {"invalid": 5}
    client.close(0)
    assert warnings(caplog, "as invalid") and SECRET not in caplog.text


def test_no_argument_makes_a_call_raise(client):
    calls = 0
    for bad in (None, object(), Broken(), CYCLE, [], [{}], b"\xff", "\ud800", -(2**70), float("nan"), Client):
        for name in ("model", "request", "outputs", "id", "batch_size", "time_ms", "eval_duration_us"):
            client.log_inference(**{"model": "m", "request": {}, "outputs": {}, name: bad})
        for name in ("dataset", "features", "label", "id", "split", "provenance"):
            client.log_example(**{"dataset": "d", "features": [1], name: bad})
        with client.timed(bad, bad, id=bad, batch_size=bad) as call:
            call.outputs = bad
        calls += 14
    assert client.stats().queued + drops(client)["invalid"] == calls


def test_with_no_spool_the_queue_is_bounded_in_real_memory(new_client):
    client = new_client(max_queue_bytes=200_000, spool=False)
    client.log_inference("m", {}, {})
    wait_until(lambda: client._senders.get("inference-events").log.cause)
    tracemalloc.start()
    for number in range(3000):
        client.log_inference("m", {"n": number}, {})
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    stats = client.stats()
    assert 199_000 < stats.queued_bytes <= 201_000 and held < 300_000
    assert drops(client) == {"queue_full": 3001 - stats.queued}
    # The oldest are kept, the other topic has room of its own, and room comes back.
    client.log_example("d", [1])
    assert [line["n"] for line in client.lines()[1:]] == list(range(stats.queued - 1))
    # The sending thread may queue a notice of the drops at any time, and that must be taken too.
    wait_until(lambda: not (client.take() or client._senders.get("inference-events").outbox.backlog.segments))
    client.log_inference("m", {}, {})
    assert client.stats().queued == 2


def test_a_message_over_the_limit_is_dropped(new_client):
    client = new_client(max_message_bytes=1000)
    client.log_inference("m", {"a": ""}, {})
    room = 1000 - len(client.take()[0])
    client.log_inference("m", {"a": "x" * room}, {})
    client.log_inference("m", {"a": "x" * (room + 1)}, {})
    assert list(map(len, client.take())) == [1000] and drops(client) == {"too_large": 1}


def test_a_huge_array_is_refused_before_it_is_copied(client):
    huge, body = np.zeros(2**24, np.float32), bytes(2**26)
    tracemalloc.start()
    for request in (huge, {"a": huge}, body):
        client.log_inference("m", request, {})
    client.log_inference("m", {}, huge)
    client.log_example("d", huge)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert drops(client) == {"too_large": 5} and peak < 2**22


def test_counts_add_up_across_threads(new_client):
    client = new_client(max_spool_bytes=500_000)
    start = threading.Barrier(8)

    def work():
        start.wait()
        for _ in range(1000):
            client.log_inference("m", {}, {})

    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(client.take())) + drops(client)["queue_full"] == 8000


def test_calls_return_while_the_broker_accepts_and_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = Client(f"127.0.0.1:{silent.getsockname()[1]}")
        client.log_inference("m", {}, {})
        silent.settimeout(30)
        with silent.accept()[0] as connection:
            assert connection.recv(4)
            client.log_inference("m", {}, {})
            assert client.stats().queued == 2 and not client.flush(0.01) and not client.close(0)
    assert client.stats().queued == 2 and not drops(client)


def test_an_outage_is_one_warning_with_its_cause_and_none_from_aiokafka(client, caplog, nowhere, monkeypatch):
    tries, report = [], SenderLog.report_trouble
    monkeypatch.setattr(SenderLog, "report_trouble", lambda *given: tries.append(report(*given)))
    caplog.set_level(logging.DEBUG, "aiokafka")
    client.log_inference("m", {}, {})
    wait_until(lambda: len(tries) >= 3)
    [warning] = caplog.records
    assert warning.name == "inferlog_client" and nowhere in warning.getMessage()
    logging.getLogger("aiokafka").warning("the server's own producer")
    assert len(caplog.records) == 2


def test_drops_are_warned_of_once_a_minute_for_each_reason_and_none_is_left_out(caplog):
    now, outbox = 0, SpoolingOutbox(Backlog(None, 100, 100), 100)
    log = SenderLog("t", outbox, lambda: now)
    for now in range(130):
        outbox.put("m", [(None, bytes(100), [])])
        if now == 30:
            outbox.drop("m", "invalid", "why")
        log.report_drops()
    log.report_drops(final=True)
    assert [int(text.split()[1]) for text in warnings(caplog, "queue_full")] == [1, 60, 60, 9]
    assert warnings(caplog, "invalid") == ["dropped 1 message(s) for t as invalid: why"]


def test_a_flood_of_drops_is_warned_of_while_the_client_runs(new_client, caplog):
    client = new_client(max_spool_bytes=1000)
    for _ in range(2000):
        client.log_inference("m", {}, {})
    wait_until(lambda: warnings(caplog, "queue_full"))
    assert len(warnings(caplog, "queue_full")) == 1


def test_close_counts_what_is_left_and_ends_its_threads(new_client, caplog):
    client = new_client(spool=False)
    before = set(threading.enumerate())
    client.log_inference("m", {}, {})
    ours = set(threading.enumerate()) - before
    assert not client.close(0)
    for _ in range(50):
        client.log_inference("m", {}, {})
        client.log_example("d", [1])
    assert drops(client) == {"unsent": 1, "closed": 100} and client.stats().queued == 0
    assert len(warnings(caplog, "as unsent")) == 1 and len(warnings(caplog, "as closed")) == 2
    assert ours and wait_until(lambda: set(threading.enumerate()) <= before)


def test_a_client_that_was_never_used_has_no_thread(client):
    before = set(threading.enumerate())
    assert client.flush(0) and client.close(0) and set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    "wrong",
    [
        *[{"broker": text} for text in ("", "kafka://a:1", "a:port", "a:70000", "a:1,", "a:1 b:1", ["a:1"])],
        {"events_topic": "a b"},
        {"max_queue_bytes": 0},
        {"spool": ""},
        {"max_message_bytes": 2**30},
        {"compression": "brotli"},
        {"tls": "ca.pem"},
        {"username": "name"},
        {"password": SECRET.encode(), "username": "name"},
        {"sasl_mechanism": "GSSAPI"},
        {"sampling": {"m": 10}},
    ],
)
def test_wrong_settings_are_refused_at_once(nowhere, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong)).removeprefix("events_")) as refusal:
        Client(**{"broker": nowhere} | wrong)
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize("broker", ["kafka", "kafka_1.example:9092, [::1]:9093"])
def test_forms_of_an_address(broker):
    # Nothing is looked up or connected to before the first message.
    assert Client(broker).close(0)
