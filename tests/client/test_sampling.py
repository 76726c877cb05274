import json
from hashlib import md5

import numpy as np
import pytest

from inferlog_client import Sample
from tests.client.offline import drops
from tests.client.test_events import Fields

CALLS = 4000


def log_calls(client, calls=CALLS):
    for number in range(calls):
        slow = number % 10 == 0
        request = {"user": f"u{number}"}
        client.log_inference("m", request, {}, id=number, eval_duration_us=2000 if slow else 10)


def ids(lines):
    return [line["event_id"] for line in lines]


def test_the_decision_is_the_published_formula(new_client):
    client = new_client(sampling={"m": Sample(2.5, salt="2026")})
    log_calls(client)
    expected = [n for n in range(CALLS) if int(md5(b"2026:%d" % n).hexdigest()[:8], 16) < 0.025 * 2**32]
    lines = client.lines()
    assert ids(lines) == expected and {line["sample_pct"] for line in lines} == {2.5}
    assert client.stats().sampled_out == CALLS - len(expected)


@pytest.mark.parametrize(
    ("key", "request_of"),
    [
        ("user", lambda n: {"user": f"ü{n}"}),
        ("user", lambda n: {"user": np.int64(n)}),
        ("user", lambda n: {"user": np.str_(n)}),
        ("user", lambda n: {"user": [n, None, n + 0.5, True, {}][n % 5]}),
        ("user", lambda n: {"other": n}),
        ("user", lambda n: json.dumps({"user": 2**70 + n}).encode()),
        ("user", lambda n: "\ufeff" + json.dumps({"user": n, "x": float("nan")})),
        ("a.id", lambda n: {"a": {"id": n}}),
        ("a.id", lambda n: {"a.id": n, "a": {"id": 0}}),
        ("a.id", lambda n: Fields({"id": n})),
        ("a.id", lambda n: bytearray(json.dumps({"a": {"id": n}}).encode())),
    ],
)
def test_client_and_worker_keep_the_same_calls(new_client, key, request_of):
    sampling, everything = new_client(sampling={"*": Sample(30, "s", key)}), new_client()
    for client in (sampling, everything):
        for number in range(200):
            client.log_inference("m", request_of(number), {}, id=f"e{number}", time_ms=0)
    lines = sampling.lines()
    assert lines == everything.lines(sample_pct=30, sample_salt="s", sample_key=key)
    assert 30 < len(lines) < 90


@pytest.mark.parametrize(
    ("ours", "workers", "rates"),
    [
        (Sample(50), {}, {50}),
        (Sample(50), {"sample_pct": 20}, {20}),
        (Sample(20), {"sample_pct": 50}, {20}),
        (Sample(50, key="user"), {"sample_pct": 40, "sample_key": "user"}, {40}),
        (Sample(50, salt="other"), {"sample_pct": 40}, {20}),
        (Sample(50, key="user"), {"sample_pct": 40}, {20}),
        (Sample(50), {"sample_pct": 20, "keep_slower_than_us": 1000}, {20, 50}),
    ],
)
def test_the_line_has_the_rate_that_really_applied(new_client, ours, workers, rates):
    client = new_client(sampling={"m": ours})
    log_calls(client)
    found = [line["sample_pct"] for line in client.lines(**workers)]
    assert set(found) == rates
    # Three standard deviations at 20%.
    assert sum(100 / rate for rate in found) == pytest.approx(CALLS, rel=0.095)


def test_a_model_of_its_own_overrides_the_default_and_examples_are_never_sampled(new_client):
    client = new_client(sampling={"*": Sample(0), "all": Sample(100)})
    client.log_inference("other", {}, {})
    client.log_inference("all", {}, {"y": 1})
    client.log_example("other", [1])
    assert client.line() == {"y": 1} and client.record() and client.stats().sampled_out == 1


def test_a_call_that_is_sampled_out_is_not_read(new_client):
    client = new_client(sampling={"*": Sample(0)})
    client.log_inference("m", object(), object())
    with client.timed("m", object(), log_errors=False) as call:
        call.outputs = object()
    assert call.id and client.stats().sampled_out == 2 and not drops(client)


@pytest.mark.parametrize(
    "wrong", [{"pct": -1}, {"pct": 101}, {"pct": float("nan")}, {"salt": 1}, {"key": ""}, {"key": "$.a"}]
)
def test_a_wrong_sample_is_refused(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        Sample(**{"pct": 1} | wrong)
