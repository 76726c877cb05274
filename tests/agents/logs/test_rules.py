"""Rules find their fields in rows, text and outputs, and one that misses says so."""

import json
import logging

import pydantic
import pytest

from inferlog.agents.logs.models import PATIENCE
from inferlog.agents.logs.redaction import pseudonymiser
from inferlog.agents.logs.settings import ModelSettings, settings_of
from inferlog.agents.logs.shaping import LogShaper
from inferlog.agents.record import PlainRecord
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.settings import load_settings
from tests.agents.logs.running import Captured, Sink, event, outcome, pairs, run, shape_call
from tests.agents.logs.test_envelope import PEOPLE, REQUESTS, RESPONSES, RISKS, stream
from tests.agents.logs.test_ordinary import LAYOUTS, vector
from tests.agents.logs.test_redaction import digest, redacted


def tables(**given):
    return {name: ModelSettings(**own) for name, own in given.items()}


def process(models, values):
    sink, shaper = Sink(), LogShaper(models, b"key")
    assert shaper.process([PlainRecord(0, 0, value) for value in values], sink) == len(values)
    return sink, shaper


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fields_in_rows_are_found_however_the_models_name_is_spelled(layout, caplog):
    sink, _ = process(tables(m={"drop_fields": ["email"], "layout": layout}), vector("redaction-misses"))
    assert [b"planted" in text for text in sink.texts] == [False] * 3
    assert "Only the redaction rules of [models.'m'] apply to the model 'M '" in caplog.text


@pytest.mark.parametrize("path", ["body.email", "**.email"])
def test_a_path_goes_on_into_json_inside_text(path):
    request = {"body": json.dumps({"email": "a@b.org", "n": 1})}
    assert redacted(request, drop_fields=[path]) == {"body": '{"n":1}'}
    assert redacted({"body": request["body"][:-3]}, drop_fields=[path]) == {"body": "[unreadable]"}


def test_paths_into_outputs_and_tags():
    value = event(id=1, request={"a": 1}, outputs={"a": 2, "b": {"a": 3}}, tags={"a": "4"})

    def left(*paths):
        [line] = outcome(value, layout="envelope", drop_fields=paths).lines
        return line["request"], line["outputs"], line.get("tags")

    assert left("a") == ({}, {"a": 2, "b": {"a": 3}}, {"a": "4"})
    assert left("outputs.b.a", "tags.a") == ({"a": 1}, {"a": 2, "b": {}}, None)
    assert left("**.a") == ({}, {"b": {}}, None)


@pytest.mark.parametrize("form", REQUESTS)
def test_a_value_has_one_pseudonym_in_every_form_and_the_rest_stays(form):
    found = shape_call(REQUESTS[form](PEOPLE), RISKS, {"hmac_fields": ["age"], "drop_fields": ["plan"]})
    assert pairs(found) == [({"age": digest("30")}, RISKS[0]), ({"age": digest("41")}, RISKS[1])]
    assert pseudonymiser(b"key")(b"30") == digest("30")


@pytest.mark.parametrize("answer", RESPONSES)
@pytest.mark.parametrize("rules", [{"drop_outputs": ["risk"]}, {"drop_outputs": ["*"]}])
def test_rows_stay_rows_when_their_only_output_is_dropped(answer, rules):
    assert pairs(shape_call(PEOPLE, RESPONSES[answer](RISKS), rules)) == [(one, {}) for one in PEOPLE]


@pytest.mark.parametrize("form", REQUESTS)
def test_rows_stay_rows_when_all_their_fields_are_dropped(form):
    found = shape_call(REQUESTS[form](PEOPLE), RISKS, {"drop_fields": ["age", "plan"]})
    assert pairs(found) == [({}, one) for one in RISKS]


def test_embeddings_can_be_dropped_and_their_texts_stay_rows():
    response = {"object": "list", "data": [{"index": n, "embedding": [0.5]} for n in range(2)]}
    found = shape_call({"input": ["a", "b"]}, response, {"drop_outputs": ["embedding"]})
    assert pairs(found) == [({"input": "a"}, {}), ({"input": "b"}, {})]


@pytest.mark.parametrize("form", REQUESTS)
def test_sampling_finds_fields_in_rows(form):
    def kept(rows, **settings):
        return bool(shape_call(REQUESTS[form](rows), RISKS, settings))

    assert kept(PEOPLE, sample_pct=0, keep_when={"plan": ["free"]})
    assert not kept(PEOPLE, sample_pct=0, keep_when={"plan": ["none"]})
    users = [{"user": f"u{n}", "n": n} for n in range(12)]
    alone = [bool(run([event(request=one)], sample_pct=50, sample_key="user").lines) for one in users]
    assert [kept([one, one], sample_pct=50, sample_key="user") for one in users] == alone
    assert 0 < sum(alone) < 12


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Write to jo.o'neil+x@mail.example.org.", "Write to [email]."),
        ("a\nzoë@example.de\n", "a\n[email]\n"),
        ("+49 30 1234567, (415) 555-0134 or 415-555-0134", "[phone], [phone] or [phone]"),
        ("4111 1111 1111 1111 and 378282246310005", "[card] and [card]"),
        ("from 192.0.2.44 and 2001:db8::7", "from [ip] and [ip]"),
        ("see AC-1234", "see [account]"),
        *((text, text) for text in ("4111111111111112", "2026-01-31 23:59:59", "v1.2.3", "1769903999999")),
        *((text, text) for text in ("lodash@4.17.21", "vue@3.0.0-rc.10", "logo@2x.png", "Add::Face a[1::2]")),
        *((text, text) for text in ("+12.345678", "+52.520008 +13.404954", "+1234567.50")),
        ("jo@163.com +1.4155550134 +49.30.1234567 fe80::1", "[email] [phone] [phone] [ip]"),
    ],
)
def test_scrub(before, after):
    rules = {"scrub": ["email", "phone", "card", "ip"], "scrub_patterns": {"account": r"AC-\d+"}}
    value = event(id=1, request={"a": [{"b": before}]}, outputs={"y": before}, tags={"t": before})
    [line] = outcome(value, layout="envelope", **rules).lines
    assert (line["request"], line["outputs"], line["tags"]) == (
        {"a": [{"b": after}]},
        {"y": after},
        {"t": after},
    )


def test_a_stream_is_put_together_before_it_is_scrubbed():
    chunks = [{"choices": [{"delta": {"content": text}}]} for text in ("It is jo@exa", "mple.org")]
    assert shape_call({}, stream(*chunks), {"scrub": ["email"]})[0]["outputs"]["content"] == "It is [email]"


@pytest.mark.parametrize("pattern", ["(a", r"(a)\1", "a*"])
def test_a_pattern_that_cannot_work_is_refused(pattern):
    with pytest.raises(pydantic.ValidationError, match="pattern"):
        ModelSettings(scrub_patterns=[pattern])


def test_with_any_rule_an_error_is_only_the_name_of_its_status():
    answer = {"detail": [{"input": "a@b.org"}]}
    assert "a@b.org" in shape_call({}, answer, http_status=422)[0]["error"]
    assert (
        shape_call({}, answer, {"drop_fields": ["x"]}, http_status=422)[0]["error"] == "Unprocessable Content"
    )


def test_matches_are_counted_per_rule():
    rules = {"drop_fields": ["a", "typo"], "hmac_fields": ["b.c"], "drop_outputs": ["y"], "scrub": ["email"]}
    value = event(request={"a": 1, "b": [{"c": 1}, {"c": 2}], "d": "a@b.org"}, outputs={"y": 1})
    counts = {"drop:a": 3, "drop:typo": 0, "hmac:b.c": 6, "drop_output:y": 3, "scrub:email": 3}
    assert dict(run([value] * 3, **rules).matches) == counts


def test_a_rule_that_never_matches_is_warned_of_once(caplog):
    run([event()] * (PATIENCE - 1), drop_fields=["q", "typo"])
    assert not caplog.records
    run([event()] * 3 * PATIENCE, drop_fields=["q", "typo"])
    [record] = caplog.records
    assert record.levelno == logging.WARNING and "'drop:typo'" in record.message


def test_each_setting_comes_from_the_narrowest_table_that_has_it():
    models = tables(
        **{
            "fraud-v2": {"sample_pct": 5},
            "fraud-*": {"drop_fields": ["a"], "sample_salt": "s"},
            "*": {"layout": "rows", "drop_fields": ["b"]},
            "*-eu": {"scrub": ["ip"]},
        }
    )
    given = {"layout": "rows", "sample_salt": "s"}
    assert settings_of(models, "fraud-v2").model_dump(exclude_unset=True) == given | {"sample_pct": 5}
    assert settings_of(models, "fraud-eu").model_dump(exclude_unset=True) == given
    assert settings_of(models, "Fraud-v2").model_dump(exclude_unset=True) == {"layout": "rows"}


@pytest.mark.parametrize(
    ("model", "left"),
    [
        ("other", "bcd"),
        ("fraud-1", "cd"),
        ("fraud-v2", "d"),
        ("FRAUD_V2", "d"),
        ("own-1", "abd"),
        ("OWN-2", "ab"),
    ],
)
def test_the_rules_of_all_matching_tables_add_up(model, left):
    models = tables(
        **{
            "*": {"drop_fields": ["a"]},
            "fraud-*": {"drop_fields": ["b"]},
            "fraud-v2": {"drop_fields": ["c"]},
            "own-*": {"drop_fields": ["c"], "inherit": False},
            "own-2": {"drop_fields": ["d"]},
        }
    )
    lines = process(models, [event(model=model, request=dict.fromkeys("abcd", 1))] * 40)[0].lines
    assert {"".join(line).removesuffix("timestamp") for line in lines} == {left}


def test_every_kind_of_rule_adds_up():
    wide = {"scrub": ["email"], "scrub_patterns": ["AC-1"], "hmac_fields": ["u"], "drop_outputs": ["y"]}
    own = {"scrub": ["ip"], "scrub_patterns": {"code": "BC-2"}, "hmac_fields": ["v"], "drop_outputs": ["z"]}
    value = event(request={"q": "a@b.org 192.0.2.1 AC-1 BC-2", "U": 1, "v": 2}, outputs={"Y": 1, "z": 2})
    [line] = process(tables(**{"*": wide, "m": own}), [value])[0].lines
    del line["timestamp"]
    assert line == {"q": "[email] [ip] [redacted] [code]", "U": digest("1"), "v": digest("2")}


@pytest.mark.parametrize(
    "body", [b"<a><Email>a@b.org</Email></a>", b"EMAIL: a@b.org", b"2026,Email\n1,a@b.org"]
)
def test_text_that_names_a_field_in_another_case_is_not_kept(body):
    assert "a@b.org" not in str(shape_call(body, b"1", {"drop_fields": ["email"]}))


@pytest.mark.parametrize(("spelled", "model"), [("FraudV2", "FraudV2"), ("Ctr", "ctr"), ("CTR", "ctr")])
def test_a_variable_names_a_model(spelled, model, monkeypatch):
    monkeypatch.setenv(f"INFERLOG_MODELS__{spelled}__DROP_FIELDS", '["q"]')
    assert "q" not in process(load_settings().models, [event(model=model)])[0].lines[0]


@pytest.mark.parametrize(
    "variable",
    ["MODELS_CTR_DROP_FIELDS", "MODEL__CTR__DROP_FIELDS", "MODELS__CTR_DROP_FIELDS", "MODELS__C__DROP"],
)
def test_a_models_variable_that_sets_nothing_is_an_error(variable, monkeypatch):
    monkeypatch.setenv(f"INFERLOG_{variable}", '["q"]')
    with pytest.raises(SetupError):
        load_settings()


def test_other_unknown_variables_warn(monkeypatch, caplog):
    for name in ("LOGS_MAX_AGE", "PROXY_SERVICE_HOST", "PROXY_PORT_80_TCP_ADDR", "LOGS__MAX_AGE"):
        monkeypatch.setenv(f"INFERLOG_{name}", "5")
    load_settings()
    assert caplog.messages == ["INFERLOG_LOGS_MAX_AGE is no setting, and is ignored."]


@pytest.mark.parametrize("kind", ["text/csv; header=absent", "text/csv", None])
@pytest.mark.parametrize("top", [b"age,email", b"2026,email", b"Export,\n2026,email"])
def test_a_header_that_was_not_taken_for_one_hides_nothing(kind, top):
    [line] = shape_call(Captured(top + b"\n30,a@b.org\n", kind), b"1", {"drop_fields": ["email"]})
    assert line["request"] == {"age": 30} or line["request"]["input"].keys() == {"bytes", "sha256"}


def test_a_table_that_does_not_inherit_stops_only_tables_that_are_wider():
    own = {"drop_fields": ["c"], "inherit": False}
    models = tables(**{"*": {"drop_fields": ["a"]}, "*-eu": {"drop_fields": ["b"]}, "ranker-*": own})
    [line] = process(models, [event(model="ranker-eu", request=dict.fromkeys("abcd", 1))])[0].lines
    assert list(line) == ["a", "d", "timestamp"]


def test_prose_that_only_names_a_field_stays():
    request = {"chat": ["Which email: work or home?", "if a < b, email=on", "<b>my email</b>"]}
    request["chat"] += ["<|user|>Sum up this email: noon", '<div class="email">Hi</div>', "medium=email&x=1"]
    models = tables(m={"drop_fields": ["**.email"]})
    assert process(models, [event(request=request)])[0].lines[0]["chat"] == request["chat"]


@pytest.mark.parametrize(
    "form", ["e%6Dail=jo.miller&x", "a=b c&%45MAIL=jo.miller", "x&user%5Be%6dail%5D=jo.miller"]
)
def test_a_malformed_form_cannot_hide_a_name_by_escaping_it(form):
    for request, path in ((form.encode(), "email"), ({"body": f"n=1&{form}"}, "**.email")):
        assert "jo.miller" in str(shape_call(request, {}))
        assert "jo.miller" not in str(shape_call(request, {}, {"drop_fields": [path]}))
