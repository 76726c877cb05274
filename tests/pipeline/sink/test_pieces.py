"""A record that was too large for the topic is stored once, whatever happens between its pieces."""

import hashlib
import json
import random
from collections import Counter

import pytest

from inferlog.agents import waiting
from inferlog.client import pieces
from inferlog.client.halves import Keyed
from inferlog.client.stamps import sender_id, stamp_header
from inferlog.pipeline.admin.verify import Audit
from tests.e2e.harness import event, request, response
from tests.pipeline.sink.running import HookedStore, Killed, contents, killing_from
from tests.pipeline.sink.test_pairing import START_MS, calls, lines, log_of, paired, run, verified

LONG_AFTER = START_MS + 2 * waiting.FOLLOWED_MS


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "MAX_WHOLE_BYTES", 100)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 100)


def cut(message, number=None, sender="s"):
    """The records of one attempt to send a message. With a number, it has that stamp."""
    message = message if isinstance(message, Keyed) else Keyed(None, message, [])
    stamps = [] if number is None else [stamp_header(sender_id(sender), number)]
    return [Keyed(*one) for one in pieces.cut(message.key, message.value, [*message.headers, *stamps])]


def large(number):
    return request(number, body=json.dumps({"n": number, "text": "x" * 250}).encode())


def picture(number):
    return b"\x89PNG\r\n\x1a\n" + bytes([number]) * 250


def test_a_request_a_response_and_an_event_come_whole(tmp_path):
    answer = response(1, body=json.dumps({"y": 1, "text": "y" * 500}).encode())
    records = log_of(*cut(large(1)), *cut(event(0, request={"text": "z" * 250})), *cut(answer))
    run(tmp_path, records)
    [line], [other] = lines(tmp_path), lines(tmp_path, "logs/ctr")
    assert (line["request"]["text"], line["outputs"]["text"], other["text"]) == (
        "x" * 250,
        "y" * 500,
        "z" * 250,
    )
    report = verified(tmp_path)
    assert (report.records_read, report.written, report.waiting) == (len(records), 3, 0)


def test_a_resend_is_one_repeat_and_an_attempt_that_broke_off_is_none(tmp_path):
    broken_off, answer = cut(large(1), 1)[:2], cut(response(1), 2)
    run(tmp_path, log_of(*broken_off, *cut(large(1), 1), *cut(large(1), 1), *answer), caught_up_ms=LONG_AFTER)
    report = verified(tmp_path)
    assert calls(tmp_path) == paired(1) and (report.repeated, report.rejected, report.waiting) == (1, 0, 0)


def test_where_a_piece_is_lost_a_body_is_its_hash_and_an_event_a_dead_letter(tmp_path):
    run(tmp_path, log_of(*cut(large(1))[1:], response(1), *cut(event(0, request={"text": "z" * 250}))[1:]))
    [line], [letter], body = lines(tmp_path), lines(tmp_path, "dead-letters"), large(1).value
    assert line["request"] == {"input": {"bytes": len(body), "sha256": hashlib.sha256(body).hexdigest()}}
    assert "pieces were lost" in letter["detail"] and verified(tmp_path).waiting == 0


def test_pieces_that_kafka_deleted_while_they_waited_are_on_record(tmp_path):
    records = log_of(*cut(large(1)), response(1))
    run(tmp_path, records[:2])
    run(tmp_path, records[1:])
    [problem] = Audit(HookedStore(tmp_path), range(2**62), True, lambda _: None).run().problems
    assert problem.kind == "expired" and "sha256" in lines(tmp_path)[0]["request"]["input"]


@pytest.mark.parametrize(
    "contents_header", [b"", b"a 1 1 b", b"a 1025 9 " + b"0" * 64, b"a 2 999999999999 " + b"0" * 64]
)
def test_a_wrong_header_is_refused_at_once(tmp_path, contents_header):
    wrong = [(pieces.PIECES, contents_header)]
    run(tmp_path, log_of(Keyed(None, b"", wrong), Keyed(b"k1", b"", [*request(1).headers, *wrong])))
    details = [letter["detail"] for letter in lines(tmp_path, "dead-letters")]
    assert [("limit" in one or "header" in one) for one in details] == [True, True]


def interleaved(rng, senders):
    """Each sender's records stay in their order."""
    turns = [number for number, records in enumerate(senders) for _ in records]
    rng.shuffle(turns)
    left = list(map(iter, senders))
    return [next(left[number]) for number in turns]


@pytest.mark.parametrize("first", [0, 30])
def test_kills_resends_and_rebalances_at_any_step_give_each_call_one_line_and_one_file(tmp_path, first):
    kills = 0
    for seed in range(first, first + 30):
        rng, root, senders = random.Random(seed), tmp_path / str(seed), []
        for sender in range(3):
            numbers = 2 * sender, 2 * sender + 1
            messages = [one for n in numbers for one in (request(n, body=picture(n)), response(n))]
            senders.append([])
            for stamp, message in enumerate(messages, 1):
                for length in rng.choice([[9], [9], [2, 9], [9, 9], [9, 1]]):
                    senders[-1] += cut(message, stamp, str(sender))[:length]
        records = log_of(*interleaved(rng, senders))
        for end in sorted(rng.choices(range(len(records) + 1), k=5)):
            kill, limits = killing_from(rng.randrange(60)), {"max_records": rng.randint(1, 4)}
            try:
                run(root, records[:end], kill, size=rng.randint(1, 5), logs=limits)
            except Killed:
                kills += 1
        run(root, records, caught_up_ms=LONG_AFTER)
        files, found = contents(root, "files"), lines(root)
        assert Counter(line["outputs"]["y"] for line in found) == Counter(range(6)), seed
        named = {
            str(root / line["request"]["input"]["path"]): picture(line["outputs"]["y"]) for line in found
        }
        assert named == files, seed
        assert (verified(root).rejected, verified(root).waiting) == (0, 0), seed
    assert kills > 20
