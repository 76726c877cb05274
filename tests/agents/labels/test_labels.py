import gzip
import json

import pytest

from inferlog.agents.labels.labels import LabelChecker
from inferlog.agents.logs.settings import ModelSettings
from inferlog.schemas.messages.label import decode_labels
from tests.client.offline import parse, run_agent


def stored(*values):
    return run_agent(LabelChecker({}), list(values))


def test_a_label_becomes_one_line_that_can_be_sent_again():
    message = {
        "model": "m",
        "id": 42.0,
        "label": {"a": [1]},
        "row": "2",
        "time_ms": "1970-01-01T01:00:01+01:00",
    }
    (line,) = parse(stored(json.dumps(message, indent=2).encode()))
    assert line == message | {"id": "42", "row": 2, "time_ms": 1000, "kafka_ms": 0, "offset": 0}
    assert parse(stored(json.dumps(line).encode())) == [line]
    assert parse(stored(gzip.compress(json.dumps(line).encode()))) == [line]


@pytest.mark.parametrize("time", [1793491200, 1793491200.0, "1793491200", 1793491200000, "2026-11-01T00:00Z"])
def test_a_time_in_seconds_means_the_same_from_kafka_and_over_http(time):
    message = json.dumps({"model": "m", "id": "a", "label": 1, "time_ms": time}).encode()
    assert parse(stored(message))[0]["time_ms"] == decode_labels(message)[0].time_ms == 1793491200000


@pytest.mark.parametrize(
    "members",
    [
        '"id":"a"',
        '"label":1',
        '"id":"","label":1',
        '"id":1.5,"label":1',
        '"id":true,"label":1',
        '"id":"a","label":NaN',
        '"id":"a","label":"\\ud83d"',
        '"id":"a","label":1,"row":-1',
        '"id":"a","label":1,"time_ms":1769860800000000',
        '"id":"a","label":1,"time_ms":"2026-01-31T12:00:00"',
        '"id":"a","label":' + "[" * 500 + "]" * 500,
        '"id":"a","label":"' + "x" * 2**20 + '"',
    ],
    ids=lambda members: members[:50],
)
def test_a_bad_label_is_a_dead_letter(members):
    sink = stored(b'{"model":"m",%b}' % members.encode(), b"")
    assert sink.rejects == ["bad_label", "no_data"] and not sink.output.getvalue()


@pytest.mark.parametrize(
    ("label", "left"),
    [
        ("write to jo@example.org", "write to [email]"),
        (["a", {"note": "jo@example.org", "SSN": 1, "age": 2}], ["a", {"note": "[email]", "age": 2}]),
        (None, None),
        (0.5, 0.5),
    ],
)
def test_a_models_rules_reach_its_labels(label, left):
    rules = {"*": ModelSettings(scrub=["email"]), "m": ModelSettings(drop_fields=["**.ssn", "age", "label"])}
    sink = run_agent(LabelChecker(rules), [json.dumps({"model": "M", "id": "a", "label": label}).encode()])
    assert parse(sink)[0]["label"] == left
