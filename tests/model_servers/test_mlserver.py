"""A real MLServer, behind the proxy over HTTP and gRPC, and through its own Kafka topics, to log lines.

Two models in it are also compared.
"""

import json
import shutil
import struct
import uuid
from contextlib import contextmanager

import grpc
import httpx
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score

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


@contextmanager
def mlserver(folder, models, **settings):
    """Serve classes of mlserver_model.py with their parameters, by name. Yield the URL and the gRPC port."""
    for name, (kind, extra) in models.items():
        (own := folder / "models" / name).mkdir(parents=True)
        shutil.copy(PROGRAMS / "mlserver_model.py", own)
        model = {"name": name, "implementation": f"mlserver_model.{kind}", "parameters": {"extra": extra}}
        (own / "model-settings.json").write_text(json.dumps(model))
    settings |= {f"{kind}_port": free_port() for kind in ("http", "grpc", "metrics")}
    settings |= {"host": "127.0.0.1", "debug": False, "parallel_workers": 0}
    (folder / "models" / "settings.json").write_text(json.dumps(settings))
    url = f"http://127.0.0.1:{settings['http_port']}"
    command = [python_of("mlserver").with_name("mlserver"), "start", folder / "models"]
    with server(command, folder, f"{url}/v2/models/{name}/ready"):
        yield url, settings["grpc_port"]


def test_calls_over_http_grpc_and_kafka_become_lines(rig, tmp_path):
    asked, answered = topics = [f"{rig.events}-{side}" for side in ("input", "output")]
    for topic in topics:
        rig.create_topic(topic)
    rig.settings["intake"] = {"mlserver": {"topics": topics, "format": "mlserver"}}
    rig.settings["models"] = {"private": {"drop_fields": ["x"]}}
    kafka = {"kafka_servers": rig.address, "kafka_topic_input": asked, "kafka_topic_output": answered}
    path = "/v2/models/sum/infer"

    with (
        mlserver(tmp_path, {"sum": ("Sum", {})}, kafka_enabled=True, **kafka) as (url, grpc_port),
        capture_source(rig, "proxy", "--upstream", url) as proxy,
    ):
        direct, proxied = (httpx.post(base + path, json=tensor(200, id="http")) for base in (url, proxy.url))
        assert proxied.content == direct.content and proxied.headers["content-encoding"] == "gzip"
        assert proxied.headers.keys() - direct.headers.keys() == {"x-inferlog-id"}
        assert httpx.post(proxy.url + path, json={"id": "wrong"}).status_code == 422
        assert httpx.get(f"{proxy.url}/v2/health/ready").is_success
        assert proxy.stop() == 0
        call_over_grpc(rig, grpc_port)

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


def test_two_trained_models_are_compared_on_logged_calls(rig, tmp_path):
    pixels, digits = load_digits(return_X_y=True)
    pixels, served = pixels / 16, slice(1200, 1700)
    trained = {
        name: LogisticRegression().fit(pixels[:n], digits[:n]) for name, n in (("old", 40), ("new", 1200))
    }
    models = {
        name: ("Linear", {"weights": one.coef_.tolist(), "offsets": one.intercept_.tolist()})
        for name, one in trained.items()
    }

    def compare(*flags, status=0):
        flags = [*flags, "--labels", labels, "--json"]
        return rig.cli("compare", rig.store, "old", *flags, status=status)

    with (
        mlserver(tmp_path, models) as (url, grpc_port),
        capture_source(rig, "proxy", "--upstream", url) as proxy,
    ):
        with httpx.Client() as web:
            for n, batch in enumerate(pixels[served].reshape(-1, 4, 64)):
                inputs = [{"name": "x", "shape": [4, 64], "datatype": "FP64", "data": batch.ravel().tolist()}]
                web.post(f"{proxy.url}/v2/models/old/infer", json={"id": f"c{n}", "inputs": inputs})
        wait_until(lambda: len(records_on(rig)) == 2 * 125)
        rig.drain("--agent", "logs")
        rows = (f"c{n // 4},{n % 4},{digit}\n" for n, digit in enumerate(digits[served]))
        (labels := tmp_path / "labels.csv").write_text("id,row,label\n" + "".join(rows))
        new = f"{url}/v2/models/new/infer"
        better = json.loads(
            compare("--candidate", f"grpc://127.0.0.1:{grpc_port}", "--candidate-model", "new").stdout
        )
        worse = json.loads(compare("--candidate", url, "--against", new, status=1).stdout)
        assert "x-inferlog-id" in compare("--candidate", proxy.url, status=2).stderr
    old, new = (accuracy_score(digits[served], one.predict(pixels[served])) for one in trained.values())
    for found, verdict, expected in ((better, "better", (old, new)), (worse, "worse", (new, old))):
        assert (found["verdict"], found["calls"], found["rows"], found["failed"]) == (verdict, 125, 500, 0)
        assert [found["metrics"]["accuracy"][side] for side in ("current", "candidate")] == pytest.approx(
            expected
        )
