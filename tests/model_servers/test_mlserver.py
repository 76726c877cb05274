"""A real MLServer, behind the proxy over HTTP and gRPC, and through its own Kafka topics, to log lines."""

import json
import shutil
import struct
import uuid

import grpc
import httpx
import pytest

from inferlog.pipeline.capture.grpc_calls import MODEL_INFER
from inferlog.pipeline.local.broker import free_port
from tests.e2e.capture import capture_source, records_on
from tests.e2e.harness import wait_until
from tests.model_servers.running import PROGRAMS, lines_of, python_of, server
from tests.schemas.test_grpc_tensors import field, varint

pytestmark = pytest.mark.tools


def tensor(rows, **members):
    data = [value for row in range(rows) for value in (row, 0.5)]
    return {"inputs": [{"name": "x", "shape": [rows, 2], "datatype": "FP64", "data": data}]} | members


def message(rows, id, model=b"sum", is_raw=False):
    """The ModelInferRequest that says what `tensor` does."""
    data = struct.pack(f"<{2 * rows}d", *tensor(rows)["inputs"][0]["data"])
    described = field(1, b"x") + field(2, b"FP64") + field(3, varint(rows) + varint(2))
    inputs = (
        field(5, described) + field(7, data) if is_raw else field(5, described + field(5, field(7, data)))
    )
    return field(1, model) + field(3, id) + inputs


def call_over_grpc(rig, port):
    with (
        capture_source(rig, "proxy", "--upstream", f"grpc://127.0.0.1:{port}") as proxy,
        grpc.insecure_channel(f"127.0.0.1:{port}") as direct,
        grpc.insecure_channel(f"127.0.0.1:{proxy.own_port}") as proxied,
    ):

        def ask(method, request):
            """Return the call through the proxy, having checked that a direct one ends the same."""
            one, other = (way.unary_unary(method).future(request, timeout=60) for way in (direct, proxied))
            assert (one.code(), one.details()) == (other.code(), other.details())
            assert one.exception() or one.result() == other.result()
            assert set(one.trailing_metadata()) <= set(other.trailing_metadata())
            return other

        assert ask(MODEL_INFER, message(200, b"grpc")).initial_metadata() == (("x-inferlog-id", "grpc"),)
        assert ask(MODEL_INFER, message(200, b"raw", is_raw=True)).result()
        for name in (b"absent", b"private"):
            assert ask(MODEL_INFER, message(1, name, name)).code() is grpc.StatusCode.NOT_FOUND
        assert ask(MODEL_INFER.replace("ModelInfer", "ModelReady"), field(1, b"sum")).result() == b"\x08\x01"
        assert ask(MODEL_INFER.replace("ModelInfer", "ModelStreamInfer"), message(2, b"stream")).result()
        assert ask("/no.Such/Method", b"").code() is grpc.StatusCode.UNIMPLEMENTED
        assert proxy.metric("capture_responses_total") == 7
        assert proxy.stop() == 0


def test_calls_over_http_grpc_and_kafka_become_lines(rig, tmp_path):
    asked, answered = topics = [f"{rig.events}-{side}" for side in ("input", "output")]
    for topic in topics:
        rig.create_topic(topic)
    rig.settings["intake"] = {"mlserver": {"topics": topics, "format": "mlserver"}}
    rig.settings["models"] = {"private": {"drop_fields": ["x"]}}
    (folder := tmp_path / "models" / "sum").mkdir(parents=True)
    shutil.copy(PROGRAMS / "mlserver_model.py", folder)
    (folder / "model-settings.json").write_text('{"name": "sum", "implementation": "mlserver_model.Sum"}')
    settings = {f"{kind}_port": free_port() for kind in ("http", "grpc", "metrics")}
    settings |= {"host": "127.0.0.1", "debug": False, "parallel_workers": 0, "kafka_enabled": True}
    settings |= {"kafka_servers": rig.address, "kafka_topic_input": asked, "kafka_topic_output": answered}
    (folder.parent / "settings.json").write_text(json.dumps(settings))
    url, path = f"http://127.0.0.1:{settings['http_port']}", "/v2/models/sum/infer"
    command = [python_of("mlserver").with_name("mlserver"), "start", folder.parent]

    with (
        server(command, tmp_path, f"{url}/v2/models/sum/ready"),
        capture_source(rig, "proxy", "--upstream", url) as proxy,
    ):
        direct, proxied = (httpx.post(base + path, json=tensor(200, id="http")) for base in (url, proxy.url))
        assert proxied.content == direct.content and proxied.headers["content-encoding"] == "gzip"
        assert proxied.headers.keys() - direct.headers.keys() == {"x-inferlog-id"}
        assert httpx.post(proxy.url + path, json={"id": "wrong"}).status_code == 422
        assert httpx.get(f"{proxy.url}/v2/health/ready").is_success
        assert proxy.stop() == 0
        call_over_grpc(rig, settings["grpc_port"])

        def ask(body, key=None):
            rig.send(asked, [json.dumps(body).encode()], key=key, headers=[("mlserver-model", b"sum")])

        # It reads from the topic's end, once it has found that.
        wait_until(lambda: ask(tensor(1), uuid.uuid4().hex.encode()) or records_on(rig, answered))
        ask(tensor(2), b"by-key")
        ask(tensor(3, id="by-body"))
        wait_until(lambda: {b"by-key", b"by-body"} <= {record.key for record in records_on(rig, answered)})

    lines = lines_of(rig)
    for id, rows in (("http", 200), ("by-key", 2), ("by-body", 3)):
        found = [
            (line["model"], line["request"], line["outputs"]) for (its, _), line in lines.items() if its == id
        ]
        assert found == [("sum", {"x": [row, 0.5]}, {"sum": row + 0.5}) for row in range(rows)]
    assert lines["wrong", 0]["http_status"] == 422 and lines["wrong", 0]["error"]
    assert {line.get("route") for line in lines.values()} == {path, MODEL_INFER, None}

    def alike(id):
        own = ("id", "time", "time_ms", "eval_duration_us", "route", "form", "source")
        return [{key: value for key, value in lines[id, row].items() if key not in own} for row in range(200)]

    assert alike("grpc") == alike("raw") == alike("http")
    failures = [(lines[id, 0]["http_status"], lines[id, 0]["error"]) for id in ("absent", "private")]
    assert failures == [(404, "Model absent with version  not found"), (404, "Not Found")]
    assert ("stream", 0) not in lines
