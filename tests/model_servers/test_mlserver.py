"""A real MLServer, behind the proxy and through its own Kafka topics, to log lines."""

import json
import shutil
import uuid

import httpx
import pytest

from inferlog.pipeline.local.broker import free_port
from tests.e2e.capture import capture_source, records_on
from tests.e2e.harness import wait_until
from tests.model_servers.running import PROGRAMS, lines_of, python_of, server

pytestmark = pytest.mark.tools


def tensor(rows, **members):
    data = [value for row in range(rows) for value in (row, 0.5)]
    return {"inputs": [{"name": "x", "shape": [rows, 2], "datatype": "FP64", "data": data}]} | members


def test_calls_over_http_and_over_kafka_become_lines(rig, tmp_path):
    asked, answered = topics = [f"{rig.events}-{side}" for side in ("input", "output")]
    for topic in topics:
        rig.create_topic(topic)
    rig.settings["intake"] = {"mlserver": {"topics": topics, "format": "mlserver"}}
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
    assert {line.get("route") for line in lines.values()} == {path, None}
