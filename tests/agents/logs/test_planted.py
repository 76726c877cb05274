"""A value under a named field reaches no stored object, log message or metric, whatever holds it."""

import asyncio
import base64
import gzip
import json
import logging
from random import Random
from urllib.parse import urlencode

import pytest
import zstandard
from prometheus_client import generate_latest

from inferlog.agents.logs.shaping import LogShaper
from tests.agents.logs.test_envelope import REQUESTS, RESPONSES, stream, table, tensors
from tests.agents.logs.test_ordinary import LAYOUTS
from tests.e2e.harness import event, request, response
from tests.pipeline.sink.running import HookedStore, assigned, give_records, new_lane
from tests.pipeline.sink.test_pairing import log_of

SECRET = "zq7planted"
# In base64 a text has three spellings, by where it starts.
NEEDLES = [SECRET.encode(), *(base64.b64encode(SECRET.encode()[skip:])[:8] for skip in range(3))]
RULES = {
    "drop": {
        "drop_fields": ["email", "outputs.email", "tags.email", "outputs.tool_calls.function.arguments.email"]
    },
    "hmac at any depth": {"hmac_fields": ["**.email"]},
    "scrub": {"scrub_patterns": [r"zq7\w*"]},
}


def strings(tensor):
    return b"".join(len(text := str(one).encode()).to_bytes(4, "little") + text for one in tensor["data"])


def binary(key, rows):
    parts = [(one, strings(one)) for one in tensors(rows)]
    header = [one | {"data": None, "parameters": {"binary_data_size": len(data)}} for one, data in parts]
    return json.dumps({key: header}).encode() + b"".join(data for _, data in parts)


def protobuf(raw_field, rows):
    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    described = b"".join(
        field(5, field(1, one["name"].encode()) + field(2, b"BYTES") + field(3, bytes([len(rows)])))
        for one in tensors(rows)
    )
    return field(1, b"m") + described + b"".join(field(raw_field, strings(one)) for one in tensors(rows))


def tool_call(rows, streamed):
    text = json.dumps(rows[0])
    if not streamed:
        return {"model": "m", "choices": [{"message": {"tool_calls": [{"function": {"arguments": text}}]}}]}
    calls = [{"function": {"arguments": text[at : at + 20]}} for at in range(0, len(text), 20)]
    return stream(*({"choices": [{"delta": {"tool_calls": [call]}}]} for call in calls))


def as_bytes(body):
    body = getattr(body, "data", body)
    return body if isinstance(body, bytes) else json.dumps(body).encode()


EITHER = {
    "object": lambda rows: rows[0],
    "escaped key": lambda rows: as_bytes(rows).replace(b"email", b"\\u0065mail"),
    "repeated key": lambda rows: as_bytes(rows[0])[:-1] + b', "email": 0}',
    "indented, with NaN": lambda rows: json.dumps(
        [row | {"x": float("nan")} for row in rows], indent=1
    ).encode(),
    "serialised twice": lambda rows: as_bytes(json.dumps(rows[0])),
    "tabs": lambda rows: table(rows, "\t"),
    "a number for a name": lambda rows: table([{2026: 1} | row for row in rows]),
    "form": lambda rows: urlencode(rows[0], safe="@").encode(),
    "XML": lambda rows: f"<a><email>{rows[0]['email']}</email></a>".encode(),
    "multipart": lambda rows: f'--b\r\nContent-Disposition: form-data; name="email"\r\n\r\n{SECRET}'.encode(),
    "events": lambda rows: stream(*rows),
    "pipes": lambda rows: table(rows, "|"),
    "YAML": lambda rows: f"age: 3\nemail: {SECRET}\n".encode(),
    "XML with a doctype": lambda rows: f"<!DOCTYPE a><a><email>{SECRET}</email></a>".encode(),
    "XML attribute": lambda rows: f'<a\n age="3"\n email="{SECRET}"/>'.encode(),
    "nested form": lambda rows: urlencode({"a": 1, "user[email]": SECRET}).encode(),
    "preamble": lambda rows: f'a,b\r\n--b\r\nform-data; name="email"\r\n\r\n{SECRET}'.encode(),
    "names": lambda rows: {"names": list(rows[0]), "ndarray": [list(row.values()) for row in rows]},
    "fields": lambda rows: {"fields": list(rows[0]), "values": list(rows[0].values())},
    "levels": lambda rows: {"columns": [["u", key] for key in rows[0]], "data": [list(rows[0].values())]},
}
ASKED = {name: form for name, form in REQUESTS.items() if name != "brotli"} | EITHER
ASKED |= {"binary": lambda rows: binary("inputs", rows), "protobuf": lambda rows: protobuf(7, rows)}
ASKED |= {"input": lambda rows: {"model": "m", "input": rows}}
ASKED |= {"examples": lambda rows: {"examples": rows}}
ANSWERED = RESPONSES | EITHER
ANSWERED |= {"binary": lambda rows: binary("outputs", rows), "protobuf": lambda rows: protobuf(6, rows)}
ANSWERED |= {"tool": lambda rows: tool_call(rows, False), "streamed tool": lambda rows: tool_call(rows, True)}


def people(rng):
    keys = rng.sample(["email", "age", "plan"], 3)
    row = {"email": f"{SECRET}@example.org", "age": 30, "plan": "gold"}
    return [{key: row[key] for key in keys}] * rng.choice([1, 1, 2, 3])


def damaged(rng, body):
    """As it may really come: compressed, or cut short."""
    chance = rng.random()
    if chance < 0.15:
        return body[: rng.randrange(1, len(body))]
    return rng.choice([gzip.compress, zstandard.compress])(body) if chance < 0.3 and body[0] != 0x1F else body


def traffic(rng):
    """Each call is of a model that is named for its forms, so that a failure says which leaked."""
    forms = [(asked, "object") for asked in ASKED] + [("object", answered) for answered in ANSWERED]
    for number, (asked, answered) in enumerate(forms * 6):
        rows, model = people(rng), f"{asked}-{answered}"
        body, answer = as_bytes(ASKED[asked](rows)), as_bytes(ANSWERED[answered](rows))
        known = {"model": model, "tags": {"email": SECRET}, "route": f"/p?email={SECRET}"}
        yield request(number, body=damaged(rng, body), **known)
        if rng.random() < 0.2:
            yield response(number, body=as_bytes({"error": f"bad {SECRET}"}), status=422, model=model)
        else:
            yield response(number, body=damaged(rng, answer), cut_off=rng.random() < 0.2, model=model)
        fields = {"batch_size": len(rows)} if rng.random() < 0.5 else {}
        fields |= {"error": f"bad {SECRET}"} if rng.random() < 0.2 else {}
        outputs = ANSWERED[answered](rows)
        outputs = outputs if isinstance(outputs, (dict, list)) else {}
        if asked not in ("gzip", "binary", "protobuf"):
            given = ASKED[asked](rows)
            given = body.decode() if not isinstance(given, (dict, list)) or rng.random() < 0.3 else given
            yield damaged(rng, event(number, request=given, outputs=outputs, **known, **fields))


def stored(root, settings, seed):
    """All that a worker's parts give out, by name."""

    async def turn():
        async with assigned(lane) as partition:
            await give_records(partition, log_of(*traffic(Random(seed))))

    lane = new_lane(HookedStore(root), hmac_key="key", models={"*": settings})
    lane.agent = LogShaper(lane.settings.models, b"key")
    asyncio.run(turn())
    found = {"metrics": generate_latest(lane.metrics.registry)}
    for path in filter(lambda path: path.is_file(), root.rglob("*")):
        data = path.read_bytes()
        found[str(path.relative_to(root))] = gzip.decompress(data) if path.suffix == ".gz" else data
    return found


def leaks(found):
    return [name for name, data in found.items() if any(one in data + name.encode() for one in NEEDLES)]


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_is_nowhere(layout, rules, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "inferlog")
    settings = RULES[rules] | {"layout": layout}
    found = stored(tmp_path, settings, f"{layout} {rules}") | {"log": caplog.text.encode()}
    assert not leaks(found), [
        line for name in leaks(found) for line in found[name].split(b"\n") if NEEDLES[0] in line
    ]
    assert {name.split("/")[0] for name in found} >= {"logs", "dead-letters", "_journal"}
    assert b"unexpected" not in b"".join(found.values())
    assert sum(b"gold" in data for name, data in found.items() if name.startswith("logs/")) > 35


def test_without_rules_it_is_found_in_every_form(tmp_path):
    found = stored(tmp_path, {"layout": "envelope"}, 0)
    models = {name.split("/")[1] for name in leaks(found) if name.startswith("logs/")}
    assert len(models) == len(ASKED) + len(ANSWERED) - 1
