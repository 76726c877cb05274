"""Calls captured from real servers give the rows that were sent and answered."""

import base64
import json
from pathlib import Path
from random import Random

import numpy as np
import pytest
from jsonschema import Draft202012Validator

from inferlog.agents.logs.settings import ModelSettings
from inferlog.agents.logs.shaping import LogShaper
from tests.agents.logs.running import Captured, run_call, shape_call, strict
from tests.agents.logs.test_limits import mutate

ROOT = Path(__file__).parents[3]
CASES = [
    json.loads(line)
    for path in sorted((ROOT / "tests/vectors/wire").glob("*.jsonl"))
    for line in path.read_text().splitlines()
]
ENVELOPE = Draft202012Validator(json.loads((ROOT / "docs/schemas/envelope.schema.json").read_text()))
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['server']}/{case['case']}")


def body(text, headers):
    headers = {name.lower(): value for name, value in dict(headers).items()}
    return Captured(base64.b64decode(text), headers.get("content-type"), headers.get("content-encoding"))


def halves(case):
    if "messages" not in case:
        return [body(case[f"{side}_b64"], case[f"{side}_headers"]) for side in ("request", "response")]
    found = [None, None]
    for message in case["messages"]:
        kind = message.get("role") or message.get("topic") or dict(message["headers"])["Ce-Type"]
        found[kind.endswith(("response", "output"))] = body(message["value_b64"], message["headers"])
    return found


def lines_of(case, **settings):
    # BentoML's body is a method's arguments, and only the user knows which has rows.
    if case["server"] == "bentoml":
        arguments = json.loads(halves(case)[0].data)
        settings["rows_from"] = next((key for key, one in arguments.items() if type(one) is list), None)
    fields = {"http_status": case.get("status"), "cut_off": bool(case.get("truncated"))}
    return shape_call(*halves(case), settings, **fields)


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(comparable, value))
    if value in ("NaN", "Infinity", "-Infinity"):
        value = None
    return (type(value), np.float32(value)) if isinstance(value, float) else (type(value), value)


def column(lines, side, name):
    rows = [line[side].get("person", line[side]) for line in lines]
    values = [row.get("content" if name == "output_text" else name) for row in rows]
    return [[call["function"] for call in calls] for calls in values] if name == "tool_calls" else values


def test_all_cases_are_there():
    assert len(CASES) == 136


@each_case
def test_rows(case):
    expect, lines = case["expect"], lines_of(case)
    request, response = halves(case)
    for line in lines:
        ENVELOPE.validate(line)
    assert [line["row"] for line in lines] == list(range(expect["rows"] or 1))
    for side, columns in (("request", expect["inputs"]), ("outputs", expect["outputs"])):
        for name, values in columns.items() if request or side == "outputs" else ():
            assert comparable(column(lines, side, name)) == comparable(values), name
    failed = expect.get("error") or expect.get("abandoned") or not (request and response)
    assert all(("error" in line) == bool(failed) for line in lines)
    if expect.get("error"):
        assert all(line["outputs"] == {} for line in lines)
    for name, value in expect.get("params", {}).items():
        assert all(line["request"].get("params", line["request"])[name] == value for line in lines)
    for name in ("prompt_tokens", "completion_tokens") if expect.get("usage") else ():
        assert sum(line["outputs"].get(name, 0) for line in lines) == (expect["usage"].get(name) or 0)
    if "choices" in expect:
        assert [one["content"] for one in lines[0]["outputs"]["choices"]] == [
            one["content"] for one in expect["choices"]
        ]


@each_case
@pytest.mark.parametrize("layout", ["envelope", "mly", "rows"])
def test_every_field_can_be_dropped_by_its_name(case, layout):
    inputs, outputs = list(filter(None, case["expect"]["inputs"])), list(case["expect"]["outputs"])
    rules = {"drop_fields": inputs + [f"person.{name}" for name in inputs]}
    rules["drop_outputs"] = ["content" if name == "output_text" else name for name in outputs]
    before = lines_of(case, layout=layout)
    after = json.dumps(lines_of(case, layout=layout, **rules))
    for name in inputs + outputs:
        if name.isdigit():
            assert f'"{name}"' not in after and "5.625" not in after
        elif name not in ("output", "inputs"):
            assert f'"{name}":' not in after and f'"name": "{name}",' not in after, (name, before)


@pytest.mark.parametrize("layout", ["envelope", "mly", "rows"])
def test_a_damaged_body_gives_lines_or_an_error_of_ours(layout):
    rng, kept = Random(layout), 0
    calls = [both for both in map(halves, CASES) if all(both) and sum(len(one.data) for one in both) < 4000]
    rules = {"drop_fields": ["x", "**.content"], "hmac_fields": ["age", "outputs.label"], "scrub": ["email"]}
    shapers = [LogShaper({"*": ModelSettings(layout=layout, **own)}, b"key") for own in ({}, rules)]
    for _ in range(1000):
        both, at = list(rng.choice(calls)), rng.randrange(2)
        both[at] = both[at]._replace(data=mutate(rng, both[at].data))
        sink = run_call(*both, agent=rng.choice(shapers), cut_off=rng.random() < 0.1)
        assert not any(detail.startswith("unexpected") for _, detail in sink.rejects)
        kept += not sink.rejects and all(strict(text.replace(b"9" * 4000, b"9")) for text in sink.texts)
    assert kept > 800
