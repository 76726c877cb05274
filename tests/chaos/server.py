"""A model server for uvicorn. WAY says how it logs: "middleware", "client", or not at all behind a proxy."""

import asyncio
import json
import os

from inferlog_client import Client, Middleware

WAY = os.environ["WAY"]
client = Client(os.environ["BROKER"], events_topic=os.environ["TOPIC"]) if WAY != "proxy" else None


async def model(scope, receive, send):
    """Answers {"y": n} to {"n": n}. One call in 500 takes a while between its head and its body."""
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body")
    request, headers = json.loads(body), [(b"content-type", b"application/json")]
    answer, is_slow = json.dumps({"y": request["n"]}).encode(), request["n"] % 500 == 0
    if WAY == "client":
        headers.append((b"x-inferlog-id", client.log_inference("m", request, {"y": request["n"]}).encode()))
    if not is_slow:
        headers.append((b"content-length", b"%d" % len(answer)))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    if is_slow:
        await asyncio.sleep(0.3)
    await send({"type": "http.response.body", "body": answer})


app = Middleware(model, client, "m") if WAY == "middleware" else model
