"""The fast path writes the bytes that the plain version writes, or leaves the event to it."""

import json
from collections import Counter
from random import Random

import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.workloads import WORKLOADS
from inferlog.agents.logs.fast_path import FastPath
from inferlog.agents.logs.layouts.mly import FastWriter, FastWriters, mly_lines, reshaped, reshaped_text
from inferlog.agents.logs.models import Model
from inferlog.schemas.calls.decoding import call_of_event, event_outcome
from inferlog.schemas.errors import DataError
from inferlog.schemas.messages.event import decode_event
from tests.agents.logs.running import event, packed, run

KEYS = ["q", "y", "y_", "é", "a/b:0", "key_1", "timestamp", "batch_size", "dict_hash", "event_id", 'a"', ""]
KEYS += ["q", "y", "instances", "error"]
NUMBERS = [0, -1, 2**64 - 1, 0.5, -0.0, 1e-7, -2.5e-30, 0.123456789012]
OTHERS = [1e22, None, True, False, "", "a", "],[", " ", "\n", "é", float("nan"), "HUGE", {}, [], [1, 2]]
STYLES = [
    {},
    {"ensure_ascii": False},
    {"indent": 1},
    *({"separators": (s, ":")} for s in (",", ",\n", ",\r")),
]
OUTCOMES = {"http_status": [200, 500], "error": ["", "boom"], "route": ["", "/p"], "tags": [{}, {"a": 1}]}


def plain(one, time_ms, rate):
    """The line and its note, and how many values became null."""
    call = call_of_event(replace(one, outputs=dict(one.outputs)), time_ms, needs_object=True)
    call.sample_pct = rate
    lines = mly_lines(call)
    return (lines.text, *lines.notes), call.request.non_finite + call.outputs.non_finite


def fast_line(writer, one, time_ms, rate):
    went = event_outcome(one) if one.http_status or one.error or one.route or one.tags else None
    return writer.line(one, one.request, one.outputs, time_ms, rate, went)


def random_tensor(rng):
    shape = [rng.choice([0, 1, 1, 1, 2, 3, 40]) for _ in range(rng.choice([0, 1, 2, 2, 2, 2, 3]))]
    shape[2:] = [min(size, 2) for size in shape[2:]]
    if rng.random() < 0.2:
        dtype = rng.choice(["bool", "uint8", "int64", "float16", "float32", "float64"])
        pool = [0, 1, 7] + [0.1, 1e-7] * ("float" in dtype) + [np.inf] * (dtype == "float16")
        return packed(np.reshape(rng.choices(pool, k=int(np.prod(shape))), shape), dtype)
    odd, other = rng.choice([0, 0, 0.02, 0.3]), rng.choice(OTHERS + NUMBERS + ["HUGE"] * 5)

    def nest(shape):
        if rng.random() < odd:
            return other
        return [nest(shape[1:]) for _ in range(shape[0])] if shape else rng.choice(NUMBERS)

    return nest(shape)


def random_event(rng):
    style = rng.choice(STYLES)
    request = {key: rng.choice(OTHERS + NUMBERS) for key in rng.sample(KEYS, rng.randint(0, 2))}
    fields = {
        "model": "m",
        "request": json.dumps(request, **style) if rng.random() < 0.2 else request,
        "outputs": {key: random_tensor(rng) for key in rng.sample(KEYS, rng.randint(0, 2))},
    }
    for name in ("eval_duration_us", "dict_hash", "id", "model_version", "batch_size"):
        if rng.random() < 0.5:
            fields[name] = rng.choice([0, 7, None] + [7.9] * (name == "eval_duration_us"))
    fields |= {name: rng.choice(values) for name, values in OUTCOMES.items() if rng.random() < 0.1}
    text = json.dumps(fields, **style).replace('"HUGE"', "1e+9999")
    return text.replace("e-", "E-").replace('"y"', '"\\u0079"') if rng.random() < 0.2 else text


def result(write):
    try:
        return write()
    except DataError:
        return "rejected"


@pytest.mark.parametrize("seed", range(4))
def test_fast_path_equals_plain(seed):
    rng, seen, forms = Random(seed), Counter(), {}
    for _ in range(3000):
        text = random_event(rng)
        one = decode_event(text.encode())[0]
        names, arguments = tuple(one.outputs), (rng.randrange(2**41), rng.choice([100.0, 2.5]))
        if not FastWriter.suits(names):
            continue
        form = forms.get(names) or forms.setdefault(names, FastWriter(names))
        fast = result(lambda: fast_line(form, one, *arguments))  # noqa: B023
        fast = None if fast == (b"", None) else fast
        if fast is not None:
            assert fast == result(lambda: plain(one, *arguments)[0]), text  # noqa: B023
        if isinstance(fast, tuple):
            assert plain(one, *arguments)[1] == 0, text  # the fast path counts no NaN
        seen[type(fast)] += 1
    assert seen[tuple] > 400 and seen[type(None)] > 100


@pytest.mark.parametrize("rows", [[[1], []], [[], [1]], [[1, 2], [3], [4, 5, 6]], [[], []], [[]], [[7]], [7]])
@pytest.mark.parametrize("batch", [None, 2])
def test_a_tensor_that_is_long_only_for_its_spaces(rows, batch):
    value = event(outputs={"y": rows}, batch_size=batch).replace(b"[", b"[" + b" " * 200)
    one = decode_event(value)[0]
    fast = result(lambda: fast_line(FastWriter(("y",)), one, 0, 100))
    expected = result(lambda: plain(one, 0, 100)[0])
    assert fast == ((b"", None) if expected == "rejected" else expected)


@pytest.mark.parametrize("workload", ["single", "batch", "chat"])
def test_the_benchmarks_events_stay_on_the_fast_path(workload, monkeypatch):
    calls, lines = [], Model.write
    monkeypatch.setattr(Model, "write", lambda *arguments: calls.append(1) or lines(*arguments))
    assert len(run(WORKLOADS[workload].messages(50)).lines) == 50
    assert len(calls) < 32


def test_output_names_that_keep_changing_get_no_forms():
    forms = FastWriters()
    assert not any(forms[(f"label{number}",)] for number in range(10_000))
    assert not forms and len(forms._seen) <= 4096
    assert [forms[("y",)] for _ in range(40)][-1]


@pytest.mark.parametrize("seed", range(2))
def test_a_tensor_reshaped_as_text_has_the_values_of_one_that_is_parsed(seed):
    rng, count = Random(seed), 0
    for _ in range(3000):
        tensor, batch = random_tensor(rng), rng.random() < 0.5
        if text := reshaped_text(json.dumps(tensor).encode(), batch):
            assert json.loads(bytes(text)) == reshaped(tensor, b"", batch)
            count += 1
    assert count > 200


@pytest.mark.parametrize("layout", [None, "envelope"])
@pytest.mark.parametrize("rules", [{}, {"sample_pct": 50}, {"drop_fields": ["Q"], "hmac_fields": ["é"]}])
def test_the_agent_gives_the_same_with_and_without_its_fast_path(layout, rules, monkeypatch):
    def plain_only(self, records, output):
        output.taken = len(records)
        return ((record, None) for record in records)

    rng = Random(0)
    values = [random_event(rng).encode() for _ in range(2500)]
    values = [value for value in values if not run([value], layout=layout).rejects]
    results = [run(values, layout=layout, **rules)]
    monkeypatch.setattr(FastPath, "log", plain_only)
    results.append(run(values, layout=layout, **rules))
    # The envelope's fast path keeps the white space between a request's members.
    fast, plain = ((one.lines if layout else one.runs, one.counts, one.matches) for one in results)
    assert len(results[0].texts) > 400 and fast == plain
