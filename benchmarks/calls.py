"""Seeded calls as the proxy captures them: a request's body and a response's, each in a record of its own."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import orjson

from inferlog.client.halves import Keyed, half

_UNDER_WAY = 20


class Call(NamedTuple):
    model: str
    id: str
    route: str
    time_ms: int
    duration_us: int
    request: bytes
    response: bytes
    is_stream: bool = False

    def half(self, is_response: bool) -> Keyed:
        facts = {"model": self.model, "id": self.id, "route": self.route, "time_us": self.time_ms * 1000}
        key = self.id.replace("-", "").encode()
        if not is_response:
            return half(False, key, facts, b"application/json", self.request)
        facts |= {"time_us": self.time_ms * 1000 + self.duration_us, "duration_us": self.duration_us}
        kind = b"text/event-stream" if self.is_stream else b"application/json"
        return half(True, key, facts | {"status": 200}, kind, self.response)


def halves(calls: Sequence[Call]) -> Iterator[Keyed]:
    """In the order of a server that has 20 calls under way."""
    for number in range(len(calls) + _UNDER_WAY):
        if number < len(calls):
            yield calls[number].half(False)
        if number >= _UNDER_WAY:
            yield calls[number - _UNDER_WAY].half(True)


def as_json(value: Any) -> bytes:
    """A float32 gets the 7 to 9 digits that it needs."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def plain_call(event: dict[str, Any]) -> Call:
    outputs = {name: rows[0][0] for name, rows in event["outputs"].items()}
    return _call(event, "/predict", event["request"], as_json(outputs))


def tensor_call(event: dict[str, Any]) -> Call:
    """In the Open Inference Protocol, with a tensor for each field."""
    request = {"inputs": [_tensor(*member) for member in orjson.loads(as_json(event["request"])).items()]}
    outputs = [_tensor(name, rows[0]) for name, rows in orjson.loads(as_json(event["outputs"])).items()]
    response = {"model_name": event["model"], "outputs": outputs}
    return _call(event, f"/v2/models/{event['model']}/infer", request, as_json(response))


def streamed_call(event: dict[str, Any]) -> Call:
    """In OpenAI's API, with a chunk for each word."""
    words = event["outputs"]["text"][0][0].split(" ")
    head = {"id": f"chatcmpl-{event['id']}", "object": "chat.completion.chunk"}
    head |= {"created": event["time_ms"] // 1000, "model": event["model"]}
    deltas = [
        {"role": "assistant", "content": words[0]},
        *({"content": f" {word}"} for word in words[1:]),
        {},
    ]
    choices = ({"index": 0, "delta": delta, "finish_reason": None if delta else "stop"} for delta in deltas)
    chunks = [as_json(head | {"choices": [choice]}) for choice in choices]
    stream = b"".join(b"data: %b\n\n" % chunk for chunk in (*chunks, b"[DONE]"))
    request = {"model": event["model"], **event["request"], "stream": True}
    return _call(event, "/v1/chat/completions", request, stream)._replace(is_stream=True)


def _call(event: dict[str, Any], route: str, request: Any, response: bytes) -> Call:
    times = event["time_ms"], event["eval_duration_us"]
    return Call(event["model"], event["id"], route, *times, as_json(request), response)


def _tensor(name: str, value: Any) -> dict[str, Any]:
    data = value if isinstance(value, list) else [value]
    datatype = {str: "BYTES", int: "INT64", float: "FP32", bool: "BOOL"}[type(data[0])]
    return {"name": name, "shape": [1, len(data)], "datatype": datatype, "data": data}
