import hashlib
import hmac
import json
from random import Random

import pydantic
import pytest

from inferlog.agents.logs.redaction import Redactor
from inferlog.agents.logs.settings import ModelSettings
from tests.agents.logs.running import TIMESTAMP, event, outcome, packed, run


def digest(text, key=b"key"):
    return hmac.new(key, text.encode(), hashlib.sha256).hexdigest()


def redacted(request, **settings):
    [line] = outcome(event(request=request), **settings).lines
    assert line.pop("timestamp") == TIMESTAMP
    return line


@pytest.mark.parametrize(
    ("path", "before", "after"),
    [
        ("a", {"a": 1}, {}),
        ("a", {"ab": 1, "A": 2, "b": {"a": 3}}, {"ab": 1, "b": {"a": 3}}),
        ("a.b", {"a": {"b": {"c": 1}, "c": 2}}, {"a": {"c": 2}}),
        ("a.b", {"a": [{"b": 1}, [{"b": 2, "c": 3}], 4, None]}, {"a": [{}, [{"c": 3}], 4, None]}),
        ("a.b.c", {"a.b.c": 1, "a.b": {"c": 2}, "a": {"b.c": 3}}, {"a.b": {}, "a": {}}),
        ("User.E_mail", {"USER": {"e-Mail": 1, "email": 2}}, {"USER": {"email": 2}}),
        ("größe", {"instances": [{"GRÖSSE": 1, "Größe": 2}]}, {"instances": [{}]}),
        ("a.b", {"a": "b"}, {"a": "b"}),
        ("a.b", '{"\\u0061": {"\\u0062": 1}}', {"a": {}}),
    ],
)
def test_drop(path, before, after):
    assert redacted(before, drop_fields=[path]) == after


def test_a_repeated_key_hides_nothing():
    value = event(request='{"a": {"b": "secret"}, "a": 1, "c": "secret", "c": 2}')
    [text] = outcome(value, drop_fields=["a.b", "c"]).texts
    assert b"secret" not in text


def test_hmac():
    request = {"a": "é", "b": ["é", 42, "42", None], "c": [{"d": {"x": [1, 2]}}], "e": "kept"}
    assert redacted(request, hmac_fields=["a", "b", "c.d"]) == {
        "a": digest("é"),
        "b": [digest("é"), digest("42"), digest("42"), None],
        "c": [{"d": digest('{"x":[1,2]}')}],
        "e": "kept",
    }
    assert redacted({"a": "é"}, hmac_fields=["a"], key=b"other") == {"a": digest("é", b"other")}


def test_drop_wins_over_hmac():
    assert redacted({"a": 1}, hmac_fields=["a"], drop_fields=["a"]) == {}


def test_other_values_keep_their_spelling():
    [text] = outcome(event(request='{"a": 1.50, "b": {"c": 1E3, "d": 0}}'), drop_fields=["b.d"]).texts
    assert text.startswith(b'{"a":1.50,"b":{"c":1E3},')


@pytest.mark.parametrize(("names", "left"), [(["text"], {"n"}), (["*"], set())])
def test_drop_outputs(names, left):
    listed = [{"name": name, "shape": [1], "datatype": "BYTES", "data": ["x"]} for name in ("text", "n")]
    for outputs in ({"text": "x", "n": 1}, listed):
        [line] = outcome(event(request={"text": 0}, outputs=outputs), drop_outputs=names).lines
        assert line.keys() == {"text", "timestamp"} | left


@pytest.mark.parametrize("path", ["", "$.user", "items[0].email", "items[].email", "*.email"])
def test_a_path_in_another_syntax_is_refused(path):
    with pytest.raises(pydantic.ValidationError, match="field names joined by dots"):
        ModelSettings(drop_fields=[path])


def test_no_reason_for_a_rejection_quotes_the_event():
    """`shape` prints these details even with redaction on."""
    rng, values = Random(2), []
    secrets = ["SECRET", {"SECRET": "SECRET"}, ["SECRET", ["SECRET"]], '{"SECRET": SECRET}', 7654321.5]
    for _ in range(1000):
        tensor = packed([1], "int8")
        listed = {"name": "y", "shape": [1], "datatype": "INT8", "data": [1]}
        fields = {
            "request": {},
            "outputs": rng.choice([{"y": tensor}, [listed]]),
            "time_ms": 1,
            "batch_size": 1,
        }
        target = rng.choice([fields, tensor, listed])
        target[rng.choice(list(target))] = rng.choice(secrets)
        values.append(event(**fields))
    rejects = json.dumps(sorted(set(run(values, drop_fields=["a"], layout="rows").rejects)))
    assert rejects.count("bad_event") > 10 and "SECRET" not in rejects and "7654321" not in rejects


FLAT_KEYS = ["a", "b", "c", "a.b", "é", "timestamp"] * 4 + [
    "batch_size",
    "data",
    "name",
    "shape",
    "instances",
]
FLAT_VALUES = ["x", "", "null", "é", 'a"b', "\n", 0, -1.5, True] * 2 + [
    None,
    [1],
    {"b": 1},
    [{"a": 1}],
    '{"b":1}',
]
FLAT_EXTRAS = [
    {"batch_size": 1},
    {"route": "/p?a=1"},
    {"error": "x is bad"},
    {"tags": {"a": 1}},
    {"id": None},
]


def flat_event(rng):
    """Its request can have a key twice, and in another spelling."""
    style = rng.choice([{}, {"indent": 1}, {"ensure_ascii": False}])
    members = [{rng.choice(FLAT_KEYS): rng.choice(FLAT_VALUES)} for _ in range(rng.randint(0, 5))]
    request = "{" + ",".join(json.dumps(one, **style)[1:-1] for one in members) + "}"
    request = request.replace('"a"', '"\\u0061"', rng.randint(0, 1))
    fields = {"id": 1} | (rng.choice(FLAT_EXTRAS) if rng.random() < 0.4 else {})
    return event(request="HERE", outputs={"a": [[1]]}, **fields).replace(b'"HERE"', request.encode())


@pytest.mark.parametrize("layout", ["mly", "envelope"])
@pytest.mark.parametrize("seed", range(6))
def test_the_fast_path_redacts_as_the_walk_does(seed, layout, monkeypatch):
    rng, paths = Random(seed), ["a", "b", "a.b", "é", "request.c", "timestamp", "batch_size", "data"]
    rules = {"layout": layout, "drop_fields": rng.sample(paths, 2), "hmac_fields": rng.sample(paths, 3)}
    values = [flat_event(rng) for _ in range(600)]
    taken, redact_top_level = [], Redactor.redact_top_level
    monkeypatch.setattr(
        Redactor, "redact_top_level", lambda *given: taken.append(redact_top_level(*given)) or taken[-1]
    )
    results = [run(values, **rules)]
    assert sum(bool(members and matches) for members, matches in taken) > 30
    monkeypatch.setattr(Redactor, "redact_top_level", lambda *_: (None, []))
    results.append(run(values, **rules))
    fast, plain = (([run for _, run in one.runs], one.rejects, one.counts, one.matches) for one in results)
    assert fast == plain
