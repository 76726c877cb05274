"""Parts that must agree are tested against each other, on seeded calls in every form of body."""

import asyncio
import json
from random import Random
from urllib.parse import urlencode

import pytest

from inferlog.agents.record import PlainRecord
from inferlog.client import sample_key
from inferlog.pipeline.query.selection import Selection
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.tables.rows import as_logged
from inferlog.schemas.calls.body import REQUEST
from inferlog.schemas.calls.protocols import HOLDERS
from inferlog_client import Middleware, Sample
from tests.agents.logs.running import half_records, packed, shape_call
from tests.agents.logs.test_envelope import REQUESTS, RESPONSES, columns, split, tensors
from tests.agents.logs.test_planted import as_bytes, binary, protobuf, tool_call
from tests.agents.logs.test_wire import CASES, halves
from tests.client.offline import OfflineClient, parse, shape, take
from tests.pipeline.admin.erasure.test_erase import erase, holders
from tests.pipeline.tables.stores import NOON, Logs, event

LAYOUTS = ("envelope", "rows", "mly")
OF_THE_FILE = ("model", "file", "line", "date")


def store(folder, **settings):
    """It has a model for each layout, under the layout's name."""
    return Logs(folder, hmac_key="key", models={name: {"layout": name} | settings for name in LAYOUTS})


def table_rows(logs, model):
    """By the call's id, with what was rescued back in its place, so that columns' types don't matter."""
    found = {}
    with Workspace(logs.tables()) as workspace:
        rows = Selection(model).run(workspace)
        for row in workspace.records(f"FROM {rows.view} ORDER BY row"):
            found.setdefault(row["id"], []).append(without_gaps(as_logged(row, rows.schema), OF_THE_FILE))
    return found


def without_gaps(value, others=()):
    """A table can't tell a null from a missing member."""
    if type(value) is dict:
        members = {key: without_gaps(one) for key, one in value.items() if key not in others}
        return {key: one for key, one in members.items() if one not in (None, {})}
    return list(map(without_gaps, value)) if type(value) is list else value


def people(rng, count):
    makers = {
        "age": lambda: rng.randrange(90),
        "plan": lambda: rng.choice(["gold", "free", "é ü"]),
        "rate": lambda: rng.randrange(1, 99, 2) / 8,
    }
    keys = rng.sample(sorted(makers), rng.randint(2, 3))
    return [{key: makers[key]() for key in keys} for _ in range(count)]


def matrix(rows):
    return [[len(str(value)) for value in row.values()] for row in rows]


ASKED = {name: form for name, form in REQUESTS.items() if isinstance(form([{"a": 1}]), dict)} | {
    "lists with a batch_size": lambda rows: columns(rows) | {"batch_size": len(rows), "site": ["s"]},
    "lists": columns,
    "one object": lambda rows: rows[0],
    "a matrix": lambda rows: {"instances": matrix(rows)},
    "a vector": lambda rows: {"inputs": matrix(rows)[0]},
    "a list from the client": lambda rows: {"input": rows},
    "an array from the client": lambda rows: {"input": matrix(rows)},
    "blocks": lambda rows: {"instances": [columns(rows)]},
    "options": lambda rows: {"dataframe_split": split(rows), "params": {"k": [1, 2]}, "top": [1, 2]},
    "prompts": lambda rows: {"model": "x", "prompt": [str(row) for row in rows]},
    "a query and items": lambda rows: {"inputs": tensors(rows) + tensors([{"query": "q"}]), "id": "7"},
    "a hyperparameter": lambda rows: {"batch_size": 2, "size": [512, 512], "timestamp": 5},
    "a form in a row": lambda rows: {"instances": [{"inputs": row} for row in rows]},
    "rows_from": lambda rows: {"job": {"people": rows}},
    "nothing left": lambda rows: {"inputs": []},
}
ANSWERED = {name: form for name, form in RESPONSES.items() if name != "CSV"} | {
    "a flat list": lambda rows: {"score": [row["risk"] for row in rows]},
    "bare predictions": lambda rows: {"predictions": [row["risk"] for row in rows]},
    "pairs": lambda rows: {"p": [[row["risk"], 1] for row in rows], "version": "v"},
}
TENSORS = {
    "a column": lambda rows: {"score": [[row["risk"]] for row in rows]},
    "one row": lambda rows: {"p": [[row["risk"] for row in rows]]},
    "deep": lambda rows: {"p": [[[row["risk"], 1]] for row in rows], "q": [[[1], [2]]] * len(rows)},
    "ragged": lambda rows: {"p": [[1] * n for n in range(len(rows))]},
    "packed": lambda rows: {"p": packed([[row["risk"], 1] for row in rows], "float32")},
    "a list of tensors": tensors,
    "objects": lambda rows: {"found": [[row, row] for row in rows], "none": []},
    "objects called output": lambda rows: {"r": [{"output": row["risk"]} for row in rows]},
    "a scalar": lambda rows: {"y": rows[0]["risk"], "error": "an output"},
    "nameless": lambda rows: [row["risk"] for row in rows],
    "a chat": lambda rows: {"model": "x", "choices": [{"index": 0, "message": {"content": "hi"}}]},
    "nothing": lambda rows: {},
}
OUTCOMES = [{}] * 4 + [{"http_status": 500, "error": "boom"}, {"route": "/p", "tags": {"zone": "eu"}}]


def random_call(rng, requests, responses):
    count = rng.choice([1, 2, 2, 3])
    risks = [{"risk": rng.randrange(1, 64, 2) / 64} for _ in range(rng.choice([count] * 6 + [1, 2]))]
    forms = rng.choice(list(requests)), rng.choice(list(responses))
    return forms, requests[forms[0]](people(rng, count)), responses[forms[1]](risks), count


def assert_same(found, forms):
    """The mly layout makes a dead letter of several rows in a single call, so it may lack some calls."""
    first = found["envelope"]
    assert len(first) == len(found["rows"]) == len(forms) and len(found["mly"]) > 0.8 * len(forms)
    for layout in LAYOUTS:
        for key, rows in found[layout].items():
            assert rows == first[key], (layout, forms[key])


@pytest.mark.parametrize(("seed", "settings"), [(0, {}), (1, {}), (2, {"rows_from": "job.people"})])
def test_an_event_has_the_same_rows_in_every_layout(tmp_path, seed, settings):
    rng, events, forms = Random(seed), [], {}
    for number in range(1200):
        names, request, outputs, count = random_call(rng, ASKED, ANSWERED | TENSORS)
        fields = {"id": str(number), "batch_size": rng.choice([None, None, None, count, count, 2])}
        fields |= rng.choice(OUTCOMES)
        forms[str(number)] = names, request, outputs, fields
        events += [event(request, model=layout, **fields) | {"outputs": outputs} for layout in LAYOUTS]
    logs = store(tmp_path, **settings).commit(events)
    assert_same({layout: table_rows(logs, layout) for layout in LAYOUTS}, forms)


@pytest.mark.parametrize("settings", [{}, {"rows_from": "job.people", "drop_fields": ["age", "plan"]}])
def test_a_captured_call_has_the_same_rows_in_every_layout(tmp_path, settings):
    rng, records = Random(0), []
    made = [random_call(rng, ASKED | REQUESTS, ANSWERED | RESPONSES | TENSORS)[1:3] for _ in range(800)]
    made = [(*bodies, rng.choice([200] * 9 + [500])) for bodies in made]
    made += [(*halves(case), case.get("status")) for case in CASES]
    for number, call in enumerate(made):
        for layout in LAYOUTS:
            records += half_records(*call, model=layout, id=str(number), time_us=NOON * 1000)
    logs = store(tmp_path, **settings).commit(records)
    found = {layout: table_rows(logs, layout) for layout in LAYOUTS}
    assert_same(found, dict(zip(map(str, range(len(made))), made, strict=True)))
    assert len(found["mly"]) == len(made)


def through_middleware(client, model, call_id, request, response):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": as_bytes(response)})

    async def receive():
        return {"type": "http.request", "body": as_bytes(request)}

    async def send(message):
        pass

    scope = {"type": "http", "method": "POST", "path": "/", "headers": [(b"x-request-id", call_id.encode())]}
    asyncio.run(Middleware(app, client, model)(scope, receive, send))


def as_records(messages):
    return [PlainRecord(0, NOON, one.value, one.key, one.headers) for one in messages]


def test_a_call_has_the_same_rows_whichever_way_it_came_in(tmp_path):
    rng, client, events, forms = Random(0), OfflineClient("127.0.0.1:1", exit_timeout=0), [], {}
    requests = {name: form for name, form in ASKED.items() if name != "a query and items"}  # it has an id
    for key in map(str, range(500)):
        names, request, response, count = random_call(rng, requests, ANSWERED)
        if names[1] == "pairs" and (names[0] not in REQUESTS or len(response["p"]) != count):
            continue  # the client states a matrix's rows as the batch size, which the others don't have
        forms[key] = names, request, response
        events.append(event(request, response, "producer", id=key))
        client.log_inference("client", request, response, id=key)
        through_middleware(client, "middleware", key, request, response)
    logs = Logs(tmp_path, models={"producer": {"layout": "envelope"}, "client": {"layout": "rows"}})
    ways = "producer", "client", "middleware"
    # In a column of lists, 0.5 and [0.5] would look the same. So these come first, and decide the types.
    scalars = {"age": 1, "plan": "", "rate": 0.5}, {"score": 0.5, "predictions": 0.5, "p": 0.5}
    logs.commit([*(event(*scalars, way) for way in ways), *events, *as_records(take(client._senders))])
    client.close(0)
    found = [table_rows(logs, way) for way in ways]
    for key, call in forms.items():
        first, *others = ([(row.get("request"), row.get("outputs")) for row in way[key]] for way in found)
        if len(others[1]) == 1 and call[0][1] in ("a flat list", "bare predictions", "pairs"):
            # An event's named output is a tensor, so a list of one is its item. A response is kept as it is.
            [(request, outputs)] = others[1]
            squeezed = {
                name: one[0] if type(one) is list and len(one) == 1 else one for name, one in outputs.items()
            }
            others[1] = [(request, squeezed)]
        assert others == [first, first], call


GONE = "erika.example"
# Each form of a body, and the paths that find the field `User Id` in it.
USER = ("request.user_id", "request.USER ID", "user id", "**.user id")
HIDING = {name: (form, USER) for name, form in REQUESTS.items()} | {
    "binary tensors": (lambda rows: binary("inputs", rows), USER),
    "protobuf": (lambda rows: protobuf(7, rows), USER),
    "a form": (lambda rows: urlencode(rows[0]).encode(), USER),
    "by its holder": (REQUESTS["instances"], ["request.instances.user_id"]),
    "a frame by its holder": (REQUESTS["split"], ["dataframe_split.user_id"]),
    "fields and values": (lambda rows: {"fields": list(rows[0]), "values": split(rows)["data"]}, USER),
    "one row of values": (lambda rows: {"names": list(rows[0]), "values": split(rows)["data"][0]}, USER),
    "Seldon": (
        lambda rows: {"data": {"names": list(rows[0]), "ndarray": split(rows)["data"]}},
        ["request.data.user_id", "**.user_id"],
    ),
    "levels": (lambda rows: split(rows) | {"columns": [["a", key] for key in rows[0]]}, USER),
    "JSON in text": (lambda rows: {"body": json.dumps(rows)}, ["request.body.user_id", "**.user_id"]),
    "a fence": (lambda rows: {"body": f"```json\n{json.dumps(rows[0])}\n```"}, ["request.body.user_id"]),
    "fences in prose": (
        lambda rows: {"body": "".join(f"Here:\n```json\n{json.dumps(row)}\n```\nBye." for row in rows)},
        ["request.body.user_id", "**.user_id"],
    ),
    "XML in text": (
        lambda rows: {"body": [f"<a><user_id>{row['User Id']}</user_id></a>" for row in rows]},
        ["request.body.user_id", "**.user_id"],
    ),
    "a form in text": (
        lambda rows: {"body": f"n=a b&user_id={rows[0]['User Id']}"},
        ["request.body.user_id"],
    ),
    "brackets": (lambda rows: {"who[user_id]": rows[0]["User Id"]}, ["who.user_id", "**.user_id"]),
    "a dotted key": (lambda rows: {"who.user_id": rows[0]["User Id"]}, ["who.user_id", "**.user_id"]),
    "an object": (lambda rows: {"User Id": {"name": rows[0]["User Id"]}}, USER),
    "an object in text": (lambda rows: {"User Id": json.dumps([rows[0]["User Id"]])}, USER),
    "beside the rows' own": (
        lambda rows: {"instances": [{"User Id": "x"}] * len(rows), "User Id": rows[0]["User Id"]},
        USER,
    ),
    "CSV whose header has a number": (
        lambda rows: "\n".join(["User Id,2026", *(f"{row['User Id']},1" for row in rows)]).encode(),
        USER,
    ),
    "cut JSON in text": (lambda rows: {"body": json.dumps(rows[0])[:-1]}, ["request.body.user id"]),
    "YAML": (lambda rows: f"---\nUser Id: {rows[0]['User Id']}\n".encode(), ["request.user id"]),
    "lists of a batch": (lambda rows: {"batch_size": len(rows), "items": rows}, USER),
    "parameters": (
        lambda rows: {"inputs": tensors([{"a": 1}]), "parameters": rows[0]},
        ["parameters.user_id"],
    ),
    "rows_from": (lambda rows: {"job": {"people": rows}}, ["user_id", "request.job.people.user_id"]),
}
ANSWERS = {name: (form, ["outputs.user_id", "**.user id"]) for name, form in RESPONSES.items()} | {
    "by its holder": (RESPONSES["predictions"], ["outputs.predictions.user_id"]),
    "a tool": (lambda rows: tool_call(rows, False), ["outputs.tool_calls.function.arguments.user_id"]),
    "a streamed tool": (
        lambda rows: tool_call(rows, True),
        ["outputs.choices.message.tool_calls.function.arguments.user_id"],
    ),
}


def test_whatever_a_path_redacts_is_erased_by_that_path(tmp_path):
    rng, by_path = Random(0), {}
    for is_answer, forms in enumerate((HIDING, ANSWERS)):
        for name, (form, paths) in forms.items():
            for path in paths:
                rows = [
                    {"User Id": user, "n": rng.randrange(9)}
                    for user in (GONE, "ann", "bob")[: rng.randint(1, 3)]
                ]
                other = [{"risk": 0.5}] * len(rows)
                bodies = (other, form(rows)) if is_answer else (form(rows), other)
                assert GONE in str(shape_call(*bodies))
                assert GONE not in str(
                    shape_call(*bodies, {"drop_fields": [path], "rows_from": "job.people"})
                ), (name, path)
                by_path.setdefault(path, []).append(bodies)
    for number, (path, calls) in enumerate(by_path.items()):
        logs = store(tmp_path / str(number), rows_from="job.people")
        records = [
            one
            for n, call in enumerate(calls)
            for layout in LAYOUTS
            for one in half_records(*call, model=layout, id=f"c{n}")
        ]
        plain = [call for call in calls if type(call[0]) is dict and type(call[1]) in (dict, list)]
        records += [event(*call, model=layout) for call in plain for layout in LAYOUTS]
        logs.commit([*records, event({"User Id": "cy"}, model="mly")])
        (config := tmp_path / "rows.toml").write_text('[models."*"]\nrows_from = "job.people"')
        erase(logs, "--where", f"{path}={GONE}", "--config", str(config))
        assert holders(logs) == [] and holders(logs, "cy"), path


@pytest.mark.parametrize("sent", ["7.0", "7", '"7"', "7.00", "7.000000"])
@pytest.mark.parametrize("asked", ["7", "7.0"])
def test_a_hashed_number_is_erased_however_it_was_written(tmp_path, monkeypatch, sent, asked):
    line = '{"model":"mly","request":{"user":%s},"outputs":{}}'
    logs = store(tmp_path, hmac_fields=["user"]).commit((line % one).encode() for one in (sent, "70", "7.5"))
    monkeypatch.setenv("INFERLOG_HMAC_KEY", "key")
    assert erase(logs, "--where", f"request.user={asked}")["rows"] == {"logs": 1}


SAMPLED = {name: pair for name, pair in HIDING.items() if "CSV" not in name}
for name in ("brotli", "binary tensors", "protobuf", "a form", "YAML", "rows_from", "levels"):
    del SAMPLED[name]  # the client reads only JSON, and doesn't know a model's settings


@pytest.mark.parametrize("name", SAMPLED)
def test_the_client_keeps_the_calls_that_the_worker_keeps(name):
    form, paths = SAMPLED[name]
    rng, path = Random(name), next(path for path in paths if "*" not in path)
    settings = {"layout": "envelope", "sample_pct": 50, "sample_key": path}
    client, alone = OfflineClient("127.0.0.1:1", sampling={"*": Sample(50, key=path)}, exit_timeout=0), set()
    for key in map(str, range(60)):
        users = [rng.choice([f"u{rng.randrange(99)}", rng.randrange(99)])] * rng.randint(1, 3)
        users[-1] = "another" if rng.random() < 0.2 else users[-1]
        request = form([{"User Id": user, "n": 1} for user in users])
        alone |= {line["id"] for line in shape_call(request, {}, settings, id=key)}
        through_middleware(client, "m", key, request, {})
        if type(request) is not bytes:
            client.log_inference("m", request, {}, id=key)
    records = as_records(take(client._senders))
    client.close(0)
    events = [one.value for one in records if one.key is None]
    sent = {json.loads(dict(one.headers)["ce_call"])["id"] for one in records if one.key}
    assert sent == alone and 10 < len(alone) < 50
    if events:
        lines = parse(shape(events, **settings))
        assert {line["id"] for line in lines} == alone and {line["sample_pct"] for line in lines} == {50}


def test_the_client_knows_where_every_format_keeps_its_rows():
    assert set(HOLDERS[REQUEST]) == sample_key.HOLDERS


def test_erasing_spares_a_row_that_has_the_value_under_a_deeper_field_of_that_name(tmp_path):
    request = {"instances": [{"id": 1, "account": {"id": 5}}, {"id": 5, "account": {"id": 2}}]}
    logs = store(tmp_path).commit(event(request, {"y": [1, 2]}, layout, id="a") for layout in LAYOUTS)
    erase(logs, "--where", "request.id=5")
    assert [logs.sql("SELECT request.id FROM m", layout) for layout in LAYOUTS] == [[(1,)]] * 3
