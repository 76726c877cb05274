"""Fashion-MNIST (Zalando Research, MIT licence), from Debian's dataset-fashion-mnist."""

import gzip
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from inferlog import read_batches

DATA = Path("/usr/share/datasets/fashion-mnist")


def pair(name):
    return DATA / f"{name}-images-idx3-ubyte.gz", DATA / f"{name}-labels-idx1-ubyte.gz"


def original(name):
    images, labels = (gzip.decompress(path.read_bytes()) for path in pair(name))
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784), np.frombuffer(
        labels, np.uint8, offset=8
    )


def accuracy(train, test):
    """Of a linear classifier, fitted by ridge regression in one pass."""
    gram, sums = np.eye(784), np.zeros((784, 10))
    for batch in train:
        pixels = batch.features / 255
        gram += pixels.T @ pixels
        sums += pixels.T @ np.eye(10)[batch.labels.astype(int)]
    weights = np.linalg.solve(gram, sums)
    return np.concatenate([(batch.features @ weights).argmax(1) == batch.labels for batch in test]).mean()


@pytest.mark.slow
@pytest.mark.tools
@pytest.mark.timeout(900)
@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_from_idx_through_kafka_and_s3_to_a_classifier(rig, minio, form):
    rig.use_s3(minio)
    rig.settings["datasets"] = {"fashion": {"width": 784, "kind": form, "label_required": True}}
    splits, flags = {"train": "train", "test": "t10k"}, ["--sparse"] * (form == "sparse")
    for split, name in splits.items():
        rig.cli("idx", "send", *pair(name), "--dataset", "fashion", "--split", split, *flags)
    rig.drain()
    repack = ["--shard-size", "50MB"] * (form == "sparse")
    channels = json.loads(rig.cli("manifest", rig.store, "fashion", "--name", "v1", *repack).stdout)
    manifests = {
        channel["ChannelName"]: channel["DataSource"]["S3DataSource"]["S3Uri"] for channel in channels
    }

    def batches(split):
        return read_batches(manifests[split], storage_options={"endpoint_url": minio.endpoint})

    for split, name in splits.items():
        (images, labels), at = original(name), 0
        for batch in batches(split):
            pixels = batch.features.toarray() if form == "sparse" else batch.features
            assert np.array_equal(pixels, images[at : at + len(batch)])
            assert np.array_equal(batch.labels, labels[at : at + len(batch)])
            at += len(batch)
        assert at == {"train": 60_000, "test": 10_000}[split]
    sources = json.loads(rig.read("manifests/fashion/v1/provenance.json"))["idx_sources"]
    assert {source["features"]["sha256"]: source["records"] for source in sources} == {
        hashlib.sha256(pair(name)[0].read_bytes()).hexdigest(): count
        for name, count in (("train", 60_000), ("t10k", 10_000))
    }
    if form == "dense":
        assert accuracy(batches("train"), batches("test")) >= 0.8


@pytest.mark.slow
@pytest.mark.tools
@pytest.mark.parametrize("flags", [[], ["--sparse"]], ids=["dense", "sparse"])
def test_encode_then_export_gives_back_the_original_bytes(rig, tmp_path, flags):
    shard, images, labels = tmp_path / "a.pbr", tmp_path / "images", tmp_path / "labels"
    rig.cli("idx", "encode", *pair("train"), "-o", shard, *flags)
    rig.cli("idx", "export", shard, "-o", images, "--labels", labels)
    shard.unlink()
    for exported, source in zip((images, labels), pair("train"), strict=True):
        assert exported.read_bytes() == gzip.decompress(source.read_bytes())


@pytest.mark.slow
def test_a_row_of_a_million_values_passes_through_a_topic_that_allows_it(rig, tmp_path):
    topic = f"{rig.examples}-large"
    rig.create_topic(topic, 1, {"max.message.bytes": str(2**25)})
    rig.settings["training"]["topics"] = [topic]
    values = np.random.default_rng(0).random(10**6, np.float32)
    (tmp_path / "a.jsonl").write_text(json.dumps({"dataset": "wide", "features": values.tolist()}))
    try:
        rig.cli("send", "examples", tmp_path / "a.jsonl")
        rig.drain()
    finally:
        rig.admin(lambda admin: admin.delete_topics([topic]))
    [batch] = read_batches(f"{rig.store}/training/wide/train")
    assert np.array_equal(batch.features, [values])
