"""An LLM's calls in the table, in `show`, in a chat set, and what they cost."""

import json
from datetime import UTC, datetime
from random import Random

import pytest
from genai_prices import Usage, calc_price
from genai_prices.data_snapshot import get_snapshot
from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionMessageParam
from pydantic import TypeAdapter

from inferlog.schemas.calls.protocols.llm.conversation import Conversation, tools_of
from tests.llm.calls import CASES, case_records, records_of, response_of
from tests.llm.test_lines import CHAT, COUNTS, chat_answer, odd_value_somewhere
from tests.pipeline.admin.erasure.test_erase import erase, holders
from tests.pipeline.tables.stores import Logs, event
from tests.pipeline.training.sets.sets import Made

LAYOUTS = ("envelope", "mly", "rows")
PNG = "iVBORw0KGgoAAAANSUhEUg=="
MESSAGE, TOOL = TypeAdapter(ChatCompletionMessageParam), TypeAdapter(ChatCompletionFunctionToolParam)


def logs_of(folder, records, layout="envelope", **settings):
    return Logs(folder, models={"m": {"layout": layout}}, **settings).commit(records)


@pytest.fixture(scope="module", params=LAYOUTS)
def logs(request, tmp_path_factory):
    return logs_of(tmp_path_factory.mktemp("llm"), case_records(), request.param)


def chats_of(logs):
    """The set's lines by their calls' ids. Each fits the types of OpenAI's own client."""
    made = Made(logs, "--format", "chat", "--split", "time:100")
    ids, chats = (
        map(json.loads, (made.folder / name).read_text().splitlines())
        for name in ("train.ids", "train.jsonl")
    )
    found = {one["id"]: chat for one, chat in zip(ids, chats, strict=True)}
    for chat in found.values():
        assert (
            chat.keys() <= {"messages", "tools", "parallel_tool_calls"}
            and chat["messages"][-1]["role"] == "assistant"
        )
        for message in chat["messages"]:
            checked = MESSAGE.validate_python(message)
            assert {key: one if type(one) is str else list(one) for key, one in checked.items()} == message
            assert message["role"] in ("system", "user", "assistant", "tool")
        assert all(TOOL.validate_python(tool) == tool for tool in chat.get("tools", []))
    return found, made.provenance["left_out"]


def without_nulls(value):
    if type(value) is dict:
        return {key: without_nulls(one) for key, one in value.items() if one is not None}
    return list(map(without_nulls, value)) if type(value) is list else value


def test_the_examples_rows(logs):
    for id, messages, content, version, response_id, failed, kept, *counts in logs.sql(
        "SELECT id, messages, outputs.content, model_version, response_id, error NOTNULL,"
        f"request.messages NOTNULL, {', '.join(f'outputs.{name}' for name in COUNTS)} FROM m"
    ):
        expect = CASES[id]["expect"]
        assert [one["role"] for one in messages] == expect["roles"], id
        assert [one["text"] for one in messages if one["role"] == "user"][-1] == expect["last_user_text"]
        assert (content, version) == (expect.get("content"), expect["served_model"])
        assert (response_id, failed) == (expect.get("response_id"), expect.get("error", False))
        assert all(count == expect.get(name, count) for name, count in zip(COUNTS, counts, strict=True))
        assert kept == ("messages" in CASES[id]["request"])
    assert logs.sql("SELECT count(*), sum(outputs.prompt_tokens) FROM m") == [(20, 5803)]
    assert logs.sql("SELECT id, rescued FROM m WHERE rescued NOTNULL") == []


def test_show_gives_back_each_request_and_takes_the_providers_id(logs):
    for name, case in CASES.items():
        [row] = json.loads(logs.run("show", case["expect"].get("response_id", name), "--json").stdout)["rows"]
        assert (row["id"], row["request"]) == (name, without_nulls(case["request"]))


def test_show_prints_a_conversation(logs):
    assert [line for line in logs.run("show", "msg_amA21").stdout.splitlines() if line[:2] == "  "][:7] == [
        "  system         You work at a library desk.",
        "  user           Reserve The Salt Almanac for me.",
        "  assistant      I will look it up.",
        '  assistant      calls lookup({"title":"The Salt Almanac"})',
        "  tool           copy 7314 is on the shelf",
        "  answer         It is in, so I am reserving it.",
        '  answer         calls reserve({"copy":7314})',
    ]


def test_a_message_cannot_drive_the_terminal_or_pass_for_another(tmp_path):
    request = {"messages": [{"role": "user", "content": "a\x1b[2J\r\n  answer         b"}]}
    shown = logs_of(tmp_path, records_of("a", request, chat_answer({"content": "c"}))).run("show", "a").stdout
    assert "\x1b" not in shown and "\r" not in shown and shown.count("\n  answer") == 1


def test_the_examples_chat_set(logs):
    chats, left_out = chats_of(logs)
    assert chats.keys() == {name for name, case in CASES.items() if case["expect"]["in_chat_set"]}
    for name, chat in chats.items():
        expect = CASES[name]["expect"]
        assert [one["role"] for one in chat["messages"]] == [*expect["roles"], "assistant"]
        assert chat["messages"][-1].get("content") == expect.get("content")
    assert left_out == {"cut_short": 1}
    [tool] = chats["gemini-generate"]["tools"]
    assert tool["function"]["parameters"] == {"type": "object", "properties": {"hour": {"type": "integer"}}}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_event_with_a_providers_answer_has_the_row_of_the_captured_call(tmp_path, layout):
    whole = {name: case for name, case in CASES.items() if len(case["chunks"]) == 1}
    events = [
        event(case["request"], json.loads(response_of(case).data), id=name) for name, case in whole.items()
    ]
    query = "SELECT id, model_version, response_id, messages, to_json(outputs) FROM m ORDER BY id"
    captured = [
        one for name, case in whole.items() for one in records_of(name, case["request"], response_of(case))
    ]
    assert logs_of(tmp_path / "a", events, layout).sql(query) == logs_of(tmp_path / "b", captured).sql(query)


def test_each_tools_schema_is_json_in_one_column(tmp_path):
    schemas = [{"type": "object", "properties": {f"field_{n}": {"type": "string"}}} for n in range(1100)]
    tools = [[{"type": "function", "function": {"name": "f", "parameters": one}}] for one in schemas]
    events = [
        event(CHAT | {"tools": own}, chat_answer({"content": "a"}), id=n) for n, own in enumerate(tools)
    ]
    found = logs_of(tmp_path, events).sql(
        "SELECT request.tools[1].function.parameters, rescued FROM m ORDER BY id::INTEGER"
    )
    assert [(json.loads(text), rescued) for text, rescued in found] == [(one, None) for one in schemas]


def test_text_that_looks_like_a_list_of_parts_stays_text(tmp_path):
    contents = ['[{"type":"text","text":"a"}]', [{"type": "text", "text": "a"}], "[INST] a"]
    request = {"messages": [{"role": "user", "content": one} for one in contents]}
    logs = logs_of(tmp_path, records_of("a", request, chat_answer({"content": "b"})))
    assert json.loads(logs.run("show", "a", "--json").stdout)["rows"][0]["request"] == request
    assert logs.sql("SELECT [one.text FOR one IN messages] FROM m") == [([contents[0], "a", "[INST] a"],)]


def test_one_odd_item_does_not_empty_its_list(tmp_path):
    odd = {"xs": [1, "two", 3], "items": [{"n": 1, "s": "a"}, {"n": "two", "s": "b"}]}
    logs = logs_of(tmp_path, [event(odd, id="a")])
    assert logs.sql("SELECT request FROM m") == [
        ({"xs": [1, None, 3], "items": [{"n": 1, "s": "a"}, {"n": None, "s": "b"}]},)
    ]
    assert json.loads(logs.run("show", "a", "--json").stdout)["rows"][0]["request"] == odd


def test_erasing_finds_a_tools_argument_also_when_only_the_table_has_it(tmp_path):
    logs = logs_of(tmp_path, case_records())
    logs.sql("FROM m")
    for path in tmp_path.glob("logs/**/*.gz"):
        path.unlink()
    erase(logs, "--where", "request.messages.content.input.title=The Salt Almanac")
    assert holders(logs, "Salt Almanac") == [] and logs.sql("SELECT count(*) FROM m") == [(19,)]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, *calls):
    message = {"role": "assistant"} | ({"content": text} if text else {})
    made = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": "{}"}} for id, name in calls
    ]
    return message | ({"tool_calls": made} if calls else {})


def result(id, text):
    return {"role": "tool", "content": text, "tool_call_id": id}


LOOK = user(
    [
        {"type": "text", "text": "look"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}},
    ]
)
PICTURES = {
    "anthropic": {
        "messages": [
            user([LOOK["content"][0], {"type": "image", "source": {"media_type": "image/png", "data": PNG}}])
        ]
    },
    "responses": {
        "model": "m",
        "input": [
            user(
                [
                    {"type": "input_text", "text": "look"},
                    {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"},
                ]
            )
        ],
    },
    "gemini": {
        "contents": [{"parts": [{"text": "look"}, {"inline_data": {"mime_type": "image/png", "data": PNG}}]}]
    },
    "ollama": {"prompt": "look", "images": [PNG]},
}
CALLS = [{"functionCall": {"name": name}} for name in "fg"]
RESULTS = [{"functionResponse": {"name": name, "response": {"of": name}}} for name in "gf"]
WHOLE = {name: (request, [LOOK, assistant("ok")]) for name, request in PICTURES.items()} | {
    "the base64 of URLs": (
        {"contents": [{"parts": [{"inlineData": {"mimeType": "image/jpeg", "data": "_9j_4A-Q"}}]}]},
        [
            user([{"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,/9j/4A+Q"}}]),
            assistant("ok"),
        ],
    ),
    "two turns": (
        {"messages": [user("a"), assistant("b"), assistant("c"), user("d")]},
        [user("a"), assistant("b\n\nc"), user("d"), assistant("ok")],
    ),
    "words put in its mouth": (
        {"messages": [user("a"), assistant("It is ")]},
        [user("a"), assistant("It is ok")],
    ),
    "system blocks and thinking": (
        {
            "system": [{"type": "text", "text": "s", "cache_control": {"type": "ephemeral"}}],
            "messages": [
                user("a"),
                assistant([{"type": "thinking", "thinking": "t"}, {"type": "text", "text": "b"}]),
                user("c"),
            ],
        },
        [{"role": "system", "content": "s"}, user("a"), assistant("b"), user("c"), assistant("ok")],
    ),
    "calls without ids": (
        {
            "contents": [
                {"parts": [{"text": "a"}]},
                {"role": "model", "parts": CALLS},
                {"role": "user", "parts": RESULTS},
            ]
        },
        [
            *(user("a"), assistant(None, ("call_1", "f"), ("call_2", "g"))),
            *(result("call_2", '{"of":"g"}'), result("call_1", '{"of":"f"}'), assistant("ok")),
        ],
    ),
    "parallel items": (
        {
            "input": [
                *(user("a"), {"type": "reasoning", "summary": []}),
                *(
                    {"type": "function_call", "call_id": name, "name": name, "arguments": "{}"}
                    for name in "fg"
                ),
                *({"type": "function_call_output", "call_id": name, "output": "r"} for name in "fg"),
            ]
        },
        [
            user("a"),
            assistant(None, ("f", "f"), ("g", "g")),
            result("f", "r"),
            result("g", "r"),
            assistant("ok"),
        ],
    ),
}
LEFT_OUT = {
    "stored": {"input": "a", "previous_response_id": "r"},
    "document": {"messages": [user([{"type": "document", "source": {}}])]},
    "picture by its id": {"model": "m", "input": [user([{"type": "input_image", "file_id": "f"}])]},
    "no result": {"messages": [user("a"), assistant(None, ("c", "f")), user("b")]},
    "no call": {"messages": [user("a"), result("c", "r")]},
    "empty": {"messages": [user("")]},
}


def test_other_chats_are_valid_and_whole_or_left_out_and_counted(tmp_path):
    requests = {name: request for name, (request, _) in WHOLE.items()} | LEFT_OUT
    records = [
        r for name, one in requests.items() for r in records_of(name, one, chat_answer({"content": "ok"}))
    ]
    said = [{"type": "message", "content": [{"text": "o"}]}]
    for status in ("cancelled", "in_progress"):
        records += records_of(
            status,
            {"model": "m", "input": "a"},
            {"id": status, "object": "response", "status": status, "output": said},
        )
    drawn = {"parts": [{"text": "Here:"}, {"inlineData": {"mimeType": "image/png", "data": PNG}}]}
    records += records_of("drawn", CHAT, {"candidates": [{"content": drawn, "finishReason": "STOP"}]})
    chats, left_out = chats_of(logs_of(tmp_path, records))
    assert {name: chat["messages"] for name, chat in chats.items()} == {
        name: one for name, (_, one) in WHOLE.items()
    }
    assert left_out == {"cut_short": 2, "invalid_chat": 3, "not_whole": 4}


def test_any_odd_request_has_a_row_and_breaks_no_command(tmp_path):
    rng = Random(0)
    requests = [*(case["request"] for case in CASES.values()), *(request for request, _ in WHOLE.values())]
    odd = [odd_value_somewhere(rng, odd_value_somewhere(rng, rng.choice(requests))) for _ in range(6000)]
    odd = [request for request in odd if type(request) is dict]
    for request in odd:
        Conversation(request), tools_of(request)
    events = [event(one, chat_answer({"content": "ok"}), id=n) for n, one in enumerate(odd[:1500])]
    logs = logs_of(tmp_path, events)
    assert logs.sql("SELECT count(DISTINCT id) FROM m") == [(1500,)] and len(chats_of(logs)[0]) > 300
    assert all(logs.run("show", str(n)).exit_code == 0 for n in range(10))


def billed(id, model, usage, moment, **more):
    answer = chat_answer({"content": "a"}) | {"model": model, "usage": usage} | more
    return event(CHAT, answer, id=id, time_ms=int(moment.timestamp() * 1000))


def test_costs_are_those_that_genai_prices_calculates(tmp_path):
    rng, events, expected = Random(0), [], {}
    for name in sorted({model.id for provider in get_snapshot().providers for model in provider.models}):
        for number in range(3):
            prompt, tier = rng.choice([900, 300_000]), rng.choice(["default", "flex", "priority"])
            moment = datetime(
                2025 + number, rng.choice([1, 9]), 1, rng.randrange(24), rng.randrange(60), tzinfo=UTC
            )
            used = Usage(input_tokens=prompt, cache_read_tokens=500, cache_write_tokens=90, output_tokens=70)
            try:
                price = calc_price(
                    used,
                    name,
                    provider_id="openai"
                    if name.startswith(("text-embedding-3", "text-embedding-ada"))
                    else None,
                    genai_request_timestamp=moment,
                    price_context={"service_tier": tier},
                )
            except LookupError:
                break
            usage = {"prompt_tokens": prompt, "completion_tokens": 70}
            usage["prompt_tokens_details"] = {"cached_tokens": 500, "cache_write_tokens": 90}
            events.append(billed(f"{name}/{number}", name, usage, moment, service_tier=tier))
            expected[events[-1]["id"]] = float(price.total_price)
    found = dict(logs_of(tmp_path, events).sql("SELECT id, cost FROM m WHERE cost NOTNULL"))
    assert len(found) > 500 and found == pytest.approx({id: expected[id] for id in found})
    assert len(found) > 0.95 * sum(map(bool, expected.values())) and found["text-embedding-3-small/0"]


def test_own_prices_come_first_and_an_unknown_model_costs_null(tmp_path):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 400}}
    names = ["heron-2", "heron-3", "gpt-4o", "it's unknown", "deepseek-r1:8b"]
    prices = {"heron-*": {"input": 2, "output": 10}, "heron-3": {"input": 2, "output": 10, "cached": 1}}
    events = [billed(name, name, usage, datetime(2026, 1, 1, tzinfo=UTC)) for name in names]
    logs = logs_of(tmp_path, events, prices=prices | {"gpt-4o": {"input": 0}})
    found = dict(logs.sql("SELECT model_version, sum(cost) FROM m GROUP BY 1"))
    assert [found[name] for name in names] == [pytest.approx(0.003), pytest.approx(0.0026), 0, None, None]
    assert logs.commit([event({"x": 1}, model="n")]).sql("SELECT cost, messages FROM m", "n") == [
        (None, None)
    ]
