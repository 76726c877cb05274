"""The ASGI app that benchmarks.capture calls. It does next to nothing, so that what is added shows."""

import asyncio
from random import Random

import orjson

from benchmarks.workloads import single_call
from inferlog_client.middleware import Message, Receive, Send

_CALL = single_call(Random(0), 0)
REQUEST, ANSWER = (
    orjson.dumps(_CALL[side], option=orjson.OPT_SERIALIZE_NUMPY) for side in ("request", "outputs")
)
TOKEN = b'data: {"choices":[{"index":0,"delta":{"content":"word "}}]}\n\n'
LAST = b"data: [DONE]\n\n"


async def app(scope: Message, receive: Receive, send: Send) -> None:
    while (await receive()).get("more_body"):
        pass
    if scope["path"] == "/stream":
        await send(
            {
                "type": "http.response.start",
                "status": 200,
                "headers": [(b"content-type", b"text/event-stream")],
            }
        )
        for _ in range(4):
            await send({"type": "http.response.body", "body": TOKEN, "more_body": True})
            await asyncio.sleep(0.005)
        await send({"type": "http.response.body", "body": LAST})
    else:
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(ANSWER))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": ANSWER})
