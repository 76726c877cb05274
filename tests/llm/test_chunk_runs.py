"""A stream whose runs of chunks are merged gives the answer that all its chunks give."""

import json
from random import Random

import pytest

from benchmarks.workloads import WORKLOADS
from inferlog.schemas.calls.body import RESPONSE
from inferlog.schemas.calls.protocols import event_stream, read_body
from inferlog.schemas.calls.protocols.llm.chunk_runs import merged_chunks
from tests.agents.logs.test_wire import CASES, halves
from tests.llm.calls import WORDS
from tests.schemas.test_usual_bodies import damaged, result

# What a chunk, its choice and its delta may have beside a piece of text.
IN_CHUNK = [
    {"created": 2},
    {"usage": None},
    {"usage": {"prompt_tokens": 1}},
    {"model": 'a"b'},
    {"content": "x"},
]
IN_CHUNK += [{"text": "t"}, {"error": "boom"}, {"type": "error"}, {"candidates": [1]}, {"choices": [1]}]
IN_CHUNK += [{"choices": []}, {"choices": None}, {"a": {"delta": {"b": "c"}}}, {"type": "message_start"}]
IN_CHOICE = [
    {"index": 1},
    {"logprobs": None},
    {"logprobs": {"content": [1]}},
    {"token_ids": [1]},
    {"text": "t"},
]
IN_CHOICE += [{"finish_reason": "stop"}, {"filter": {"hate": False}}, {"text": ["a"]}, {"delta": "d"}]
IN_DELTA = [{"role": "assistant"}, {"role": ["a"]}, {"content": None}, {"content": ""}, {"content": "c"}]
IN_DELTA += [{"content": [{"text": "a"}]}, {"reasoning": "r"}, {"refusal": "no"}, {"tool_calls": []}]
IN_DELTA += [{"tool_calls": [{"id": "a", "function": {"arguments": "1"}}]}, {"a": {"content": "b"}}]


def random_stream(rng):
    style = rng.choice([{}, {"separators": (",", ":"), "ensure_ascii": False}])
    events, is_padded = [], rng.random() < 0.3
    for _ in range(rng.randint(1, 4)):
        key = rng.choice(["content"] * 4 + ["reasoning_content", "reasoning", "text"])
        chunk, choice, delta = (
            rng.choice(own) if rng.random() < 0.2 else {} for own in (IN_CHUNK, IN_CHOICE, IN_DELTA)
        )
        for word in rng.choices(
            [*WORDS, "", '","', "\ud83d"], [9] * len(WORDS) + [3, 3, 1], k=rng.choice([1, 2, 3, 4, 5, 8, 12])
        ):
            piece = {"text": word} if key == "text" else {"delta": {key: word} | delta}
            whole = {"id": "a", "choices": [{"index": 0} | piece | choice]} | chunk
            padding = {"obfuscation": rng.choice(["", "aB3", "x", '"'])} if is_padded else {}
            text = json.dumps(whole | padding, **style).encode(errors="backslashreplace")
            odd = [damaged(rng, text), text.replace(b'\\"', b'"'), text.replace(b'"c', b'"\\u0063'), b"1"]
            events.append(rng.choice(odd) if rng.random() < 0.03 else text)
    return b"".join(b"data: %b\n\n" % event for event in (*events, *[b"[DONE]"] * rng.randrange(2)))


def events_of(stream):
    return [event for event in event_stream._events(stream) if event != b"[DONE]"]


@pytest.mark.parametrize("seed", range(2))
def test_merged_chunks_make_the_same_answer(seed, monkeypatch):
    rng = Random(seed)
    streams = [random_stream(rng) for _ in range(1200)]
    streams += [body.data for case in CASES if (body := halves(case)[1]) and body.data.startswith(b"data:")]
    fast = [result(read_body, stream, RESPONSE, "text/event-stream") for stream in streams]
    assert sum(0 < len(merged_chunks(events)) < len(events) for events in map(events_of, streams)) > 400
    assert sum(bool(event_stream.usual_chat(stream)) for stream in streams) > 400
    assert sum(event_stream.shortened(stream) != stream for stream in streams) > 30
    monkeypatch.setattr(event_stream, "merged_chunks", lambda events: [])
    for stream, found in zip(streams, fast, strict=True):
        assert found == result(read_body, stream, RESPONSE, "text/event-stream"), stream


def test_usual_streams_become_a_few_chunks():
    [call] = map(WORKLOADS["streamed"].capture, WORKLOADS["streamed"].made(1))
    events = events_of(call.response)
    # OpenAI pads each chunk with random letters.
    padded = [b'%b,"usage":null,"obfuscation":"%d"}' % (one[:-1], at) for at, one in enumerate(events)]
    assert len(merged_chunks(events)) == len(merged_chunks(padded)) == 3 < len(events)
    [llama] = (events_of(halves(case)[1].data) for case in CASES if case["case"] == "chat-stream")
    assert 0 < len(merged_chunks(llama)) < len(llama) * 0.6  # it was slow, and `created` changes each second
