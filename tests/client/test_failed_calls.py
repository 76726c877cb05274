import asyncio
import json
from contextlib import suppress
from http import HTTPStatus

import pytest
from starlette.exceptions import HTTPException

from inferlog_client import Sample
from tests.client.offline import drops


def events(client):
    assert not drops(client)
    return list(map(json.loads, client.take()))


def test_a_failed_call_needs_no_outputs(client):
    fields = {"http_status": HTTPStatus.BAD_GATEWAY, "error": "down", "route": "/p", "tags": {"zone": "eu"}}
    client.log_inference("m", {}, **fields)
    client.log_inference("m", {}, {}, error="é" * 10**6)
    client.log_inference("m", {}, {})
    failed, long, plain = events(client)
    assert failed.items() >= (fields | {"outputs": {}}).items()
    assert long["error"] == "é" * 500 and plain.keys().isdisjoint(fields)


def test_a_block_that_raises_is_logged(client):
    tags = {"zone": "eu"}
    with pytest.raises(HTTPException), client.timed("m", {}, route="/p", tags=tags) as call:
        call.tags["arm"] = "b"
        raise HTTPException(422, "no age")
    [event] = events(client)
    assert (event["http_status"], event["error"], event["route"]) == (422, "HTTPException: 422: no age", "/p")
    assert event["tags"] == {"zone": "eu", "arm": "b"} and tags == {"zone": "eu"}


def test_a_cancelled_block_is_logged_with_what_it_had(client):
    async def serve():
        async with asyncio.timeout(0.01):
            with client.timed("m", {}) as call:
                call.outputs = {"content": "Hel"}
                await asyncio.sleep(60)

    with pytest.raises(TimeoutError):
        asyncio.run(serve())
    [event] = events(client)
    assert (event["error"], event["outputs"]) == ("CancelledError", {"content": "Hel"})


@pytest.mark.parametrize("keep_errors", [True, False])
def test_failed_calls_pass_the_sampling_at_their_true_rate(new_client, keep_errors):
    client = new_client(sampling={"*": Sample(10, keep_errors=keep_errors)})
    for id in range(100):
        client.log_inference("m", {}, id=id, http_status=500)
        with suppress(KeyError), client.timed("m", {}, id=id):
            raise KeyError
        with client.timed("m", {}, id=id):
            pass
    sent = events(client)
    rates = [event.get("sample_pct", 100) for event in sent if event.keys() & {"error", "http_status"}]
    sampled = len(sent) - len(rates)
    assert 0 < sampled < 25 and rates == ([100] * 200 if keep_errors else [10] * 2 * sampled)
    assert client.stats().sampled_out == 300 - len(sent)


def test_the_envelope_shows_how_a_call_went(client):
    with (
        suppress(KeyError),
        client.timed("m", {"a": 1}, route="/p", tags={"zone": "eu"}) as call,
    ):
        call.http_status = 500
        raise KeyError("a")
    [line] = client.lines(layout="envelope")
    expected = {"http_status": 500, "error": "KeyError: 'a'", "route": "/p", "tags": {"zone": "eu"}}
    assert line.items() >= (expected | {"request": {"a": 1}, "outputs": {}}).items()
