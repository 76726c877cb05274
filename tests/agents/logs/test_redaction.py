import hashlib
import hmac
import json
from random import Random

import pydantic
import pytest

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
        ("a", {"ab": 1, "A": 2, "b": {"a": 3}}, {"ab": 1, "A": 2, "b": {"a": 3}}),
        ("a.b", {"a": {"b": {"c": 1}, "c": 2}}, {"a": {"c": 2}}),
        ("a.b", {"a": [{"b": 1}, [{"b": 2, "c": 3}], 4, None]}, {"a": [{}, [{"c": 3}], 4, None]}),
        ("a.b.c", {"a.b.c": 1, "a.b": {"c": 2}, "a": {"b.c": 3}}, {"a.b": {}, "a": {}}),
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
