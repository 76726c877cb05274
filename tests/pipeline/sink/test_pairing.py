"""Every half ends once, whatever happens between it and its other half."""

import asyncio
import json
import random
import time
from collections import Counter
from dataclasses import replace

import pytest

from inferlog.agents import pages, waiting
from inferlog.agents.record import PlainRecord
from inferlog.client.halves import Keyed
from inferlog.pipeline.admin.verify import Audit, commit_problems
from inferlog.schemas.journal.commit import decode_segment
from tests.e2e.harness import event, parse_lines, request, response
from tests.pipeline.sink.running import (
    HookedStore,
    Killed,
    assigned,
    contents,
    give_records,
    killing_from,
    new_lane,
)

START_MS = 1_769_900_000_000


def log_of(*entries):
    """An entry is a half or an event, alone or with its second."""
    records = []
    for offset, entry in enumerate(entries):
        item, second = entry if type(entry) is tuple else (entry, 0)
        key, value, headers = item if isinstance(item, Keyed) else (None, item, [])
        records.append(PlainRecord(offset, START_MS + 1000 * second, value, key, headers))
    return records


def run(root, records, hook=None, caught_up_ms=0, size=100, **settings):
    async def turn():
        async with assigned(lane) as partition:
            await give_records(partition, records, caught_up_ms, size)

    lane = new_lane(HookedStore(root, hook), **settings)
    asyncio.run(turn())
    assert (lane.budget.open, lane.budget.waiting) == (0, 0)


def lines(root, top="logs/captured"):
    return [line for path, data in contents(root, top).items() for line in parse_lines(path, data)]


def calls(root):
    captured = (line for line in lines(root, "logs") if line.get("model") == "captured")
    return Counter(
        (line["request"].get("n"), line["outputs"].get("y"), line.get("error")) for line in captured
    )


def paired(*numbers):
    return Counter((n, n, None) for n in numbers)


def verified(root, since_ms=0, until_ms=2**62):
    report = Audit(HookedStore(root), range(since_ms, until_ms), True, lambda _: None).run()
    assert not report.problems
    return report


def commits(root):
    found = sorted(contents(root, "_journal").items(), key=lambda item: (len(item[0]), item[0]))
    return [commit for path, data in found for commit in decode_segment(data, path)]


def test_halves_pair_in_either_order_among_events(tmp_path):
    run(tmp_path, log_of(request(1), event(0), response(2), request(2), response(1, status=200), request(3)))
    assert calls(tmp_path) == paired(1, 2) and len(lines(tmp_path, "logs/ctr")) == 1
    report = verified(tmp_path)
    assert (report.records_read, report.written, report.paired, report.waiting) == (6, 5, 4, 1)
    assert [path[-29:-9] for path in contents(tmp_path, "logs/captured")] == ["0" * 20]


def test_commits_have_the_latest_version_and_the_offsets_of_halves_without_their_bytes(tmp_path):
    records = log_of(event(0), request(1, body=b'{"n":1,"s":"secret"}'), event(2), response(1), event(4))
    for end in range(1, 6):
        run(tmp_path, records[:end])
    found = [(commit.format_version, list(commit.waiting)) for commit in commits(tmp_path)]
    assert found == [(3, []), (3, [1]), (3, [1]), (3, []), (3, [])] and calls(tmp_path) == paired(1)
    assert b"secret" not in b"".join(contents(tmp_path, "_journal").values())


def test_a_reused_key_pairs_first_in_first_out_and_a_repeat_is_left_out(tmp_path):
    halves = [request(1, b"k"), request(2, b"k"), request(1, b"k"), response(1, b"k"), response(2, b"k")]
    run(tmp_path, log_of(*halves))
    assert calls(tmp_path) == paired(1, 2) and verified(tmp_path).repeated == 1


def test_calls_that_share_a_key_pair_by_the_ids_in_their_bodies(tmp_path):
    asked, answered = ([side(n, b"k", body_id=f"b{n}") for n in range(4)] for side in (request, response))
    run(tmp_path, log_of(*asked[:3], answered[3], answered[2], answered[0], response(1, b"k"), asked[3]))
    assert calls(tmp_path) == paired(0, 1, 2, 3)
    assert {line["id"] for line in lines(tmp_path)} == {"b0", "c1", "b2", "b3"}


def test_a_half_whose_sender_has_the_other_outlasts_the_timeout_and_never_looks_failed(tmp_path):
    followed = [side(n, is_followed=True) for side, n in ((request, 1), (request, 2), (response, 1))]
    records = log_of(*followed[:2], (event(0), 4000), (followed[2], 5000))
    run(tmp_path, records[:3])
    run(tmp_path, records, caught_up_ms=START_MS + waiting.FOLLOWED_MS)
    [problem] = Audit(HookedStore(tmp_path), range(2**62), True, lambda _: None).run().problems
    assert problem.kind == "lost" and "1 of 'captured'" in problem.detail
    assert calls(tmp_path) == paired(1) and len(lines(tmp_path, "dead-letters")) == 1


def test_a_backlog_goes_by_its_own_clock_and_an_overdue_request_takes_no_later_response(tmp_path):
    records = log_of(
        request(1, b"k"),
        (request(2), 200),
        (response(3, b"k"), 400),
        (request(3, b"k"), 400),
        (response(2), 499),
        (response(4), 500),
    )
    run(tmp_path, records[:2])
    run(tmp_path, records, size=1)
    assert calls(tmp_path) == paired(2, 3) + Counter([(1, None, "no response")])
    run(tmp_path, records, caught_up_ms=START_MS + 799_000)
    assert verified(tmp_path).waiting == 1
    run(tmp_path, records, caught_up_ms=START_MS + 800_000)
    assert calls(tmp_path)[None, 4, "no request"] == 1 and verified(tmp_path).unpaired == 2


def test_a_time_to_come_and_a_replay_end_nothing_early(tmp_path):
    def replayed(half):
        return half._replace(headers=[*half.headers, ("inferlog-replay", b"0/1")])

    now = int(time.time()) - START_MS // 1000 - 1
    records = log_of(
        request(1),
        (event(0), now + 10**6),
        response(1),
        replayed(request(2)),
        (event(1), now),
        replayed(response(2)),
    )
    run(tmp_path, records, size=1)
    assert calls(tmp_path) == paired(1, 2)


def test_halves_that_cannot_be_read_become_letters_together(tmp_path):
    broken = request(1, body=b"\x1f\x8b\x08 no gzip")
    nameless = request(2)._replace(headers=request(2).headers[:3])
    run(tmp_path, log_of(broken, nameless, (response(1), 200)))
    letters = [(letter["offset"], letter.get("other_half")) for letter in lines(tmp_path, "dead-letters")]
    assert letters == [(1, None), (0, 2), (2, 0)] and verified(tmp_path).rejected == 3


def test_a_health_check_is_no_call(tmp_path):
    probe = request(1, body=b"")
    run(tmp_path, log_of(probe._replace(headers=probe.headers[:-1]), response(1)))
    assert not lines(tmp_path) and verified(tmp_path).sampled_out == 2


@pytest.mark.parametrize("has_disk", [True, False])
def test_a_flood_of_requests_stays_in_the_budget_and_waits_on_disk(tmp_path, monkeypatch, has_disk):
    def note(*_):
        held.append(lane.budget.waiting)

    async def turn():
        async with assigned(lane, 0) as one, assigned(lane, 1) as two:
            for partition in (one, two):
                await give_records(partition, records, size=20)

    records = log_of(*(request(n, body=json.dumps({"n": n, "x": "x" * 20_000}).encode()) for n in range(600)))
    records += [replace(one, offset=600 + one.offset) for one in log_of(*map(response, range(600)))]
    monkeypatch.setattr(pages, "MAX_BYTES", pages.MAX_BYTES * has_disk)
    lane, held = new_lane(HookedStore(tmp_path), memory="16MiB"), []
    monkeypatch.setattr(lane.metrics, "processed", note)
    asyncio.run(turn())
    report = verified(tmp_path)
    assert 3 * 2**20 < max(held) < 5 * 2**20 and report.written + report.waiting == 2400
    assert (calls(tmp_path) == paired(*range(600), *range(600))) == has_disk
    assert ((0, None, "no response") in calls(tmp_path)) != has_disk and calls(tmp_path)[599, 599, None] == 2


def test_past_their_count_the_oldest_end(tmp_path, monkeypatch):
    monkeypatch.setattr(waiting, "MAX_HALVES", 3)
    run(tmp_path, log_of(*map(request, range(5))))
    assert calls(tmp_path) == Counter([(0, None, "no response"), (1, None, "no response")])


def test_a_half_that_kafka_has_deleted_is_recorded_as_expired(tmp_path):
    records = log_of(request(1), request(2), request(3), event(0), response(3))
    run(tmp_path, records[:4])
    run(tmp_path, records[2:])
    [problem] = Audit(HookedStore(tmp_path), range(2**62), True, lambda _: None).run().problems
    assert problem.kind == "expired" and "offsets 0 to 1" in problem.detail and calls(tmp_path) == paired(3)


def test_verify_misses_no_half(tmp_path):
    records = log_of(request(1), request(2), event(0), response(2))
    for end in (3, 4):
        run(tmp_path, records[:end])
        time.sleep(0.002)
    first, second = commits(tmp_path)
    verified(tmp_path, until_ms=second.committed_ms)
    verified(tmp_path, since_ms=second.committed_ms)
    del second.waiting[:]

    assert [problem.kind for problem in commit_problems("", second, first)] == ["wrong_counts"]


@pytest.mark.parametrize("first", [0, 40])
def test_kills_and_rebalances_at_any_step_give_each_call_one_line(tmp_path, first):
    """Each turn has other limits, sees another part of the log, and may die at any call to the store."""
    kills = 0
    for seed in range(first, first + 40):
        rng, root = random.Random(seed), tmp_path / str(seed)
        entries = [*map(request, range(9)), *map(response, range(1, 10)), event(0), event(1)]
        rng.shuffle(entries)
        records = log_of(*entries)
        for end in sorted(rng.choices(range(len(records) + 1), k=5)):
            kill = killing_from(rng.randrange(60))
            try:
                size, limit = rng.randint(1, 5), rng.randint(1, 4)
                logs = {"max_records": limit, "shared_files": (seed + end) % 3 == 0}
                run(root, records[:end], kill, size=size, logs=logs)
            except Killed:
                kills += 1
        run(root, records, caught_up_ms=START_MS + 300_000)
        assert calls(root) == paired(*range(1, 9)) + Counter(
            [(0, None, "no response"), (None, 9, "no request")]
        )
        assert (verified(root).written, verified(root).waiting) == (20, 0), seed
    assert kills > 30
