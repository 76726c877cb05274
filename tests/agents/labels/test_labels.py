import gzip
import json

import pytest

from inferlog.agents.labels.labels import LabelChecker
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
        '"id":"a","label":1,"time_ms":1769860800',
        '"id":"a","label":1,"time_ms":"2026-01-31T12:00:00"',
        '"id":"a","label":' + "[" * 500 + "]" * 500,
        '"id":"a","label":"' + "x" * 2**20 + '"',
    ],
    ids=lambda members: members[:50],
)
def test_a_bad_label_is_a_dead_letter(members):
    sink = stored(b'{"model":"m",%b}' % members.encode(), b"")
    assert sink.rejects == ["bad_label", "no_data"] and not sink.output.getvalue()
