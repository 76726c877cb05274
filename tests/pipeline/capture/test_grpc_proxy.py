"""The gRPC proxy between a real gRPC client and a server whose methods each test writes."""

import asyncio
import json
import queue
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme

from inferlog.client.connection import producer_options
from inferlog.client.recording import Recorder
from inferlog.client.sampling import Sample, Sampler
from inferlog.client.sender import Senders
from inferlog.client.spool import SpoolSettings, spool_root
from inferlog.pipeline.capture import grpc_proxy
from inferlog.pipeline.capture.grpc_calls import HTTP_STATUS, MODEL_INFER
from inferlog.pipeline.capture.grpc_proxy import GrpcProxy
from inferlog.pipeline.capture.upstream import Upstream
from inferlog.pipeline.cli.run import _proxy_for
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.local.broker import free_port
from inferlog.schemas.calls.decoding import call_of_halves
from tests.client.halves import calls, queued
from tests.e2e.capture import captured, value_of
from tests.e2e.harness import wait_until
from tests.schemas.test_grpc_tensors import INTEGERS, field

Code = grpc.StatusCode
OTHER = "/shop.Shop/Order"
REQUEST = field(1, b"churn") + field(2, b"7") + field(3, b"a 1") + INTEGERS
OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
both_methods = pytest.mark.parametrize("method", [MODEL_INFER, OTHER])


class Bench(grpc.GenericRpcHandler):
    """A server that answers every method with `handler`, a proxy with Kafka away, and a channel to that."""

    def __init__(self, on_loop, broker, url="grpc://127.0.0.1:{}", tls=None, sampler=None, **settings):
        self.handler, self.port, self._tls = lambda requests, _: requests, free_port(), tls
        self.start_server()
        options = producer_options(broker, None, False, None, None, "PLAIN", None)
        self.senders = Senders(options, 2**22, 0, SpoolSettings(spool_root(True)))
        settings = {"model": None, "service": "default"} | settings
        recorder = Recorder(self.senders, "inference-events", 10_000, lambda _: sampler, **settings)
        own_port = free_port()
        self.proxy = GrpcProxy(Upstream(url.format(self.port, own=own_port)), recorder)
        on_loop(self.proxy.listen("127.0.0.1", own_port))
        self.address = f"127.0.0.1:{own_port}"
        self.channel = grpc.insecure_channel(self.address, OPTIONS)

    def start_server(self):
        self.server = grpc.server(ThreadPoolExecutor(8), [self], options=OPTIONS)
        if self._tls:
            self.server.add_secure_port(f"127.0.0.1:{self.port}", self._tls)
        else:
            self.server.add_insecure_port(f"127.0.0.1:{self.port}")
        self.server.start()

    def service(self, _):
        return grpc.stream_stream_rpc_method_handler(self.handler)

    def ask(self, method=MODEL_INFER, request=REQUEST, timeout=30, **options):
        return self.channel.unary_unary(method).future(request, timeout=timeout, **options)

    def hold(self):
        """Make the server wait in each call. Return events: it has begun, it may answer, it has ended."""
        began, may_answer, ended = (threading.Event() for _ in range(3))

        def handler(requests, context):
            request = next(requests)
            context.add_callback(lambda: (ended.set(), may_answer.set()))
            began.set()
            may_answer.wait(30)
            yield request

        self.handler = handler
        return began, may_answer, ended

    def call(self):
        return calls(self.senders, 1)[0]


@pytest.fixture
def new_bench(on_loop, nowhere, caplog):
    made = []

    def new(*arguments, **settings):
        made.append(Bench(on_loop, nowhere, *arguments, **settings))
        return made[-1]

    yield new
    for bench in made:
        bench.channel.close()
        on_loop(bench.proxy.drain(0))
        bench.server.stop(None).wait()
        bench.senders.close(0)
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@both_methods
def test_metadata_and_the_deadline_pass_in_both_directions(bench, method):
    sent = (("x-a", "1"), ("x-a", "2"), ("x-raw-bin", b"\0\xff"), ("x-long", "a" * 7000))
    seen = {}

    def handler(requests, context):
        seen.update(metadata=context.invocation_metadata(), left=context.time_remaining())
        context.send_initial_metadata([("first-bin", b"\xfe")])
        context.set_trailing_metadata([("last", "a"), ("last", "b")])
        yield from requests

    bench.handler = handler
    call = bench.ask(method, timeout=1000, metadata=(*sent, ("x-forwarded-for", "10.0.0.1")))
    assert call.result() == REQUEST
    own = (("x-inferlog-id", "a%201"),) if method == MODEL_INFER else ()
    assert call.initial_metadata() == (("first-bin", b"\xfe"), *own)
    assert call.trailing_metadata() == (("last", "a"), ("last", "b"), *own)
    assert tuple(entry for entry in seen["metadata"] if entry.key in dict(sent)) == sent
    assert dict(seen["metadata"])["x-forwarded-for"] == "10.0.0.1, 127.0.0.1"
    assert 900 < seen["left"] < 1100
    assert bench.proxy.answers == {200: 1}


def test_a_call_is_spooled_before_its_answer_with_its_names_and_no_credential(new_bench):
    bench = new_bench(tag_headers=["X-Tenant", "trace-bin"])
    metadata = [("authorization", "Bearer planted"), ("x-tenant", "acme"), ("trace-bin", b"\xff")]
    bench.ask(metadata=[*metadata, ("content-encoding", "gzip"), ("x-request-id", "second")]).result()
    assert bench.senders.stats().queued == 2
    request, response = bench.call()
    assert (request.model, request.model_version, request.id) == ("churn", "7", "a 1")
    assert (request.route, request.tags) == (MODEL_INFER, {"x-tenant": "acme", "trace-bin": "/w=="})
    assert (request.body, response.body, response.status) == (REQUEST, REQUEST, 200)
    assert request.content_encoding is None and "planted" not in repr((request, response))


def test_the_flag_names_the_model_and_the_metadata_an_id_that_the_message_lacks(new_bench):
    bench = new_bench(model="mine")
    bench.ask(request=field(1, b"churn") + INTEGERS, metadata=[("x-request-id", "r")]).result()
    request, _ = bench.call()
    assert (request.model, request.model_version, request.id) == ("mine", None, "r")


def test_a_call_outside_the_sample_passes_and_is_only_counted(new_bench):
    bench = new_bench(sampler=Sampler(Sample(0)))
    assert bench.ask().result() == REQUEST
    assert bench.senders.stats().sampled_out == 2 and not queued(bench.senders)


def test_recorded_requests_are_named_and_damaged_ones_still_pass_and_are_logged(bench):
    cases, chance = captured("mlserver-grpc"), random.Random(1)
    whole = [value_of(case["messages"][0]) for case in cases]
    damaged = [b"", b"\n\x01\xff", field(1, b"m" * 300)]
    for request in chance.choices(whole, k=60):
        at = chance.randrange(min(len(request), 40))
        damaged.append(request[:at] + chance.randbytes(2) + request[at + chance.randrange(4) :])
    for request in whole + damaged:
        assert bench.ask(request=request).result() == request
    logged = {request.body: request.model for request, _ in calls(bench.senders, len(whole + damaged))}
    assert [logged[request] for request in whole] == [case["expect"]["model"] for case in cases]
    assert [logged[request] for request in damaged[:3]] == ["default"] * 3


@both_methods
def test_every_failure_keeps_its_code_message_and_details(bench, method):
    def handler(requests, context):
        context.set_trailing_metadata([("x-why-bin", b"\x08\xff")])
        context.abort(Code[next(requests).decode()], "no café for 100%\nann@example.com")

    bench.handler = handler
    for code in (code for code in Code if code is not Code.OK):
        call = bench.ask(method, code.name.encode())
        assert (call.code(), call.details()) == (code, "no café for 100%\nann@example.com")
        assert call.trailing_metadata()[0] == ("x-why-bin", b"\x08\xff")
    assert bench.proxy.answers.total() == len(HTTP_STATUS) - 1 and bench.proxy.answers[400] == 3


def test_a_failure_is_logged_with_its_http_status_and_a_message_that_redaction_will_remove(bench):
    bench.handler = lambda _, context: context.abort(Code.NOT_FOUND, "no user ann@example.com")
    assert dict(bench.ask().trailing_metadata()) == {"x-inferlog-id": "a%201"}
    call = call_of_halves(*bench.call())
    assert (call.http_status, call.error, call.error_may_quote) == (404, "no user ann@example.com", True)
    assert "inputs" in call.request.members and not call.outputs.members


@both_methods
def test_a_callers_retry_policy_still_applies(bench, method, monkeypatch):
    monkeypatch.setattr("inferlog.pipeline.capture.grpc_proxy._STATUS_SECONDS", 30)
    tries = []

    def handler(requests, context):
        tries.append(request := next(requests))
        if len(tries) < 3:
            context.abort(Code.UNAVAILABLE, "warming up")
        yield request

    bench.handler = handler
    policy = {"maxAttempts": 3, "initialBackoff": "0.01s", "maxBackoff": "0.01s", "backoffMultiplier": 1}
    config = {"name": [{}], "retryPolicy": policy | {"retryableStatusCodes": ["UNAVAILABLE"]}}
    options = [*OPTIONS, ("grpc.service_config", json.dumps({"methodConfig": [config]}))]
    with grpc.insecure_channel(bench.address, options) as channel:
        assert channel.unary_unary(method)(REQUEST, timeout=30) == REQUEST


def test_streams_pass_in_each_direction_and_no_message_is_held_back(bench, caplog):
    bench.handler = lambda requests, _: iter([b"+".join(requests)])
    assert bench.channel.stream_unary(OTHER)(iter([b"a", b"", b"c"]), timeout=30) == b"a++c"
    bench.handler = lambda requests, _: (bytes([byte]) for byte in next(requests))
    assert list(bench.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"ab")) == [b"a", b"b"]

    def echo(requests, context):
        context.send_initial_metadata(())
        yield from requests

    bench.handler, outgoing = echo, queue.Queue()
    stream_infer = "/inference.GRPCInferenceService/ModelStreamInfer"
    call = bench.channel.stream_stream(stream_infer)(iter(outgoing.get, None), timeout=30)
    assert call.initial_metadata() == () and call.is_active() and bench.proxy.connections == 1
    for message in (REQUEST, b"", b"last"):
        outgoing.put(message)
        assert next(call) == message
    outgoing.put(None)
    assert list(call) == [] and call.code() is Code.OK
    bench.ask(OTHER).result()
    assert not queued(bench.senders) and bench.proxy.connections == 0
    assert [record.args for record in caplog.records if "ModelInfer" in record.msg] == [
        (OTHER,),
        (stream_infer,),
    ]


def test_a_stream_that_fails_gives_all_its_messages_first(bench):
    def handler(_, context):
        yield from (b"%d" % number for number in range(200))
        context.abort(Code.DATA_LOSS, "gone")

    bench.handler, received = handler, []
    with pytest.raises(grpc.RpcError) as failure:
        received.extend(bench.channel.unary_stream(OTHER)(b"", timeout=30))
    assert (len(received), failure.value.code()) == (200, Code.DATA_LOSS)


def test_a_server_that_refuses_an_upload_midway_keeps_its_status(bench):
    bench.handler = lambda _, context: context.abort(Code.UNAUTHENTICATED, "who?")
    for _ in range(30):
        call = bench.channel.stream_unary(OTHER).future(iter(lambda: bytes(50_000), None), timeout=30)
        assert (call.code(), call.details()) == (Code.UNAUTHENTICATED, "who?")


@both_methods
def test_a_caller_that_hangs_up_cancels_its_call(bench, method):
    began, _, ended = bench.hold()
    call = bench.ask(method, timeout=None)
    assert began.wait(20) and call.cancel() and ended.wait(20)
    if method == MODEL_INFER:
        request, response = bench.call()
        assert (request.body, response.status, response.error) == (REQUEST, None, "the caller hung up")


def test_a_caller_that_stops_reading_holds_back_the_server_and_may_leave_without_a_traceback(bench):
    sent = []

    def flood(_, context):
        while context.is_active() and len(sent) < 1000:
            sent.append(True)
            yield bytes(2**20)

    bench.handler = flood
    with grpc.insecure_channel(bench.address, [*OPTIONS, ("grpc.http2.bdp_probe", 0)]) as channel:
        call = channel.unary_stream(OTHER)(b"", timeout=30)
        next(call)
        bench.handler = lambda requests, _: requests
        for _ in range(100):
            bench.ask(OTHER).result()
        assert len(sent) < 20 and call.cancel()
    wait_until(lambda: not bench.proxy.connections)


def test_a_cancelled_upload_does_not_reach_the_server_as_a_whole_one(bench, monkeypatch):
    finished = []

    async def done_writing(call):
        finished.append(call)

    # A server in Python can't reliably tell the two apart, so this watches the proxy's end of the call.
    monkeypatch.setattr("grpc.aio._call.StreamStreamCall.done_writing", done_writing)
    for _ in range(20):
        outgoing = queue.Queue()
        outgoing.put(b"part")
        call = bench.channel.stream_stream(OTHER)(iter(outgoing.get, None))
        assert next(call) == b"part" and call.cancel()
        outgoing.put(None)
    wait_until(lambda: not bench.proxy.connections)
    assert not finished


def test_a_call_that_ends_at_its_deadline_is_logged_as_504(bench, monkeypatch):
    monkeypatch.setattr("inferlog.pipeline.capture.grpc_proxy._DEADLINE_SLACK_SECONDS", 60)
    began, _, _ = bench.hold()
    call = bench.ask()
    assert began.wait(20) and call.cancel()
    assert bench.call()[1].status == 504


@both_methods
@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_messages_over_4_mb_pass_and_keep_their_names(bench, method, compression):
    def handler(requests, context):
        context.set_compression(compression)
        yield from requests

    bench.handler, large = handler, field(7, bytes(6 * 2**20)) + REQUEST
    assert bench.ask(method, large, compression=compression).result() == large
    if method == MODEL_INFER:
        request, _ = bench.call()
        assert (request.model, request.id, request.size) == ("churn", "a 1", len(large))


def test_a_call_waits_while_the_requests_under_way_fill_their_memory(new_bench, monkeypatch):
    monkeypatch.setattr(grpc_proxy, "_ALL_REQUESTS_BYTES", len(REQUEST))
    bench = new_bench()
    began, may_answer, _ = bench.hold()
    first = bench.ask()
    assert began.wait(20)
    began.clear()
    second = bench.ask()
    wait_until(lambda: bench.proxy._admission._waiting)
    assert not began.is_set()
    may_answer.set()
    assert first.result() == second.result() == REQUEST and bench.proxy._admission.used == 0


@both_methods
def test_a_message_past_the_limit_is_refused(new_bench, method, monkeypatch):
    limit = "grpc.max_receive_message_length"
    monkeypatch.setitem(grpc_proxy._TO_CALLERS, limit, 1000)
    assert new_bench().ask(method, bytes(2000)).code() is Code.RESOURCE_EXHAUSTED


@both_methods
def test_an_upstream_that_is_down_is_unavailable_and_the_first_call_after_it_is_back_passes(bench, method):
    bench.ask(OTHER).result()
    bench.server.stop(None).wait()
    assert [bench.ask(method).code() for _ in range(3)] == [Code.UNAVAILABLE] * 3
    if method == MODEL_INFER:
        assert {response.status for _, response in calls(bench.senders, 3)} == {503}
    bench.start_server()
    assert bench.ask(method).result() == REQUEST


def test_a_call_finishes_on_a_server_that_is_shutting_down_while_new_ones_fail(bench):
    began, may_answer, _ = bench.hold()
    call = bench.ask()
    assert began.wait(20)
    bench.handler = lambda requests, _: requests
    bench.server.stop(30)
    wait_until(lambda: "failed to connect" in bench.ask(OTHER).details())
    assert bench.ask(OTHER).code() is Code.UNAVAILABLE
    may_answer.set()
    assert call.result() == REQUEST


def test_draining_lets_a_call_finish(bench, on_loop):
    began, may_answer, _ = bench.hold()
    call = bench.ask()
    assert began.wait(20)
    bench.handler = lambda requests, _: requests

    async def begin():
        return asyncio.create_task(bench.proxy.drain(30))

    draining = on_loop(begin())
    wait_until(lambda: bench.ask(OTHER).code() is Code.UNAVAILABLE)
    may_answer.set()
    assert call.result() == REQUEST
    wait_until(draining.done)


def test_a_call_that_outlasts_the_draining_is_cut_and_logged(bench, on_loop):
    began, _, ended = bench.hold()
    call = bench.ask()
    assert began.wait(20)
    on_loop(bench.proxy.drain(0))
    assert bench.senders.stats().queued == 2 and bench.call()[1].error == "the proxy was stopped"
    assert call.code() is Code.UNAVAILABLE and ended.wait(20)


@pytest.mark.parametrize("is_trusted", [True, False])
def test_grpcs_checks_the_servers_certificate(new_bench, tmp_path, monkeypatch, is_trusted):
    authority = trustme.CA()
    issued = authority.issue_cert("localhost")
    (authority if is_trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    tls = grpc.ssl_server_credentials([(issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes())])
    bench = new_bench("grpcs://localhost:{}", tls)
    assert bench.ask().code() is (Code.OK if is_trusted else Code.UNAVAILABLE)


def test_proxy_variables_do_not_redirect_the_calls(new_bench, nowhere, monkeypatch):
    monkeypatch.setenv("grpc_proxy", f"http://{nowhere}")
    monkeypatch.setenv("no_grpc_proxy", "other.invalid")
    assert new_bench().ask().result() == REQUEST


@both_methods
def test_a_proxy_that_is_its_own_upstream_under_another_name_ends_the_loop(new_bench, method):
    call = new_bench("grpc://localhost:{own}").ask(method)
    assert call.code() is Code.FAILED_PRECONDITION and "lead back here" in call.details()


def test_a_port_that_another_grpc_server_has_is_refused(bench, on_loop):
    second = GrpcProxy(Upstream("grpc://127.0.0.1:1"), bench.proxy._recorder)
    with pytest.raises(OSError, match="taken"):
        on_loop(second.listen("127.0.0.1", bench.port))


def test_without_the_extra_one_sentence_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    with pytest.raises(SetupError, match=r"pip install 'inferlog\[grpc\]'"):
        _proxy_for(Upstream("grpc://127.0.0.1:1"), None)


def test_a_route_that_leaves_nothing_to_log_and_a_path_in_the_url_are_refused(new_bench):
    senders = new_bench(routes=["/inference.*"]).senders
    recorder = Recorder(senders, "t", 1000, lambda _: None, model=None, service="s", routes=["/v2/*"])
    with pytest.raises(SetupError, match="nothing would be logged"):
        GrpcProxy(Upstream("grpc://127.0.0.1:1"), recorder)
    with pytest.raises(SetupError, match="no path"):
        Upstream("grpc://127.0.0.1:1/v2")
