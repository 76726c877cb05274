"""The proxy, with the test playing both the caller and the server."""

import hashlib
import random
import re
import socket
import threading
import time
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferlog.pipeline.capture.http_messages import Broken, Head, Reader, framed
from inferlog.pipeline.capture.upstream import Upstream
from inferlog.pipeline.errors import SetupError
from tests.client.halves import calls, queued

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def post(body=b"{}", path=b"/predict", more=b"", length=None):
    return b"POST %b HTTP/1.1\r\nHost: h\r\n%bContent-Length: %d\r\n\r\n%b" % (
        path,
        more,
        length or len(body),
        body,
    )


def forwarded(request):
    return request.replace(b"\r\n\r\n", b"\r\nx-forwarded-for: 127.0.0.1\r\n\r\n", 1)


def begin(bench, request=None):
    request = request or post()
    caller, server = bench.caller(request), bench.server()
    server.expect(forwarded(request))
    return caller, server


def test_both_messages_pass_as_they_were_spelled_and_no_credential_is_logged(new_bench):
    bench = new_bench(tag_headers=["X-Tenant"])
    more = b"aUthorization: Bearer planted\r\nCookie: planted\r\nX-Tenant: caf\xc3\xa9\r\n"
    more += b"X-A: 1\r\nX-A: \xff\r\nX-E: \r\n"
    caller, server = begin(
        bench, post(b'{"id": "a 1"}', b"/a/../v2/models/m%20x/versions/3/infer?k=planted", more)
    )
    head = b"HTTP/1.1 299 Fine By Me\r\nSet-Cookie: planted\r\nSet-Cookie: b\r\nCONTENT-length: 2\r\n"
    server.send(head + b"Content-Encoding: br\r\n\r\n\0\xff")
    caller.expect(head + b"Content-Encoding: br\r\nx-inferlog-id: a%201\r\n\r\n\0\xff")
    request, response = bench.call()
    assert (request.model, request.model_version, request.id, request.tags) == (
        "m x",
        "3",
        "a 1",
        {"x-tenant": "café"},
    )
    assert (request.body, response.body, response.content_encoding) == (b'{"id": "a 1"}', b"\0\xff", "br")
    assert (response.status, response.error, response.first_token_us) == (299, None, None)
    assert "planted" not in repr((request, response))


def test_a_call_that_kills_its_server_gets_502_and_leaves_its_request(bench):
    caller, server = begin(bench)
    server.close()
    assert caller.read().startswith(b"HTTP/1.1 502 ")
    request, response = bench.call()
    assert (request.body, response.status, response.error) == (b"{}", 502, "the upstream server hung up")


def test_an_upstream_that_is_down_gives_502_and_a_line_with_the_whole_request(new_bench, nowhere):
    bench = new_bench(f"http://{nowhere}")
    caller = bench.caller(post(b'{"model":', length=13))
    head = caller.head()
    caller.send(b'"m"}')
    assert head.startswith(b"HTTP/1.1 502 ") and b"can't be reached" in caller.read()
    request, response = bench.call()
    assert (request.model, request.body, response.status) == ("m", b'{"model":"m"}', 502)
    assert b"x-inferlog-id: " + request.id.encode() in head


def test_a_stream_is_not_held_back_and_keeps_its_trailers(bench):
    caller, server = begin(bench)
    server.send(STREAM)
    caller.head()
    for piece in (b"3\r\none\r\n", b"3\r\ntwo\r\n", b"0\r\nX-Sum: 1\r\n\r\n"):
        server.send(piece)
        caller.expect(piece)
    _, response = bench.call()
    assert response.body == b"onetwo" and 0 < response.first_token_us < response.duration_us


def test_a_stream_outlasts_every_timer_and_past_the_limit_only_its_hash_is_held(new_bench, monkeypatch):
    monkeypatch.setattr("inferlog.pipeline.capture.proxy._WAIT_SECONDS", 0.3)
    bench = new_bench(max_body=1000)
    caller, server = begin(bench)
    server.send(STREAM)
    caller.head()
    assert bench.caller().read() == b"", "a caller that says nothing is let go"
    for _ in range(20):
        server.send(piece := framed(bytes(1000), True))
        caller.expect(piece)
    server.send(b"0\r\n\r\n")
    _, response = bench.call()
    assert (response.error, response.sha256) == (None, hashlib.sha256(bytes(20_000)).hexdigest())


@pytest.mark.parametrize(
    ("last", "error"), [(b"data: more\n\n", "the caller hung up"), (b"data: [DONE]\n\n", None)]
)
def test_a_caller_that_hangs_up_cancels_the_call_and_is_logged_with_what_came(bench, last, error):
    caller, server = begin(bench)
    server.send(STREAM + framed(last, True))
    caller.head()
    caller.expect(framed(last, True))
    caller.close()
    assert server.read() == b""
    _, response = bench.call()
    assert (response.body, response.status, response.error, response.cut_off) == (
        last,
        200,
        error,
        bool(error),
    )


def test_a_server_that_dies_in_mid_stream_leaves_the_stream_unfinished(bench):
    caller, server = begin(bench)
    server.send(STREAM + b"3\r\none\r\n")
    server.close()
    caller.head()
    assert caller.read() == b"3\r\none\r\n" and bench.call()[1].cut_off


def test_a_response_may_end_by_closing(bench):
    caller, server = begin(bench)
    server.send(b"HTTP/1.0 200 OK\r\n\r\nall of it")
    server.close()
    caller.head()
    assert caller.read() == b"all of it"
    _, response = bench.call()
    assert (response.body, response.error) == (b"all of it", None)


def test_half_a_request_that_may_have_named_a_model_is_not_logged(bench):
    caller, _ = begin(bench, post(b'{"email":"planted', length=100))
    caller.close()
    request, response = bench.call()
    assert (request.body, request.size, request.cut_off, response.status) == (b"", 17, True, None)


def test_large_bodies_pass_at_the_pace_of_the_reader_and_leave_their_size_and_hash(bench):
    body = random.Random(1).randbytes(2**20) * 40
    caller = bench.caller(post(b"", length=len(body)))
    server = bench.server()
    server.head()
    for sender, reader in ((caller, server), (server, caller)):
        if sender is server:
            server.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body))
            caller.head()
        sending = threading.Thread(target=sender.send, args=[body])
        sending.start()
        sending.join(0.4)
        assert sending.is_alive(), "the proxy took it all into its memory"
        assert reader.read(len(body)) == body
        sending.join()
    for half in bench.call():
        assert (half.body, half.size, half.sha256) == (b"", len(body), hashlib.sha256(body).hexdigest())


def test_pipelined_calls_keep_their_order_and_only_calls_are_logged(bench):
    others = [
        (b"HEAD / HTTP/1.1\r\n\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n"),
        (b"GET /v2/health/ready HTTP/1.1\r\n\r\n", OK),
        (b"GET / HTTP/1.1\r\n\r\n", b"HTTP/1.1 304 Same\r\nTransfer-Encoding: chunked\r\n\r\n"),
        (post(path=b"/v2/repository/index"), OK),
        (post(path=b"/ping"), b"HTTP/1.1 204 \r\n\r\n"),
    ]
    same_id = post(more=b"X-Request-Id: same\r\n")
    caller, server = bench.caller(b"".join(request for request, _ in others) + same_id * 2), bench.server()
    for request, response in others:
        server.expect(forwarded(request))
        server.send(response)
        caller.expect(response)
    for _ in range(2):
        server.expect(forwarded(same_id))
        server.send(OK)
        assert b"x-inferlog-id: same" in caller.head() and caller.read(2) == b"{}"
    assert [request.id for request, _ in calls(bench.senders, 2)] == ["same", "same"]
    server.close()
    assert caller.read() == b""


def test_the_server_decides_on_100_continue_and_chunked_uploads_pass(bench):
    caller, server = begin(
        bench, b"PUT /x HTTP/1.1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n"
    )
    server.send(b"HTTP/1.1 100 Continue\r\n\r\n")
    caller.expect(b"HTTP/1.1 100 Continue\r\n\r\n")
    caller.send(b"2\r\nhi\r\n0\r\n\r\n")
    server.expect(b"2\r\nhi\r\n0\r\n\r\n")
    server.send(OK)
    assert caller.head().startswith(b"HTTP/1.1 200") and bench.call()[0].body == b"hi"


def test_a_websocket_passes(bench):
    upgrade = b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    caller, server = begin(bench, b"GET /ws HTTP/1.1\r\n" + upgrade)
    server.send(switch := b"HTTP/1.1 101 Switching Protocols\r\n" + upgrade + b"\x81\x01a")
    caller.expect(switch)
    caller.send(b"\x81\x01b")
    server.expect(b"\x81\x01b")
    server.send(b"\x88\0")
    server.close()
    assert caller.read() == b"\x88\0" and not queued(bench.senders)


def test_an_offer_of_http2_is_declined_and_its_body_is_not_lost(bench):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AA\r\nUpgrade: h2c\r\n"
    caller, server = bench.caller(post(b"[1]", more=offer)), bench.server()
    server.expect(forwarded(post(b"[1]")))
    server.send(OK)
    assert caller.head() and bench.call()[0].body == b"[1]"


def test_a_request_that_names_another_host_still_goes_to_the_upstream(new_bench, nowhere):
    bench = new_bench("http://127.0.0.1:{port}/base/")
    caller = bench.caller(b"GET http://%b/a?b HTTP/1.1\r\n\r\n" % nowhere.encode())
    bench.server().expect(forwarded(b"GET /base/a?b HTTP/1.1\r\n\r\n"))
    caller.close()
    assert bench.caller(b"CONNECT %b HTTP/1.1\r\n\r\n" % nowhere.encode()).read().startswith(b"HTTP/1.1 405 ")


def test_an_upstream_with_a_name_is_asked_for_by_that_name():
    [request, _] = Reader(requests=True).feed(b"GET / HTTP/1.1\r\nHost: proxy\r\n\r\n")
    Upstream("http://model.test:81").direct(request, b"::1")
    assert request.written() == b"GET / HTTP/1.1\r\nhost: model.test:81\r\nx-forwarded-for: ::1\r\n\r\n"


@pytest.mark.parametrize(
    "request_",
    [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x16\x03\x01", post(more=b"Transfer-Encoding: chunked\r\n")],
)
def test_what_is_not_http_1_gets_400(bench, request_):
    assert bench.caller(request_).read().startswith(b"HTTP/1.1 400 ")


def test_a_head_without_an_end_is_refused():
    reader = Reader(requests=True)
    events = [reader.feed(piece) for piece in [b"GET / HTTP/1.1\r\nA: ", *[b"a" * 2**16] * 5]]
    assert events == [[], [], [], [], [Broken()], []]


def test_a_server_that_does_not_speak_http_gives_502(bench):
    caller, server = begin(bench)
    server.send(b"\0\0\x06\x04")
    assert b"answer is not HTTP/1" in caller.read() and bench.call()[1].status == 502


@given(st.lists(st.integers(0, 150), max_size=6))
def test_a_message_is_written_as_it_was_read_wherever_it_was_split(cuts):
    data = post(b"body", b"/a/long/path?q", b"X-Empty: \r\nConnection: upgrade\r\nUpgrade: other\r\n") + post(
        b""
    )
    reader, edges = Reader(requests=True), [0, *sorted(cuts), None]
    events = [event for start, end in pairwise(edges) for event in reader.feed(data[start:end])]
    assert b"".join(e.written() if isinstance(e, Head) else framed(e, False) for e in events) == data


@pytest.mark.parametrize(
    "url", ["127.0.0.1:80", "ftp://a", "http://u:planted@a", "http://a:x", "http://a/?k", ""]
)
def test_a_wrong_upstream_is_refused(url):
    with pytest.raises(SetupError, match="--upstream") as refusal:
        Upstream(url)
    assert "planted" not in str(refusal.value)


def test_logins_pass_unlogged_and_no_url_brings_a_credential(new_bench, caplog):
    bench = new_bench(tag_headers=["Referer"])
    caller, server = begin(bench, post(b"password=planted", b"/token"))
    for path in (
        b"/shop/api/v1/auth/login/",
        b"/a/oauth2/token",
        b"/SignIn",
        b"/predict/login;JSESSIONID=planted",
    ):
        server.send(OK)
        caller.expect(OK)
        caller.send(request := post(path=path, more=b"Referer: http://app/a?key=planted\r\n"))
        server.expect(forwarded(request))
    server.send(OK)
    request, _ = bench.call()
    assert (request.route, request.tags) == ("/predict/login", {"referer": "http://app/a"})
    assert re.findall(r"end in (\S+) look like logins", caplog.text) == ["/token", "/login", "/signin"]


@pytest.mark.parametrize(
    ("routes", "logged"),
    [
        (["/predict"], ["/predict"]),
        (["/shop/*"], ["/predict", "/ping"]),
        ([], ["/predict"]),
        (["/token"], ["/token"]),
    ],
)
def test_routes_match_with_or_without_the_upstreams_path_and_a_login_only_by_its_name(
    new_bench, routes, logged
):
    bench = new_bench("http://127.0.0.1:{port}/shop", routes=routes)
    for path in (b"/predict", b"/auth/login", b"/token", b"/ping"):
        caller, server = bench.caller(post(path=path)), bench.server()
        server.head()
        server.send(OK)
        caller.head()
    assert [request.route for request, _ in calls(bench.senders, len(logged))] == [
        "/shop" + p for p in logged
    ]


def test_the_callers_address_follows_those_that_it_claims(bench):
    _ = bench.caller(post(more=b"X-Forwarded-For: 10.0.0.1\r\nx-forwarded-for: 10.0.0.2\r\n"))
    head = bench.server().head().lower()
    assert head.count(b"x-forwarded-for") == 1 and b": 10.0.0.1, 10.0.0.2, 127.0.0.1\r\n" in head


@pytest.mark.parametrize(
    ("upstream", "location", "passed"),
    [
        ("http://model.test:81", b"http://Model.test:81/a/?b", b"/a/?b"),
        ("https://model.test/shop", b"https://model.test/shop/a", b"/a"),
        ("https://model.test/shop", b"/shop/", b"/"),
        ("https://model.test/shop", b"/shopping/a", None),
        ("http://model.test:81", b"http://model.test:810/a", None),
        ("http://model.test:81", b"http://model.test:81//other.test/a", None),
        ("http://model.test:81", b"http://model.test:81/\\other.test/a", None),
    ],
)
def test_a_redirect_to_the_upstream_leads_through_the_proxy(upstream, location, passed):
    [response] = Reader(requests=False).feed(b"HTTP/1.1 307 \r\nlocation: %b\r\n\r\n" % location)
    Upstream(upstream).redirect(response)
    assert response.fields == [(b"location", passed or location)]


def test_a_caller_that_closes_its_sending_side_still_gets_its_answer(bench):
    caller, server = begin(bench)
    caller.socket.shutdown(socket.SHUT_WR)
    assert server.read() == b""
    server.send(OK)
    assert caller.read().endswith(b"{}") and bench.call()[1].error is None


def test_a_server_that_takes_that_for_a_hang_up_is_not_blamed(bench):
    caller, server = begin(bench)
    caller.close()
    assert server.read() == b""
    server.close()
    response = bench.call()[1]
    assert (response.status, response.error) == (None, "the caller hung up")


def test_an_empty_answer_to_a_caller_that_has_left_is_no_success(bench):
    caller, server = begin(bench)
    caller.close()
    assert server.read() == b""
    server.send(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
    assert bench.call()[1].error == "the caller hung up"


def idle(bench):
    caller, server = begin(bench, b"GET / HTTP/1.1\r\n\r\n")
    server.send(OK)
    caller.expect(OK)
    return caller, server


@pytest.mark.parametrize("closed", ["before it came", "with it unread"])
def test_a_request_that_meets_a_closed_idle_connection_is_sent_again(bench, on_loop, monkeypatch, closed):
    async def both_at_once():
        """The proxy's loop is held, so that it sees the request before the close."""
        [relay] = bench.traffic.relays
        server.close()
        time.sleep(0.05)
        relay.data_received(post())

    monkeypatch.setattr("inferlog.pipeline.capture.proxy._RESET_SECONDS", 30)
    caller, server = idle(bench)
    if closed == "before it came":
        on_loop(both_at_once())
    else:
        caller.send(post())
        server.socket.recv(1, socket.MSG_PEEK)
        server.close()
    server = bench.server()
    server.expect(forwarded(post()))
    server.send(OK)
    assert caller.head().startswith(b"HTTP/1.1 200") and bench.call()[1].status == 200
    assert not bench.traffic.copied_bytes


def test_what_the_server_has_read_is_sent_again_only_if_it_is_idempotent(bench):
    caller, server = idle(bench)
    for request in (b"GET /a HTTP/1.1\r\n\r\n", post()):
        caller.send(request)
        server.expect(forwarded(request))
        server.close()
        if request.startswith(b"GET"):
            (server := bench.server()).expect(forwarded(request))
            server.send(OK)
            caller.expect(OK)
    assert caller.read().startswith(b"HTTP/1.1 502 ")
