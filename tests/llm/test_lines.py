"""Every provider's answer, whole or streamed, gives the same members in a line."""

import gzip
import json
import zlib
from random import Random

import pytest

from inferlog.agents.logs.settings import ModelSettings
from inferlog.agents.logs.shaping import LogShaper
from inferlog.client.first_token import FirstToken
from tests.agents.logs.running import Captured, event, outcome, run_call, shape_call, strict
from tests.agents.logs.test_limits import mutate
from tests.agents.logs.test_wire import ENVELOPE
from tests.llm.calls import CASES, PATHS, Said, response_of, sse
from tests.llm.sdks import summary, summary_of_line

COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens")
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
ADDRESS, KEY = "jo.doe@example.org", "sk-ant-api03-" + "aB3d" * 24
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
each_provider = pytest.mark.parametrize("provider", PATHS)


def line_of(response, request=CHAT, facts=None, **settings):
    [line] = shape_call(request, response, settings, http_status=200, **facts or {})
    return line


def chat_answer(message, **more):
    return {"model": "m", "choices": [{"message": message, "finish_reason": "stop"} | more]}


@each_case
def test_an_example_gives_what_it_expects(case):
    line, expect = line_of(response_of(case), case["request"]), case["expect"]
    ENVELOPE.validate(line)
    for name in ("content", "reasoning", "finish_reason"):
        assert line["outputs"].get(name) == expect.get(name), name
    for name in COUNTS:
        assert line["outputs"].get(name) == expect.get(name, line["outputs"].get(name)), name
    calls = [(call["name"], call["arguments"]) for call in expect.get("tool_calls", [])]
    assert summary_of_line(line)["calls"] == calls
    assert (line.get("response_id"), line["model_version"]) == (
        expect.get("response_id"),
        expect["served_model"],
    )
    assert ("error" in line) == expect.get("error", False) and line["request"] == case["request"]
    assert all(text in json.dumps(line) for text in expect.get("keeps", []))
    if secret := expect.get("secret"):
        scrubbed = line_of(response_of(case), case["request"], scrub=["email"])
        assert scrubbed["outputs"]["content"] == expect["content"].replace(secret, "[email]")


@pytest.mark.parametrize(
    "name", [name for name in CASES if "first_token_ms_at_least" in CASES[name]["expect"]]
)
@pytest.mark.parametrize("form", ["as sent", "a byte at a time", "gzip"])
def test_the_first_token_comes_with_the_first_chunk_that_has_one(name, form):
    case = CASES[name]
    finder = FirstToken("gzip" * (form == "gzip"), "streamGenerateContent" in case["path"])
    packer, waited = zlib.compressobj(wbits=31), 0
    for delay, text in case["chunks"]:
        waited, data = waited + delay, text.encode()
        data = packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH) if form == "gzip" else data
        if any(map(finder.is_in, [bytes([byte]) for byte in data] if "byte" in form else [data])):
            break
    assert waited == case["expect"]["first_token_ms_at_least"]


@pytest.mark.parametrize(
    ("chunks", "number"),
    [
        ([b": hello\n\n", b"event: ping\r\ndata: 12:00\r\n\r\n", b"data: Hi\n\n"], 2),
        ([b'data: {"token": {"text": "Hi"}}\n\n'], 0),
        ([b"Hi", b" there"], 0),
        ([sse([{"choices": []}]), sse([{"choices": [{"delta": {"tool_calls": [{"index": 0}]}}]}])], 1),
        ([sse([{"type": "response.created", "response": {"instructions": [{"text": "Be brief."}]}}])], None),
        (
            [sse([{"choices": [{"delta": {"role": "assistant"}}]}, {"error": "down"}]), b"data: [DONE]\n\n"],
            None,
        ),
    ],
)
def test_a_role_a_ping_or_an_error_is_no_token(chunks, number):
    finder = FirstToken("", False)
    assert next((n for n, chunk in enumerate(chunks) if finder.is_in(chunk)), None) == number


@each_provider
def test_a_stream_gives_all_that_was_said(provider):
    for seed in range(60):
        said = Said(Random(seed))
        line = line_of(said.stream(provider))
        assert summary_of_line(line) == summary(
            said.text, said.thought, said.calls, said.prompt, said.completion
        )
        assert (
            line["outputs"]["finish_reason"] == ("tool_calls" if said.calls else "stop")
            and "error" not in line
        )
        assert line["outputs"].get("cached_tokens") == (None if provider == "ollama" else said.cached)


@each_provider
def test_a_stream_that_ends_anywhere_has_failed_or_is_whole_and_is_scrubbed(provider):
    said = Said(Random(3), f"Write to {ADDRESS} today")
    stream, failed = said.stream(provider), 0
    first = stream.data.index(b"}\n") + 2
    for end in range(first, len(stream.data), 7):
        line = line_of(stream._replace(data=stream.data[:end]), scrub=["email"])
        content = line["outputs"]["content"] or ""
        assert "Write to [email] today".startswith(content) or said.text.startswith(content)
        assert "error" in line or content == "Write to [email] today"
        assert ADDRESS not in json.dumps(line)
        failed += "error" in line
    assert failed > 20


@each_provider
def test_a_caller_may_hang_up_once_the_answer_is_finished_but_not_before(provider):
    stream, facts = Said(Random(1)).stream(provider), {"error": "the caller hung up"}
    whole = stream._replace(data=stream.data.removesuffix(b"data: [DONE]\n\n"))
    begun = stream._replace(data=stream.data[: stream.data.index(b"}\n") + 2])
    assert "error" not in line_of(whole, facts=facts)
    assert line_of(begun, facts=facts)["error"] == "the caller hung up"


@each_provider
def test_a_key_that_the_stream_cuts_up_is_masked(provider):
    for seed in range(10):
        line = line_of(Said(Random(seed), f"Use {KEY} now").stream(provider))
        assert line["outputs"]["content"] == "Use [secret] now" and "aB3d" not in json.dumps(line)


@each_provider
def test_a_rule_names_the_same_member_for_every_provider(provider):
    said = next(one for one in (Said(Random(seed)) for seed in range(99)) if one.calls and one.thought)
    for name in ("content", "reasoning", "tool_calls"):
        before, after = (
            line_of(said.stream(provider), drop_outputs=names)["outputs"] for names in ([], [name])
        )
        assert before.keys() - after.keys() - {"extra"} == {name}
    line = line_of(said.stream(provider), drop_fields=["**.q"])
    assert [given for _, given in summary_of_line(line)["calls"]] == [
        {"n": given["n"]} for _, given in said.calls
    ]


@pytest.mark.parametrize(
    ("name", "path", "gone"),
    [
        ("openai-usage-details", "choices.message.content", "Two crews"),
        ("openai-usage-details", "choices", "Two crews"),
        ("openai-usage-details", "message", "Two crews"),
        ("openai-annotations", "annotations", "Lantern fair programme"),
        ("openai-annotations", "content", "Lantern fair programme"),
        ("responses-items", "output", "Otter Ridge is open"),
        ("anthropic-message", "content.input.copy", "7314"),
        ("anthropic-stream", "output.delta.thinking", "six minutes"),
        ("gemini-sse", "output", "crystals"),
        ("gemini-generate", "candidates.content.parts.functionCall.args.hour", "hour"),
        ("ollama-chat", "message.content", "Friday"),
        ("ollama-generate", "response", "Drizzle"),
    ],
)
def test_a_rule_may_use_the_providers_own_path(name, path, gone):
    before, after = (line_of(response_of(CASES[name]), drop_outputs=paths) for paths in ([], [path]))
    assert gone in json.dumps(before["outputs"]) and gone not in json.dumps(after["outputs"])


def test_such_a_path_takes_nothing_else_from_an_ordinary_model():
    line = line_of({"message": "a", "content": "b"}, drop_outputs=["message"])
    assert line["outputs"] == {"content": "b"}


@pytest.mark.parametrize("layout", ["envelope", "mly", "rows"])
@pytest.mark.parametrize(("secret", "rules"), [(ADDRESS, {"scrub": ["email"]}), (KEY, {})])
def test_no_list_of_tokens_keeps_what_the_text_loses(layout, secret, rules):
    def answer(text):
        return chat_answer(
            {"content": text}, logprobs={"content": [{"token": text[:9]}, {"token": text[9:]}]}
        )

    assert "logprobs" in json.dumps(line_of(answer("nothing to hide"), layout=layout))
    assert secret[9:] not in json.dumps(line_of(answer(secret), layout=layout, **rules))
    generated = {"model": "m", "response": "", "done": True, "context": [901, 44]}
    assert "901" not in json.dumps(line_of(generated, {"prompt": secret}, layout=layout, **rules))
    if rules:
        assert secret[9:] not in json.dumps(
            outcome(event(id=1, outputs=answer(secret)), layout=layout, **rules).lines
        )


@pytest.mark.parametrize("is_stream", [False, True])
def test_llama_cpps_own_route_gives_the_record_without_its_tokens(is_stream):
    def piece(text):
        return {"content": text, "tokens": [90171], "completion_probabilities": [{"token": text[9:]}]}

    end = {"stop": True, "stop_type": "limit", "model": "s", "tokens_predicted": 2, "tokens_evaluated": 5}
    events = [piece(text) | {"stop": False, "tokens_predicted": 1} for text in (KEY[:20], KEY[20:])]
    line = line_of(sse([*events, {"content": ""} | end]) if is_stream else piece(KEY) | end, {"prompt": "a"})
    assert line["outputs"] == {
        **{"content": "[secret]", "finish_reason": "length", "prompt_tokens": 5, "completion_tokens": 2},
        "extra": {"stop_type": "limit"},
    }
    assert line["model_version"] == "s" and "error" not in line
    assert line_of(sse(events), {"prompt": "a"})["error"]


def test_a_rule_takes_ollamas_earlier_conversation_in_tokens():
    asked, answer = {"prompt": "a", "context": [901, 44]}, {"model": "m", "response": "b", "done": True}
    assert line_of(answer, asked)["request"] == asked
    assert line_of(answer, asked, scrub=["email"])["request"]["context"] == "[tokens]"


def test_scrubbing_sees_past_the_escapes_in_a_tools_arguments():
    text = "Hi\njosé@example.org\n4111 1111 1111 1111\t10.1.2.3\n@team.all"
    arguments = json.dumps({"body": text, "inner": json.dumps([text])})
    calls = [{"function": {"name": "f", "arguments": one}} for one in (arguments, arguments[:-3])]
    line = line_of(chat_answer({"tool_calls": calls}), scrub=["email", "card", "ip"])
    whole, cut = (call["function"]["arguments"] for call in line["outputs"]["tool_calls"])
    scrubbed = "Hi\n[email]\n[card]\t[ip]\n@team.all"
    assert json.loads(whole)["body"] == json.loads(json.loads(whole)["inner"])[0] == scrubbed
    assert not any(part in cut for part in ("example.org", "4111", "10.1.2.3"))


def test_the_requests_rules_reach_what_the_answer_repeats():
    answer = {"object": "response", "output": [], "user": "u-17", "metadata": {"email": ADDRESS, "more": 1}}
    request = {"model": "m", "input": "Hi", "user": "u-17", "metadata": {"email": ADDRESS}}
    text = json.dumps(line_of(answer, request, hmac_fields=["user"], drop_fields=["metadata.email"]))
    assert "u-17" not in text and ADDRESS not in text and '"more"' in text


def test_a_field_that_no_reader_knows_is_kept_also_from_a_stream():
    deltas = [
        {"content": "a", "audio": {"id": "x", "transcript": text}} for text in ("to jo@exa", "mple.org")
    ]
    events = [{"choices": [{"delta": delta}], "citations": ["https://a.example"]} for delta in deltas]
    line = line_of(
        sse([*events, {"choices": [], "timings": {"ms": 3}}]) + b"data: [DONE]\n\n", scrub=["email"]
    )
    assert line["outputs"]["extra"] == {
        "choices": [{"message": {"audio": {"id": "x", "transcript": "to [email]"}}}],
        "citations": ["https://a.example"],
        "timings": {"ms": 3},
    }


def test_a_version_that_the_call_names_comes_before_the_served_model():
    line = line_of(chat_answer({"content": "a"}), facts={"model_version": "7"})
    assert (line["model_version"], line["outputs"]["extra"]) == ("7", {"model": "m"})


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (
            {"promptFeedback": {"blockReason": "SAFETY"}, "usageMetadata": {"promptTokenCount": 3}},
            "content_filter",
        ),
        (
            {"candidates": [{"finishReason": "MAX_TOKENS"}], "usageMetadata": {"promptTokenCount": 3}},
            "length",
        ),
        ({"candidates": [{"content": {"parts": []}, "finish_reason": "RECITATION"}]}, "content_filter"),
        ({"type": "message", "content": [], "stop_reason": "refusal"}, "content_filter"),
        ({"object": "response", "output": [], "status": "incomplete"}, "length"),
        ({"model": "m", "response": "a", "done": True, "done_reason": "length"}, "length"),
    ],
)
def test_finish_reasons_are_in_openais_words(answer, reason):
    line = line_of(gzip.compress(json.dumps(answer).encode()))
    assert line["outputs"]["finish_reason"] == reason and "error" not in line


def test_failures_that_come_with_the_status_200():
    failed = {"object": "response", "status": "failed", "output": [], "error": {"message": "boom"}}
    created = {"type": "response.created", "response": {"status": "in_progress"}}
    for response in (
        failed,
        sse([{"type": "response.failed", "response": failed}]),
        sse([created, {"type": "error", "message": "boom"}]),
        Captured(b'{"error":"boom"}\n', "application/x-ndjson"),
        [{"candidates": [{"content": {"parts": [{"text": "a"}]}}]}, {"error": {"message": "boom"}}],
    ):
        assert line_of(response)["error"] == "boom"


@pytest.mark.parametrize(
    "outputs",
    [
        {"candidates": [{"id": 1}]},
        {"done": True, "reward": 1},
        {"object": "cat"},
        {"choices": ["a"], "model": "m"},
    ],
)
def test_an_ordinary_models_outputs_stay_as_they_are(outputs):
    assert line_of(outputs, {"x": 1})["outputs"] == outputs


def odd_value_somewhere(rng, value):
    if type(value) not in (dict, list) or not value or rng.random() < 0.15:
        return rng.choice([None, 1, 1.5, True, "", "x", [], [1], [[]], [{}], {}, {"index": []}, {"type": {}}])
    key = rng.choice(list(value) if type(value) is dict else range(len(value)))
    value = value.copy()
    value[key] = odd_value_somewhere(rng, value[key])
    return value


def test_a_damaged_or_odd_answer_gives_a_line_or_an_error_of_ours():
    rng, kept = Random(0), 0
    rules = {"drop_fields": ["**.q"], "hmac_fields": ["outputs.content"], "scrub": ["email"]}
    shapers = [LogShaper({"*": ModelSettings(**own)}, b"key") for own in ({}, rules)]
    wholes = [json.loads(response_of(one).data) for one in CASES.values() if len(one["chunks"]) == 1]
    for _ in range(1500):
        provider, said = rng.choice(list(PATHS)), Said(rng)
        events = getattr(said, f"_{provider}")()
        for data in (
            mutate(rng, said.stream(provider).data),
            sse([odd_value_somewhere(rng, one) if rng.random() < 0.3 else one for one in events]),
            json.dumps(odd_value_somewhere(rng, rng.choice(wholes))).encode(),
        ):
            sink = run_call(CHAT, data, agent=rng.choice(shapers))
            assert not any(detail.startswith("unexpected") for _, detail in sink.rejects), data
            kept += all(strict(text.replace(b"9" * 4000, b"9")) for text in sink.texts) and not sink.rejects
    assert kept > 4000


@pytest.mark.parametrize(
    "data",
    [
        sse([{"choices": [{"delta": {"content": "a"}}]}]) * (2**17 + 1),
        b'data: {"choices":[],"x":%b}\n\n' % (b"[" * 200 + b"]" * 200),
        b'data: {"choices":[],"x":%b}\n\n' % (b"[" * 100_000 + b"]" * 100_000),
        b'data: {"choices":[],"x":[%b1]}\n\n' % (b"1," * 2**21),
        sse([{"choices": [{"index": n, "delta": {}} for n in range(2**13 + 1)]}]),
        sse([{"choices": [{"delta": {"tool_calls": [{"index": n} for n in range(2**13 + 1)]}}]}]),
    ],
    ids=["events", "nesting", "more nesting", "values", "choices", "tool calls"],
)
def test_a_stream_past_a_limit_is_refused_or_if_large_logged_as_its_hash(data):
    """As a file it could hold a key in pieces."""
    sink, is_large = run_call(CHAT, data), len(data) > 1_000_000
    assert (
        not sink.files
        and [line["outputs"]["output"]["bytes"] for line in sink.lines] == [len(data)] * is_large
    )
    assert [("limit" in detail or "nested" in detail) for _, detail in sink.rejects] == [True] * (
        not is_large
    )
