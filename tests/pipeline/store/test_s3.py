"""The requests that reach S3, and what becomes of those that fail."""

import json
import re
from collections import Counter

import numpy as np
import pytest

from inferlog import read_batches
from inferlog.pipeline.sink.writer import Writer
from inferlog.pipeline.store.layout import Source
from inferlog.pipeline.store.store import StorageSettings, StoreError, open_store, s3_options
from inferlog.pipeline.store.user_files import open_output
from inferlog.schemas.journal.commit_pb2 import Commit, File
from tests.e2e.flaky_proxy import FlakyProxy
from tests.e2e.harness import example
from tests.pipeline.conftest import cli  # noqa: F401


@pytest.fixture
def proxy(s3, monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    with FlakyProxy(s3.port) as running:
        running.storage = StorageSettings(endpoint_url=running.endpoint)
        yield running


def test_options_are_merged_into_our_tables(s3):
    options = {
        "s3_additional_kwargs": {"StorageClass": "STANDARD_IA"},
        "client_kwargs": {"verify": True},
        "config_kwargs": {"connect_timeout": 7},
    }
    storage = StorageSettings(endpoint_url=s3.endpoint, region="eu-north-1", sse="AES256", options=options)
    store = open_store(bucket := s3.new_bucket(), storage)
    store.write("written", b"1")
    store.create("created", b"1")
    store.copy("written", "copied")
    with open_output(f"{bucket}/uploaded", storage) as file:
        file.write(b"1")
    for key in ("written", "created", "copied", "uploaded"):
        head = s3.fs.call_s3("head_object", Bucket=bucket[5:], Key=key)
        assert (head["ServerSideEncryption"], head["StorageClass"]) == ("AES256", "STANDARD_IA"), key
    config = store.fs.s3.meta.config
    assert (config.region_name, config.read_timeout, config.connect_timeout) == ("eu-north-1", 60, 7)


def test_an_option_that_contradicts_a_setting_is_warned_of(caplog):
    options = {"s3_additional_kwargs": {"ServerSideEncryption": "AES256"}}
    s3_options("s3://bucket", StorageSettings(sse="aws:kms", options=options))
    assert "ServerSideEncryption overrides" in caplog.text


def test_commands_and_readers_outlive_a_500_and_a_503_at_every_request(rig, s3, proxy, cli):  # noqa: F811
    rig.use_s3(s3)
    rig.send(rig.examples, map(example, range(3)), partition=0)
    rig.drain("--agent", "training")
    rig.settings["storage"]["endpoint_url"] = proxy.endpoint
    attempts = Counter()

    def fault(request):
        attempts[request] += 1
        return (None, 500, "unavailable")[attempts[request] % 3]

    proxy.fault = fault
    assert open_store(rig.store, proxy.storage).honours_create()
    assert b"OK" in cli("verify", rig.store, "--deep", "--config", rig.config())
    [channel] = json.loads(cli("manifest", rig.store, "digits", "--config", rig.config()))
    url = channel["DataSource"]["S3DataSource"]["S3Uri"]
    batches = read_batches(url, storage_options={"endpoint_url": proxy.endpoint})
    assert np.concatenate([batch.features[:, 0] for batch in batches]).tolist() == [0, 1, 2]
    assert proxy.faults[500] == proxy.faults["unavailable"] == proxy.faults[None] > 10


def test_a_large_publish_is_one_request_and_a_failed_upload_is_aborted(s3, proxy, monkeypatch):
    store = open_store(bucket := s3.new_bucket(), proxy.storage)
    store.write("staged", b"1")
    monkeypatch.setattr("s3fs.core.MANAGED_COPY_THRESHOLD", 0)  # 150 MiB, past which s3fs copies in parts
    monkeypatch.setattr("s3fs.core.calculate_chunksize", lambda *_, **__: 8)
    proxy.fault = lambda request: 403 if request.startswith("PUT") else None
    with pytest.raises(StoreError):
        store.copy("staged", "published")
    assert not any("upload" in request for request in proxy.requests)
    with pytest.raises(StoreError), open_output(f"{bucket}/shard", proxy.storage) as file:
        file.write(bytes(16))
    assert any("partNumber" in request for request in proxy.requests)
    assert not s3.fs.list_multipart_uploads(bucket[5:])


def test_a_commit_makes_the_documented_requests(s3, proxy, pytestconfig):
    page = (pytestconfig.rootpath / "docs/operations.md").read_text()
    table = re.findall(r"^\| Each (file|commit)\b.*?\| (\d) \| (\d) \| (\d) \|$", page, re.M)
    cost = {name: np.array(counts, int) for name, *counts in table}
    store = open_store(s3.new_bucket(), proxy.storage)
    writer = Writer(store, Source("events", 0), lambda step, *arguments: step(*arguments))
    writer.recover()
    for count in (2, 0, 1, 3):
        proxy.requests.clear()
        files = [File(path=f"logs/{count}-{number}") for number in range(count)]
        writer.commit(Commit(files=files), [b"1"] * count)
        made = Counter(request.split()[0] for request in proxy.requests)
        if count != 2:  # the first commit after an assignment also looks for leftovers
            found = [made.pop(method, 0) for method in ("PUT", "HEAD", "DELETE")]
            assert (found, made) == (list(cost["commit"] + count * cost["file"]), {})
