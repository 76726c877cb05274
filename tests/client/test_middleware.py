import asyncio
import gzip
import hashlib
import json

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from pydantic import BaseModel

from inferlog_client import Middleware, Sample
from tests.client.halves import calls, queued
from tests.client.offline import drops


class Person(BaseModel):
    age: int


def serve(client, **settings):
    app = FastAPI()
    app.add_middleware(Middleware, client=client, **settings)

    @app.post("/predict")
    async def predict(person: Person):
        return {"risk": 1 / person.age}

    @app.post("/stream")
    async def stream():
        return StreamingResponse(iter(["data: a\n\n", "data: b\n\n"]), media_type="text/event-stream")

    @app.post("/v1/{rest:path}")
    async def size(request: Request):
        return len(await request.body())

    return TestClient(app, raise_server_exceptions=False)


def test_successes_and_failures_are_logged_as_the_caller_saw_them(client):
    web = serve(client, model="churn", tag_headers=["x-tenant"])
    headers = {"authorization": "planted", "cookie": "planted", "x-tenant": "acme"}
    sent = [("/predict", 4), ("/predict", "old"), ("/missing", 1), ("/stream", 1), ("/predict", 0)]
    replies = [web.post(f"{path}?key=planted", json={"age": age}, headers=headers) for path, age in sent]
    web.get("/docs")
    pairs = calls(client._senders, 5)
    assert [r.status for _, r in pairs] == [r.status_code for r in replies] == [200, 422, 404, 200, 500]
    assert [(request.route, json.loads(request.body)["age"]) for request, _ in pairs] == sent
    for (request, response), reply in zip(pairs[:4], replies, strict=False):
        assert (response.body, response.error) == (reply.content, None)
        assert (request.model, request.id, request.tags) == (
            "churn",
            reply.headers["x-inferlog-id"],
            {"x-tenant": "acme"},
        )
    assert pairs[3][1].first_token_us and pairs[4][1].error == "the app raised ZeroDivisionError"
    assert "planted" not in repr(pairs)


PADDING = b'"x": [' + b"1," * 3000 + b"1]"
TOO_MUCH = b'"messages": [{"model": "inner", "text": "' + b"x" * 30_000 + b'"}]'


@pytest.mark.parametrize(
    ("path", "body", "model", "id"),
    [
        ("/v1/models/a:predict", b'{"id": 0, "model": "b"}', "a", 0),
        ("/v1/chat", b'{"model": "b", "x": {"id": "inner"}}', "b", "edge"),
        ("/v1/chat", b'[{"id": "row", "model": "row"}]', "default", "edge"),
        ("/v1/chat", b'\xef\xbb\xbf{"x": NaN, "id": "i", "model_name": "b"}\0\xff', "b", "i"),
        ("/v1/chat", b'{%b, "id": "late"}' % PADDING, "default", "late"),
        ("/v1/chat", b'{"id": "early", %b, "model": "b"}' % PADDING, "b", "early"),
        ("/v1/chat", b'{"id": 18446744073709551617, "model": ""}', "default", "18446744073709551617"),
        ("/v1/chat", b'{"id": "\\ud83d", "model": "%b"}' % (b"m" * 201), "default", "edge"),
        ("/v1/chat", b'{"id": "a\\r\\nb: \\u00e9", "model": 3}', "default", "a\r\nb: é"),
        ("/v1/chat", b'{"id":' + b"[" * 5000, "default", "edge"),
        ("/v1/chat", gzip.compress(b'{"id": "z", "model": "b"}', mtime=0), "b", "z"),
        ("/v1/chat", b'{"id": "i", %b, "model": "b", "options": {"a": 1}}' % TOO_MUCH, "b", "i"),
        ("/v1/chat", b'{%b, "options": {"model": "inner"}}' % TOO_MUCH, "default", "edge"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_where_the_model_and_the_id_come_from(new_client, path, body, model, id):
    client = new_client(max_message_bytes=20_000)
    reply = serve(client).post(path, content=body, headers={"x-request-id": "edge", "ce-id": "ce"})
    assert reply.json() == len(body) and reply.headers["x-inferlog-id"].isprintable()
    [(request, response)] = calls(client._senders, 1)
    assert (request.model, request.id) == (response.model, response.id) == (model, id)
    assert request.body == body or (len(body) > 20_000 and request.sha256 == hashlib.sha256(body).hexdigest())


def test_a_sample_keeps_or_drops_both_halves(new_client):
    client = new_client(sampling={"m": Sample(50, salt="s")})
    web = serve(client, model="m", routes=["/v1/*"])
    for number in range(30):
        web.post("/v1/x", json={"id": number})
    web.post("/predict", json={"age": 1})
    kept = [n for n in range(30) if hashlib.md5(f"s:{n}".encode()).digest()[0] < 128]
    assert [(r.id, r.sample_pct, r.sample_salt) for r, _ in calls(client._senders, len(kept))] == [
        (n, 50, "s") for n in kept
    ]
    assert client.stats().sampled_out == 2 * (30 - len(kept))


def test_a_full_queue_drops_whole_calls_and_fails_none(new_client):
    client = new_client(max_spool_bytes=10_000)
    web = serve(client)
    assert all(web.post("/predict", json={"age": 1}).is_success for _ in range(20))
    stats = client.stats()
    assert drops(client) == {"queue_full": 40 - stats.queued} and 0 < stats.queued_bytes <= 10_000
    assert calls(client._senders, stats.queued // 2)


def test_a_caller_that_hangs_up_is_logged_with_what_came(client):
    incoming = [{"type": "http.request", "body": b"{}"}, {"type": "http.disconnect"}]

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"some", "more_body": True})
        assert [await receive(), await receive()] == seen

    async def receive():
        return incoming.pop(0)

    seen, scope = list(incoming), {"type": "http", "method": "POST", "path": "/", "headers": []}
    asyncio.run(Middleware(app, client)(scope, receive, lambda _: asyncio.sleep(0)))
    [(_, response)] = calls(client._senders, 1)
    assert (response.body, response.cut_off, response.error) == (b"some", True, "the caller hung up")


def test_the_lifespans_end_flushes(client, monkeypatch):
    flushes = []
    monkeypatch.setattr(client, "flush", flushes.append)
    with serve(client):
        assert not flushes
    assert flushes == [5] and not queued(client._senders)


@pytest.mark.parametrize(
    "wrong",
    [
        *[
            {"tag_headers": [name]}
            for name in ("Authorization", "cookie", "X-Api-Key", "x-auth-token", "a b")
        ],
        {"tag_headers": "x-tenant"},
        {"routes": ["predict"]},
        {"routes": "/predict"},
        {"model": ""},
    ],
)
def test_wrong_settings_are_refused(client, wrong):
    with pytest.raises(ValueError):
        Middleware(None, client, **wrong)


@pytest.mark.parametrize("path", ["/shop/predict", "/predict"])
def test_routes_and_logins_are_found_below_a_root_path(client, path):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 204})

    async def receive():
        return {"type": "http.request", "body": b"{}"}

    for routes, own in ((["/predict"], path), ([], path.replace("predict", "login"))):
        scope = {"type": "http", "method": "POST", "path": own, "root_path": "/shop", "headers": []}
        asyncio.run(Middleware(app, client, routes=routes)(scope, receive, lambda _: asyncio.sleep(0)))
    assert [request.route for request, _ in calls(client._senders, 1)] == [path]


def test_an_upload_of_unknown_size_is_not_read_ahead(client):
    async def app(scope, receive, send):
        assert not received
        await send({"type": "http.response.start", "status": 413})

    async def receive():
        received.append(1)
        return {"type": "http.request", "body": bytes(1000), "more_body": len(received) < 100}

    received, scope = [], {"type": "http", "http_version": "2", "method": "POST", "path": "/", "headers": []}
    asyncio.run(Middleware(app, client)(scope, receive, lambda _: asyncio.sleep(0)))
    assert calls(client._senders, 1)[0][1].status == 413
