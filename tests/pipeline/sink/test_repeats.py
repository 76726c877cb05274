"""What is sent twice is stored once, through any change of owner, and what only looks alike stays."""

import json
import random
from collections import Counter

import pytest

from inferlog.agents.record import PlainRecord
from inferlog.client.halves import Keyed
from inferlog.client.stamps import LOSSES, ONCE, stamp_header
from inferlog.pipeline.admin.verify import Audit
from inferlog.pipeline.sink.repeats import Repeats
from inferlog.schemas.journal.commit_pb2 import Commit
from inferlog.schemas.messages.pieces import PIECE
from tests.e2e.harness import event, request, response
from tests.pipeline.sink.running import HookedStore, Killed, killing_from, numbers
from tests.pipeline.sink.test_pairing import (
    START_MS,
    calls,
    commits,
    log_of,
    paired,
    run,
    verified,
)


def stamped(value, *stamp, more=()):
    return Keyed(None, value, [*more, stamp_header(*stamp)])


@pytest.mark.parametrize("seed", range(15))
def test_resends_are_stored_once_through_kills_at_any_step(tmp_path, seed):
    rng, entries, confirmed = random.Random(seed), [], [0, 0, 0]
    while min(confirmed) < 12:
        sender = rng.randrange(3)
        batch = range(confirmed[sender], min(confirmed[sender] + rng.randint(1, 4), 12))
        entries += [stamped(event(100 * sender + number), sender, 7 * number) for number in batch]
        confirmed[sender] += len(batch) * (rng.random() < 0.6)
    records = log_of(*entries)
    for end in sorted(rng.choices(range(len(records)), k=6)):
        kill = killing_from(rng.randrange(90))
        try:
            run(
                tmp_path, records[:end], kill, size=rng.randint(1, 9), logs={"max_records": rng.randint(1, 9)}
            )
        except Killed:
            continue
    run(tmp_path, records)
    assert numbers(tmp_path) == [100 * sender + number for sender in range(3) for number in range(12)]
    assert verified(tmp_path).repeated == len(records) - 36
    assert {counts.name for commit in commits(tmp_path) for counts in commit.counts} == {"ctr"}


def test_equal_events_stay_two_unless_their_stamp_or_digest_is_equal(tmp_path):
    once = Keyed(None, event(3), [(ONCE, b"a")])
    replayed = stamped(event(2), 1, 1, more=[("inferlog-replay", b"0/0")])
    garbled = Keyed(None, event(4), [("inferlog-stamp", b"\xff")])
    entries = event(0), event(0), stamped(event(1), 1, 1), stamped(event(1), 1, 2), stamped(event(1), 2, 1)
    run(tmp_path, log_of(*entries, replayed, once, once, garbled))
    assert numbers(tmp_path) == [0, 0, 1, 1, 1, 2, 3, 4]


def test_a_half_that_comes_again_after_its_call_has_ended_is_known_to_the_next_owner(tmp_path):
    records = log_of(request(1), response(1), (event(0), 100), (response(1), 200), (request(1), 250))
    records += [PlainRecord(5, START_MS + 900_000, event(1))]
    for end in (2, 3, 4, 6):
        run(tmp_path, records[:end])
    report = verified(tmp_path)
    assert calls(tmp_path) == paired(1) and (report.repeated, report.waiting) == (2, 0)
    assert [commit.recent_offsets for commit in commits(tmp_path)] == [2, 3, 4, 0]


def test_an_intakes_copies_are_known_for_ever_but_offsets_that_kafka_gave_anew_are_not(tmp_path):
    def copy(number, offset, source_ms):
        return stamped(event(number), 1, offset, source_ms)

    first = [copy(0, 0, 15), copy(1, 1, 17), copy(2, 2, 16)]
    a_year_on = stamped(event(3), 2, 0), 86_400 * 300
    records = log_of(*first, a_year_on, *first, copy(4, 2, 256), copy(5, 3, 255))
    for end in (4, 9):
        run(tmp_path, records[:end])
    assert numbers(tmp_path) == [0, 1, 2, 3, 4, 5]


def test_senders_come_and_go_by_the_thousand_and_commits_stay_small(tmp_path):
    records = log_of(*((stamped(event(number), number, 0), 30 * number) for number in range(3000)))
    for end in (1500, 3000):
        run(tmp_path, records[:end])
    senders = commits(tmp_path)[-1].senders
    assert [one.id for one in senders] == list(range(3000 - 256, 3000))
    assert sum(one.ByteSize() for one in senders) < 5000


def test_a_notice_of_losses_is_on_record_once(tmp_path):
    def notice(number, value):
        return stamped(value, 1, number, more=[(LOSSES, b"1")])

    rows = json.dumps([["churn", "queue_full", 7, START_MS, START_MS + 1000]]).encode()
    run(tmp_path, log_of(notice(1, rows), notice(1, rows), event(0), notice(2, rows), notice(3, b"[[1]]")))
    report = Audit(HookedStore(tmp_path), range(2**62), True, lambda _: None).run()
    assert (report.lost, report.repeated, report.rejected, report.ok) == (14, 1, 1, False)
    assert Counter(problem.kind for problem in report.problems) == {"lost": 1}
    assert "14 of 'churn' never reached Kafka, from 2026-01-31T22:53:20" in report.problems[0].detail


@pytest.mark.parametrize("seed", range(10))
def test_a_scan_of_many_records_stops_where_one_of_each_does(seed):
    """Only a record that follows another of its sender in one scan takes the fast path."""
    rng, records = random.Random(seed), []
    others = [(ONCE, b"a"), (ONCE, b"b"), (LOSSES, b"1"), ("inferlog-replay", b"0/0"), PIECE, ("a", b"b")]
    for offset in range(600):
        sender = offset // 20 % 3 if rng.random() < 0.95 else 3
        stamp = stamp_header(sender, max(offset - rng.choice([0] * 20 + [1, 2, 70]), 0), rng.random() < 0.03)
        headers = [*rng.sample(others, rng.choice([0] * 8 + [1, 2])), stamp]
        records.append(PlainRecord(offset, START_MS, b"1", None, headers[:: rng.choice([1] * 20 + [-1])]))

    def stops(most):
        repeats, at, found = Repeats(Commit(), 1000), 0, []
        while at < len(records):
            repeats.remember(scan := repeats.scan(records[at : at + most]), START_MS)
            found += [] if scan.size else [(at, repeats.is_new_notice(records[at]))]
            at += scan.size or 1
        repeats.complete(commit := Commit())
        return found, sorted((one.id, one.number, one.source_ms) for one in commit.senders)

    assert stops(100) == stops(1) and 20 < len(stops(1)[0]) < 300
