"""With no setting, no credential is stored, and nothing else is masked."""

import gzip
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from urllib.parse import quote

import brotli
import pytest
import zstandard

from benchmarks.workloads import WORKLOADS
from inferlog.agents.labels.labels import LabelChecker
from inferlog.agents.logs.credentials import masking, screening
from inferlog.agents.logs.credentials.masking import Masker
from inferlog.agents.logs.credentials.patterns import compiled
from inferlog.agents.logs.credentials.records import holds_credential
from inferlog.agents.logs.fast_path import FastPath
from inferlog.agents.record import PlainRecord
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.buffer import Buffer
from inferlog.pipeline.store.layout import Source
from inferlog.schemas.journal.commit_pb2 import Commit
from inferlog.schemas.limits import MAX_CELLS
from tests.agents.logs.running import Captured, Sink, event, half_records, outcome, run, run_call, shape_call
from tests.agents.logs.test_limits import mutate
from tests.agents.logs.test_odd_bodies import delta, json_lines, sse
from tests.agents.logs.test_planted import ANSWERED, ASKED, SECRET, as_bytes
from tests.agents.logs.test_wire import CASES, halves, lines_of
from tests.agents.training.running import encoded

VECTORS = Path(__file__).parents[2] / "vectors"
LAYOUTS = "mly", "rows", "envelope"
S, WORD = "[secret]", "hunter22"
# Made of pieces, so that no scanner takes them for real.
TAIL = "Ab1" * 12
KEYS = [
    *(f"sk-{kind}{TAIL}" for kind in ("", "proj-", "ant-api03-")),
    *(start + "_" + TAIL for start in ("ghp", "gho", "github_pat", "hf", "sk_live", "gsk_0123456")),
    *("AK" + "IA" + "Z7" * 8, "AI" + "za" + TAIL[:35], "ya" + "29." + TAIL, "gl" + "pat-" + TAIL),
    *(start + "-1234567890123-" + TAIL for start in ("xoxb", "xapp")),
    *("ey" + f"J{TAIL * size}.eyJ{TAIL * 9}.{TAIL}" for size in (1, 9)),
    "\n".join(["-----BEGIN RSA PRIVATE" + " KEY-----", TAIL, TAIL + "==", "-----END RSA PRIVATE KEY-----"]),
]
KEY = KEYS[0]
NAMES = """password PASSWORD db.password user[password] newPassword PGPASSWORD passwd pass_word password2
    authorization Proxy-Authorization HTTP_AUTHORIZATION api_key apiKey X-Api-Key OPENAI_API_KEY api_keys
    access_token accessToken refresh_token id_token authorization_token client_secret secret passphrase
    aws_secret_access_key x-amz-security-token private_key Ocp-Apim-Subscription-Key
    pwd DB_PASS SECRET_KEY_BASE""".split()  # noqa: SIM905
TEXTS = [
    *((f"use {key}, please", f"use {S}, please") for key in KEYS),
    *((f"a\n{key}", f"a\n{S}") for key in KEYS),
    *(
        (text.replace("@@", WORD), text.replace("@@", S))
        for text in (
            "/p?a=1&api_key=@@&b=2",
            "/p?pass%77ord=@@&b=2",
            "/p?user%5Bpassword%5D=@@",
            "export DB_PASSWORD=@@\nls",
            "Client(api_key='@@')",
            'api_key: str = "@@"',
            'apiKey := "@@"',
            "**Password:** @@",
            "mysql --password @@ shop",
            'mysql --db-password "@@" shop',
            "tool --api-key '@@' -v",
            "tool --password  @@ \\\n  --secret-key \\\n  @@ --api-key\t@@",
            "run(['tool', '--db-password', '@@', '--user', 'jo'])",
            "minio --secret-key=@@ secret-key: @@",
            "**Password**: @@ and `api_key`: @@",
            "| user | jo |\n| **password** | @@ |\n",
            "password\uff1a@@\uff0c请登录。password=@@。然后",
            "- name: DB_PASSWORD\n  value: @@\n- name: PORT",
            '<add key="password" value="@@"/><password><![CDATA[@@]]></password>',
            "user,password\njo,@@\n\nWhat is wrong with this file, do you think?",
            'Users\r\n"password";"note";"api_key"\r\n"@@";"a;\nb";@@\r\n\r\n@@;;\r\nodd\r\n@@;c\r\n',
            "```csv\nid,password,city\n1,@@,Rome\n2,,Oslo\n```\nid,city\n1,Rome",
            "| user | password |\n|---|---|\n| jo | `@@` |\n| al | @@ |\n\n| a | b |\n|-|-|\n| c | d |",
            "Server=db;Uid=sa;Pwd=@@;",
            'login(password = "@@")',
            "bad input {'password': '@@', 'n': 1}",
            "[{'name': 'Authorization', 'value': '@@'}]",
            '{"user": "jo", "password": "@@',
            r'{"body": "{\"password\": \"@@\"',
            "user: jo\npassword: @@\n",
            "<a><password>@@</password></a>",
            '--b\r\nContent-Disposition: form-data; name="password"\r\n\r\n@@\r\n--b--',
            "curl -H 'Authorization: Bearer @@' x",
        )
    ),
    (f"DB_PASSWORD=ab&{WORD}", f"DB_PASSWORD={S}"),
    (f"AccountName=a;AccountKey={TAIL * 2}==;", f"AccountName=a;AccountKey={S};"),
    (f"Authorization: Basic {TAIL}", f"Authorization: Basic {S}"),
    (f"postgres://jo:{WORD}@db.example.org/x", f"postgres://{S}@db.example.org/x"),
    (f"redis://:{TAIL * 9}@db", f"redis://{S}@db"),
    (f"https://example.org/a.png?v=1&sig={TAIL}", f"https://example.org/a.png?v=1&sig={S}"),
    ("/p?next=" + quote(f"/q?access_token={WORD}", safe=""), f"/p?next={S}"),
    (f"name,password\nSmith,Jo,{WORD}\nAl,{WORD}", f"name,password\nSmith,{S},{S}\nAl,{S}"),
    (f"smtp://jo@example.org:{WORD}@mail.example.org:587", f"smtp://{S}@mail.example.org:587"),
    (f"postgres://jo:{WORD}/#a@db.example.org/x", f"postgres://{S}@db.example.org/x"),
    (f"https://{TAIL}@example.org/a.git", f"https://{S}@example.org/a.git"),
    (f"curl -s \\\n  -u 'jo:{WORD}' x", f"curl -s \\\n  -u '{S}' x"),
    (f"login --token {TAIL} --password Ab1(x2", f"login --token {S} --password {S}"),
]
FIELDS = [
    ({"password": "{noop}" + WORD}, {"password": S}),
    (["--db-password", WORD, "--api-key", "--v"], ["--db-password", S, "--api-key", "--v"]),
    ({"password": 123456}, {"password": S}),
    ({"password": [WORD, None, ""]}, {"password": [S, None, ""]}),
    ({"api_keys": {"default": WORD}}, {"api_keys": {"default": S}}),
    ({"type": "api_key", "key": WORD}, {"type": "api_key", "key": S}),
    ({"cookie": f"sid={WORD}"}, {"cookie": S}),
    ({KEY: 1, KEYS[1]: 2, "b": 3}, {S: 1, f"{S} 1": 2, "b": 3}),
    ([{"Name": "X-Api-Key", "Value": WORD}], [{"Name": "X-Api-Key", "Value": S}]),
    ({"headers": [["a", "b"], ["authorization", WORD]]}, {"headers": [["a", "b"], ["authorization", S]]}),
    ({"arguments": json.dumps({"a": {"password": WORD}})}, {"arguments": '{"a":{"password":"[secret]"}}'}),
    (
        {"columns": ["a", "password"], "data": [[1, WORD]]},
        {"columns": ["a", "password"], "data": [[1, S]]},
    ),
    (
        {"name": "api_key", "shape": [1], "datatype": "BYTES", "data": [WORD]},
        {"name": "api_key", "shape": [1], "datatype": "BYTES", "data": [S]},
    ),
]
SCHEMA = {
    "properties": {"password": {"type": "string"}, "api_key": {"$ref": "#/k"}},
    "required": ["password"],
}
ORDINARY = [
    {"max_tokens": 4096, "token": "the", "tokens": ["password", "reset"], "eos_token": "</s>", "key": "a"},
    {"password_length": 12, "has_password": True, "hasPassword": "y", "password": None, "api_key": ""},
    {"valid_token": "a", "work_authorization": "H1B", "cookie": "c0ffee", "api_key_id": "k1", "secret": 0.5},
    {"tools": [{"name": "reset_password", "parameters": SCHEMA}], "schema": json.dumps(SCHEMA)},
    {"logprobs": {"password": -0.25}, "rows": [["password", "noun"]]},
    {"authorization": "approved", "days_since_password": 1200, "pwd": "/srv/app", "account_key": 123456},
    "def login(user, password=None):\n    PWD=/srv/app; tool --password-file a1.txt --api-key $API_KEY",
    "I forgot my password",
    {"forgot_password": "clicked", "api_key": "YOUR_API_KEY"},
    "user,password,city\nbob,,Rome\nann,,Oslo",
    "username,password\nare the two fields on the form, and I need help.",
    "| option | meaning |\n|---|---|\n| `--password` | required |\n| api_key | varchar(255) |",
    'docker run -u 1000:1000 x; curl -u "$USER:$PASSWORD" x; tool --password "$PW" --token transformers',
    "http://db:8080/@jo git+ssh://git@example.org:a/b@v1.2 the '--password' option's value, a secret 'plan'",
    "Reset your password: click here. Password: required",
    "the bearer instruments of a task-specific-fine-tuning-recipe for sk-learn-iris-classifier-v2",
    'key = input("Password: ")\nOpenAI(api_key=os.environ["KEY"], password=given)',
    "Authorization: Bearer $TOKEN, api_key='<your key>', postgres://user:${PASSWORD}@db",
    "http://localhost:8080/a?email=jo@example.org ssh://git@example.org 50%4 off",
    "a file that starts with -----BEGIN PRIVATE" + " KEY----- is one",
]


def logged(value, **settings):
    [line] = outcome(event(id=1, request={"a": {"b": value}}), **settings).lines
    return line.get("request", line)["a"]["b"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_is_masked_and_what_stays(layout):
    named = [({name: WORD}, {name: S}) for name in NAMES]
    for before, after in [*named, *TEXTS, *FIELDS, *zip(ORDINARY, ORDINARY, strict=True)]:
        assert logged(before, layout=layout) == after
        assert logged(before, layout=layout, scrub_patterns=["absent"]) == after
        assert logged(before, layout=layout, keep_secrets=True) == before


def test_a_key_never_becomes_a_models_name():
    sink = outcome(event(id=1, model=KEY))
    [(_, detail)] = sink.rejects
    assert not sink.lines and detail.endswith("the model's name has the form of a credential")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_part_of_a_call_is_masked_and_no_effect_of_a_rule_sets_in(layout):
    went = {"http_status": 401, "error": f"{WORD} is wrong", "route": f"/p?a=1&api_key={WORD}"}
    request = {"user": "jo", "password": WORD}
    sink = outcome(event(id=1, request=request, outputs={"y": KEY}, tags={"t": KEY}, **went), layout=layout)
    [line] = sink.lines
    assert (line["error"], line["route"], line["tags"]) == (f"{S} is wrong", f"/p?a=1&api_key={S}", {"t": S})
    assert (line.get("request", line)["user"], line.get("outputs", line)["y"]) == ("jo", S)
    assert sink.matches == {"secret": 4}
    assert not run([event()], layout=layout).matches


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_form_of_body(layout):
    def body(form):
        try:
            made = as_bytes(form([{"password": SECRET, "age": 30}] * 2))
        except KeyError:
            made = as_bytes(form([{"email": SECRET, "age": 30}] * 2))
        return made.replace(b"email", b"password")

    calls = [(body(form), {}) for form in ASKED.values()] + [({}, body(form)) for form in ANSWERED.values()]
    for call in calls:
        texts = b"".join(run_call(*call, {"layout": layout}).texts)
        assert texts and SECRET.encode() not in texts, call


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_credential_in_one_late_row_of_a_batch(layout):
    rows = [{"q": "a"}] * 40
    for request, outputs in (([*rows, {"password": WORD}], ["b"] * 41), ([*rows, {}], ["b"] * 40 + [KEY])):
        sink = run(
            [event(request={"instances": request}, outputs={"y": outputs}, batch_size=41)], layout=layout
        )
        assert sink.matches == {"secret": 1} and b"".join(sink.texts).count(S.encode()) == 1


def test_a_key_that_a_stream_has_cut_into_pieces():
    pieces = ["it is ", KEY[:9], KEY[9:30], KEY[30:], "."]
    [line] = shape_call({}, sse(*(delta(content=piece) for piece in pieces)))
    assert line["outputs"]["content"] == f"it is {S}."
    for stream in (sse(*({"t": one} for one in pieces)), json_lines({"t": one} for one in pieces)):
        texts = b"".join(run_call({}, stream).texts)
        assert b"it is [secret]." in texts and b"Ab1" not in texts


def test_spellings_that_hide_a_field():
    for request in (
        rb'{"pass\u0077ord":"%b"}',
        b'{"password" :\n "%b"}',
        b'{"a":{"password":"%b","password":null}}',
        rb'{"url":"amqp:\/\/jo:%b@mq"}',
    ):
        value = b'{"model":"m","id":1,"outputs":{},"request":%b}' % (request % WORD.encode())
        for layout in LAYOUTS:
            [text] = outcome(value, layout=layout).texts
            assert WORD.encode() not in text


def test_rules_and_masking_together():
    request = {"api_key": KEY, "password": "ab" * 32, "q": "db://jo:pa!ss@example.org jo@example.org"}
    for rules in ({}, {"scrub": ["email"]}):
        [line] = outcome(event(request=request), hmac_fields=["api_key"], **rules).lines
        assert (len(line["api_key"]), line["password"]) == (64, S)
        assert line["q"].startswith(f"db://{S}@example.org ")


def test_a_call_past_the_limit_of_steps_is_logged_with_whole_values_masked():
    request = {"a": [{"password": [WORD] * 1000}] * 150}
    [line] = run([event(request=request)]).lines
    assert (line["a"][0], line["a"][-1]) == ({"password": [S] * 1000}, S)


def test_a_table_past_the_limit_of_cells_is_masked_whole():
    row = f"jo,{WORD}\n"
    assert logged("user,password\n" + row * 1000) == "user,password\n" + f"jo,{S}\n" * 1000
    assert logged("user,password\n" + row + "," * MAX_CELLS) == S


def test_a_line_stays_an_object_whatever_stops_the_search_in_it():
    request = b'{"a":1,"name":%b,"shape":1,"data":1,"password":"%b"}' % (b"9" * 5000, WORD.encode())
    [text] = run([event(request="?").replace(b'"?"', request)]).texts
    assert text.startswith(b'{"a":1,') and b'"password":"[secret]"' in text


def test_labels_and_the_provenance_of_examples():
    values = [json.dumps({"model": "m", "id": "a", "label": one}) for one in (KEY, {"password": WORD}, "cat")]
    LabelChecker({}).process([PlainRecord(0, 0, value.encode()) for value in values], sink := Sink())
    assert [line["label"] for line in sink.lines] == [S, {"password": S}, "cat"]
    assert sink.matches == {"secret": 2}
    for provenance in (f"db://jo:{WORD}@db", {"password": WORD}):
        record = encoded({"features": [1], "provenance": provenance})
        assert S.encode() in record and WORD.encode() not in record


def samples():
    values = [{name: WORD} for name in NAMES] + [before for before, _ in TEXTS + FIELDS]
    return [json.dumps({"q": value}).encode() for value in values]


def test_screening_finds_a_credential_wherever_it_lies_in_a_long_text():
    for text in samples():
        for at in (*range(70), 2**16 - 9):
            assert screening.may_hold_credential(b" " * at + text + b" " * (at % 2 * 2**15)), (text, at)


def test_screening_agrees_with_re2_in_any_thread():
    rng, plain = Random(0), compiled(b"|".join(screening._SIGNS))
    [prose] = WORKLOADS["chat"].messages(1)
    texts = [
        prose[: rng.randrange(300)] + mutate(rng, one[: rng.randrange(200)]) + prose[: rng.choice([0, 9000])]
        for one in rng.choices(samples(), k=5000)
    ]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(screening.may_hold_credential, texts))
    assert found == [bool(plain.search(text)) for text in texts] and 1000 < sum(found) < 4500


def test_screening_and_the_fast_paths_change_no_result(monkeypatch):
    rng = Random(0)
    bodies = samples() + [json.dumps({"q": value}).encode() for value in ORDINARY]
    bodies = [mutate(rng, one) if rng.random() < 0.5 else one for one in rng.choices(bodies, k=1200)]
    values = [
        b'{"model":"m%d","id":%d,"outputs":{"y":1},"request":%b}' % (number % 3, number, body)
        for number, body in enumerate(bodies)
    ]

    def results():
        sinks = [run(values, layout=layout) for layout in LAYOUTS]
        sinks += [run_call(body, {"y": 1}, duration_us=1) for body in bodies[:400]]
        return [(sorted(text.replace(b" ", b"") for text in sink.texts), sink.matches) for sink in sinks]

    fast = results()
    assert fast[0][1]["secret"] > 500
    for module in (masking, screening):
        monkeypatch.setattr(module, "may_hold_credential", lambda text: True)
    monkeypatch.setattr(FastPath, "log_halves", lambda *_: False)
    monkeypatch.setattr("inferlog.agents.logs.fast_path.decode_unchecked", None)
    monkeypatch.setattr("inferlog.agents.logs.simple_events._decoder", None)
    assert fast == results()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nothing_is_masked_in_captured_traffic(layout):
    for case in CASES:
        assert lines_of(case, layout=layout) == lines_of(case, layout=layout, keep_secrets=True)
        assert not any(map(holds_credential, half_records(*halves(case))))
    values = [line for path in VECTORS.glob("events/*") for line in path.read_bytes().splitlines()]
    for line in (VECTORS / "log_lines.jsonl").read_bytes().splitlines():
        case = json.loads(line)
        values.append(
            event(request=case["body"], outputs={one["name"]: one["rows"] for one in case["outputs"]})
        )
    values += [value for name in ("single", "batch", "chat") for value in WORKLOADS[name].messages(20)]
    sink = run(values, layout=layout)
    assert len(sink.texts) > 100 and sink.texts == run(values, layout=layout, keep_secrets=True).texts


def letters(records, name="", topic="inference-events", **models):
    buffer = Buffer(Source(topic, 0), Commit(), Settings(models=models))
    buffer.reject(records, name, "bad_event", "", False)
    return list(map(json.loads, gzip.decompress(buffer.close()[1][0]).splitlines()))


def is_kept(value, headers=(), key=None, **options):
    [letter] = letters([PlainRecord(0, 0, value, key, headers)], **options)
    assert letter.get("redacted", False) == (letter["value"] is None)
    return letter["value"] is not None


def test_a_dead_letter_loses_its_value_only_if_it_holds_a_credential():
    for text in samples():
        assert not is_kept(text) and not is_kept(text + b"{"), text
    for value in ORDINARY:
        assert is_kept(event(request=value)), value
    assert is_kept(event(request={"max_tokens": 1, "has_password": True, "q": "I forgot my password"})[:-1])
    text = event(request={"password": WORD})
    for wrap in (gzip.compress, zstandard.compress, zlib.compress, lambda one: one.decode().encode("utf-16")):
        assert not is_kept(wrap(text)) and is_kept(wrap(event()))
    assert not is_kept(gzip.compress(text)[:-8] + bytes(8))
    assert not is_kept(b"\0\0\0\0\1\x4e" + KEY.encode())
    assert not is_kept(b"x", [("Authorization", WORD.encode())]) and not is_kept(b"x", key=KEY.encode())
    assert is_kept(b"x", [("traceparent", b"00-1"), ("authorization", None)])


def test_both_halves_lose_their_values():
    request = Captured(brotli.compress(b'{"password":"%b"}' % (WORD.encode() * 9)), content_encoding="br")
    for records in (half_records(request, {}), half_records({}, {}, route=f"/p?api_key={WORD}")):
        assert [letter["redacted"] for letter in letters(records)] == [True, True]


def test_keep_secrets_keeps_the_letters_that_can_only_be_of_such_a_model():
    text, keep = event(request={"password": WORD}), {"keep_secrets": True}
    assert is_kept(text, name="m", m=keep) and is_kept(text, **{"*": keep})
    assert not is_kept(text, m=keep) and not is_kept(text, name="m", topic="training-examples", m=keep)
    assert not is_kept(text, **{"*": keep, "m": {"keep_secrets": False}})


def test_masking_twice_changes_nothing():
    for text in samples():
        once, count = Masker().masked(text)
        assert count and Masker().masked(once) == (once, 0)
