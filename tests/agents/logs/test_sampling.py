import hashlib
import math
from random import Random

import pytest

from tests.agents.logs.running import event, rejection, run


def drawn(key, pct, salt=""):
    return int(hashlib.md5(f"{salt}:{key}".encode()).hexdigest()[:8], 16) < pct / 100 * 2**32


def kept(values, **settings):
    return [line["n"] for line in run(values, **settings).lines]


def weight(lines):
    """The estimated number of calls, and its standard error."""
    weights = [100 / line.get("sample_pct", 100) for line in lines]
    return sum(weights), math.sqrt(sum(one * (one - 1) for one in weights))


EVENTS = [event(id=f"é{n}" if n % 2 else n, request={"n": n}) for n in range(2000)]


@pytest.mark.parametrize("pct", [0, 0.5, 10, 99.9, 99.9999999999, 100])
def test_the_formula(pct):
    sink = run(EVENTS, sample_pct=pct, sample_salt="sél")
    expected = [n for n in range(2000) if drawn(f"é{n}" if n % 2 else n, pct, "sél")]
    assert [line["n"] for line in sink.lines] == expected
    assert sink.counts["sampled_out"] == 2000 - len(expected)
    assert all(line.get("sample_pct") == (pct if pct < 100 else None) for line in sink.lines)


def test_a_small_sample_lies_inside_a_larger_one():
    assert set() < set(kept(EVENTS, sample_pct=1)) < set(kept(EVENTS, sample_pct=10))


def test_without_an_id_the_key_is_the_records_place():
    values = [event(request={"n": n}) for n in range(200)]
    assert kept(values, sample_pct=30) == [n for n in range(200) if drawn(f"events/3/{n}", 30)]


def test_a_replayed_record_keeps_its_first_place():
    for n in range(50):
        headers = [("other", None), ("inferlog-replay", b"1/%d" % n), ("inferlog-replay", b"1/999")]
        sink = run([event()], first_offset=5000, headers=headers, sample_pct=50)
        assert len(sink.lines) == drawn(f"events/1/{n}", 50)


def test_a_users_calls_stay_together():
    values = [event(id=n, request={"n": n, "user": {"id": f"u{n % 40}"}}) for n in range(400)]
    expected = [n for n in range(400) if drawn(f"u{n % 40}", 25)]
    assert kept(values, sample_pct=25, sample_key="user.id") == expected
    assert kept(values, sample_pct=25, sample_key="user.id", hmac_fields=["user.id"]) == expected


@pytest.mark.parametrize("user", [None, 1.5, True, ["u", "v"], {}])
def test_the_id_stands_in_for_a_key_that_is_no_string_or_integer(user):
    values = [event(id=n, request={"n": n, "user": user}) for n in range(100)]
    assert kept(values, sample_pct=25, sample_key="user") == [n for n in range(100) if drawn(n, 25)]


@pytest.mark.parametrize(
    ("fields", "is_kept"),
    [
        ({"eval_duration_us": 501}, True),
        ({"eval_duration_us": 500}, False),
        ({"request": {"tier": "gold"}}, True),
        ({"request": '{"tier": "gold"}'}, True),
        ({"request": {"tier": ["free", "gold"]}}, True),
        ({"request": {"tier": "golden"}}, False),
        ({"request": {"flags": {"debug": True}}}, True),
        ({"request": {"flags": {"debug": 1}}}, False),
    ],
)
def test_keep_rules(fields, is_kept):
    rules = {"keep_slower_than_us": 500, "keep_when": {"tier": ["gold"], "flags.debug": [True]}}
    lines = run([event(**fields)], sample_pct=0, **rules).lines
    assert ["sample_pct" in line for line in lines] == [False] * is_kept


def test_an_event_that_is_sampled_out_is_not_shaped():
    value = event(outputs={"y": [[1], [2]]})
    assert rejection(value).startswith("missing_batch_size")
    assert run([value], sample_pct=0).counts == {"sampled_out": 1}


def test_weights_estimate_totals_without_bias():
    rng = Random(5)
    calls = [(int(rng.expovariate(1 / 100)), rng.random() < 0.1) for _ in range(30_000)]
    values = [
        event(id=n, eval_duration_us=duration, request={"gold": gold})
        for n, (duration, gold) in enumerate(calls)
    ]
    lines = run(values, sample_pct=10, keep_slower_than_us=200, keep_when={"gold": [True]}).lines
    for low, high in [(0, 10**6), (0, 50), (150, 250)]:
        estimate, error = weight(line for line in lines if low <= line["eval_duration"] < high)
        true = sum(low <= duration < high for duration, _ in calls)
        assert abs(estimate - true) < 3 * error < 0.15 * true
    assert weight(line for line in lines if line["gold"]) == (sum(gold for _, gold in calls), 0)
    assert len(lines) * 10 > 2 * len(calls)  # one weight for all lines would be far off


@pytest.mark.parametrize(
    ("stated", "pct", "rate"),
    [
        ({"sample_salt": ""}, 10, 10),
        ({"sample_salt": ""}, 50, 20),
        ({"sample_salt": "other"}, 50, 10),
        ({"sample_salt": "", "sample_key": "user"}, 50, 10),
        ({}, 50, 10),  # drawn in the producer's own way
        ({}, 100, 20),
    ],
)
def test_a_producers_sample_and_the_workers_combine(stated, pct, rate):
    salt, prefix = stated.get("sample_salt", "unknown"), "u" * ("sample_key" in stated)
    values = [
        event(id=n, request={"user": f"u{n}"}, sample_pct=20, **stated)
        for n in range(10_000)
        if drawn(f"{prefix}{n}", 20, salt)
    ]
    lines = run(values, sample_pct=pct).lines
    assert {line["sample_pct"] for line in lines} == {rate}
    estimate, error = weight(lines)
    assert abs(estimate - 10_000) < 3 * error
