"""Bodies of many megabytes pass a topic with Kafka's default limit, by each way in, and are stored once."""

import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from email import message_from_bytes
from http.server import ThreadingHTTPServer
from random import Random

import httpx
import numpy as np
import pyarrow.parquet
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from inferlog_client import Client
from tests.e2e.capture import capture_source
from tests.e2e.harness import event, wait_until
from tests.e2e.test_intake import send_calls, topics  # noqa: F401
from tests.e2e.test_proxy import Echo, echo  # noqa: F401
from tests.pipeline.test_forms import PNG
from tests.pipeline.test_parts_agree import through_middleware


def text(seed, size=3_000_000):
    """It can't be compressed to fit the topic."""
    return Random(seed).randbytes(size // 2).hex()


def test_uploads_through_the_proxy_while_workers_are_killed(rig, echo):  # noqa: F811
    def post(number):
        assert httpx.post(
            proxy.url, content=pictures[number], headers={"x-request-id": str(number)}
        ).is_success

    pictures = [
        PNG + Random(n).randbytes(size) for n, size in enumerate([32 * 2**20 - 300, *[2_500_000] * 17])
    ]
    rig.settings["logs"]["max_age"] = 0.2
    with capture_source(rig, "proxy", "--upstream", echo.url, "--model", "m") as proxy:
        for start in (0, 6):
            worker = rig.worker("--agent", "logs")
            with ThreadPoolExecutor(3) as pool:
                list(pool.map(post, range(start, start + 6)))
            wait_until(lambda start=start: len(rig.paths("files")) > 2 * start, despite=FileNotFoundError)
            worker.kill()
        list(map(post, range(12, 18)))
        wait_until(lambda: proxy.metric("capture_sent_total") == 36)
        assert proxy.stop() == 0
    rig.drain("--agent", "logs")
    lines = sorted(rig.lines(), key=lambda line: int(line["id"]))
    for line, picture in zip(lines, pictures, strict=True):
        assert (
            rig.read(line["request"]["input"]["path"])
            == rig.read(line["outputs"]["output"]["path"])
            == picture
        )
    assert len(rig.paths("files")) == 36
    rig.cli("verify", rig.store, "--deep")


def test_the_client_the_middleware_the_collector_an_intake_and_a_file(rig, topics, tmp_path):  # noqa: F811
    rig.settings["models"] = {"m": {"layout": "envelope"}}
    client = Client(rig.address, events_topic=rig.events, spool=tmp_path / "spool")
    client.log_inference("m", {"p": text("client")}, {"y": 1}, id="client")
    through_middleware(client, "m", "middleware", {"p": text("middleware")}, {"y": 1})
    assert client.close(60)
    with capture_source(rig, "collect", "--model", "m") as collector:
        for side, body in (("request", {"p": text("collector")}), ("response", {"y": 1})):
            headers = {"Ce-Id": "collector", "Ce-Type": f"org.kubeflow.serving.inference.{side}"}
            assert httpx.post(collector.url, headers=headers, json=body, timeout=60).status_code == 200
    (path := tmp_path / "calls.jsonl").write_bytes(event(0, "m", id="file", request={"p": text("file")}))
    for _ in range(2):
        rig.cli("send", "events", path)
    rig.create_topic(roomy := f"{rig.events}-roomy", 1, {"max.message.bytes": "9000000"})
    rig.settings["intake"]["shop"]["topics"] = [roomy]
    send_calls(rig, [roomy, roomy], [0], text("c0"))
    rig.drain()
    found = sorted((line["id"], line["request"]["p"] == text(line["id"])) for line in rig.lines())
    assert found == [(id, True) for id in ("c0", "client", "collector", "file", "middleware")]
    assert json.loads(rig.cli("verify", rig.store, "--json").stdout)["repeated"] == 1


def test_a_dead_letter_that_holds_no_value_is_replayed_from_its_pieces(rig, tmp_path):
    rig.settings["models"] = {"m": {"drop_fields": ["user"]}}
    (path := tmp_path / "calls.jsonl").write_bytes(event(0, "m", request=[{"user": "ann", "p": text(0)}]))
    rig.cli("send", "events", path)
    rig.drain("--agent", "logs")
    [letter] = rig.dead_letters()
    assert letter["redacted"] and len(letter["pieces"]) == 13
    rig.settings["models"]["m"]["layout"] = "envelope"
    logs = rig.settings.pop("logs")  # a replay needs no topic in its settings
    assert "1 sent" in rig.cli("replay", rig.store).stdout
    rig.settings["logs"] = logs
    rig.drain("--agent", "logs")
    assert [line["request"] == {"p": text(0)} for line in rig.lines()] == [True]


def png(pixels):
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def pixels_of(pictures):
    return [np.asarray(Image.open(io.BytesIO(one))).ravel() for one in pictures]


def test_an_image_classifier_is_retrained_on_the_pictures_that_it_was_shown(rig, tmp_path):
    class Classifier(Echo):
        def do_POST(self):
            head = f"content-type: {self.headers['content-type']}\r\n\r\n".encode()
            form = message_from_bytes(head + self.rfile.read(int(self.headers["content-length"])))
            [digit] = first.predict(pixels_of([form.get_payload(-1).get_payload(decode=True)]))
            self.send_response(200)
            self.send_header("content-length", str(len(answer := b'{"digit":%d}' % digit)))
            self.end_headers()
            self.wfile.write(answer)

    digits = load_digits()
    first = LogisticRegression(max_iter=1000).fit(digits.data[:20], digits.target[:20])
    with ThreadingHTTPServer(("127.0.0.1", 0), Classifier) as server, httpx.Client() as web:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        upstream, labels = f"http://127.0.0.1:{server.server_port}", ["id,label"]
        with capture_source(rig, "proxy", "--upstream", upstream, "--model", "digits") as proxy:
            for image, digit in zip(digits.images[20:320], digits.target[20:320], strict=True):
                answer = web.post(proxy.url, data={"camera": "north"}, files={"image": png(image)})
                labels.append(f"{answer.headers['x-inferlog-id']},{digit}")
            assert proxy.stop() == 0
        server.shutdown()
    rig.drain("--agent", "logs")
    (tmp_path / "labels.csv").write_text("\n".join(labels))
    flags = "--name", "v1", "--format", "parquet", "--split", "time:100", "--labels", tmp_path / "labels.csv"
    rig.cli("dataset", rig.store, "digits", *flags)
    train = pyarrow.parquet.read_table(f"{rig.store}/manifests/digits/v1/train").to_pydict()
    assert sorted(train["image"]) == sorted(map(png, digits.images[20:320]))
    second = LogisticRegression(max_iter=1000).fit(pixels_of(train["image"]), train["label"])
    held_out = digits.data[1000:], digits.target[1000:]
    assert second.score(*held_out) > first.score(*held_out) + 0.05
