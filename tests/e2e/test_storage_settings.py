"""The [storage] settings, the documented S3 policy, and secrets that must not show."""

import json
import re
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import botocore.session
import pytest

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.local.broker import free_port
from inferlog.pipeline.settings import Settings, load_settings
from inferlog.pipeline.store.store import StorageSettings, StoreError, open_store
from tests.e2e.harness import event, example

OPERATIONS = Path(__file__).parents[2] / "docs" / "operations.md"


def test_every_object_is_encrypted_with_the_given_key(rig, s3):
    rig.use_s3(s3)
    rig.settings["storage"] |= {"sse": "aws:kms", "sse_kms_key_id": "alias/inferlog"}
    rig.send(rig.events, [event(0), b"broken"])
    rig.send(rig.examples, [example(0)])
    rig.drain()
    bucket, paths = rig.store.split("/")[2], rig.paths()
    assert {path.partition("/")[0] for path in paths} == {"_journal", "dead-letters", "logs", "training"}
    heads = [s3.fs.call_s3("head_object", Bucket=bucket, Key=f"store/{path}") for path in paths]
    assert {(h["ServerSideEncryption"], h["SSEKMSKeyId"]) for h in heads} == {("aws:kms", "alias/inferlog")}


@pytest.mark.tools
def test_a_worker_needs_no_more_than_the_documented_policy(rig, minio):
    rig.use_s3(minio)
    policy = re.search(r"```json\n(.+?)```", OPERATIONS.read_text(), re.S)[1]
    policy = policy.replace("my-bucket/inferlog", rig.store.removeprefix("s3://"))
    policy = policy.replace("my-bucket", rig.store.split("/")[2])
    sts = botocore.session.Session().create_client("sts", endpoint_url=minio.endpoint)
    role = {"RoleArn": "arn:minio:iam:::role/worker", "RoleSessionName": "worker"}
    keys = sts.assume_role(**role, Policy=json.dumps(json.loads(policy)))["Credentials"]
    options = {"key": keys["AccessKeyId"], "secret": keys["SecretAccessKey"], "token": keys["SessionToken"]}
    rig.settings["storage"]["options"] = options
    rig.create_topic(rig.labels)
    rig.send(rig.events, [event(0), b"broken"])
    rig.send(rig.examples, [example(0)])

    assert "WARNING" not in rig.drain().stderr
    assert (len(rig.lines()), len(rig.records()), len(rig.dead_letters())) == (1, 1, 1)
    assert rig.paths("_staging") == []
    with pytest.raises(StoreError, match="Access Denied"):
        open_store(rig.store, StorageSettings(**rig.settings["storage"])).delete(rig.paths("_journal")[0])


class Refusal(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # which answers "Expect: 100-continue"

    def do_PUT(self):
        self.server.signatures.append(self.headers["Authorization"])
        body = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(403)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_requests_go_to_the_endpoint_for_the_region_and_a_refusal_shows_no_secret(rig):
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusal) as server:
        server.signatures = []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        rig.store = "s3://bucket/store"
        rig.settings["storage"] = {
            "endpoint_url": f"http://127.0.0.1:{server.server_port}",
            "region": "eu-north-1",
            "options": {"key": "someone", "secret": "planted", "token": "planted"},
        }
        (line,) = rig.drain("--log-format", "json", status=2).stderr.splitlines()
        server.shutdown()
    assert re.search(r"Credential=someone/\d+/eu-north-1/s3/", server.signatures[0])
    assert re.fullmatch(r"can't write s3://bucket/store/\S+: Access Denied", json.loads(line)["message"])


def test_failed_uploads_leave_no_copies_in_memory():
    store = open_store("s3://bucket/store", StorageSettings(endpoint_url=f"http://127.0.0.1:{free_port()}"))
    data = bytes(32 * 2**20)
    tracemalloc.start()
    try:
        for _ in range(3):
            with pytest.raises(StoreError, match="Could not connect"):
                store.write("shard", data)
        assert tracemalloc.get_traced_memory()[1] < len(data)
    finally:
        tracemalloc.stop()


def test_keys_in_a_url_are_refused_and_not_repeated():
    with pytest.raises(SetupError, match="can't hold keys") as caught:
        open_store(
            "s3://key:planted/more@bucket/store",
            StorageSettings(endpoint_url=f"http://127.0.0.1:{free_port()}"),
        )
    assert "planted" not in str(caught.value)


def test_printed_settings_hold_no_secret():
    settings = Settings(
        hmac_key="planted",
        kafka={
            "sasl_mechanism": "PLAIN",
            "username": "someone",
            "password": "planted",
            "key_password": "planted",
        },
        storage={"options": {"secret": "planted"}},
        notices={"url": "https://example.com/planted"},
    )
    assert "someone" in repr(settings) and "planted" not in f"{settings} {settings!r}"


@pytest.mark.parametrize(
    "text",
    [
        '[kafka]\npassword = "planted"',
        '[kafka]\npasword = "planted"',
        "[kafka]\npassword = planted",
        '[kafka]\npassword = ["planted"]',
        '[notices]\nurl = "example.com/planted"',
        '[storage]\noptions = "planted"',
        'broker = "someone:planted@127.0.0.1:9092"',
    ],
)
def test_a_wrong_setting_is_reported_without_its_value(tmp_path, text):
    (config := tmp_path / "inferlog.toml").write_text(text)
    with pytest.raises(SetupError) as caught:
        load_settings(config)
    assert "planted" not in str(caught.value)


def test_a_wrong_variable_is_reported_without_its_value(monkeypatch):
    monkeypatch.setenv("INFERLOG_STORAGE__OPTIONS", '{"secret": "planted"')
    with pytest.raises(SetupError) as caught:
        load_settings()
    assert "planted" not in str(caught.value)
