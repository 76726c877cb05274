"""`manifest`, on stores filled by the real agent and commit code."""

import hashlib
import json
import math
import re
import time
from datetime import UTC, datetime

import botocore.session
import numpy as np
import pytest
from botocore.validate import ParamValidator

from inferlog import DataError, read_batches
from inferlog.agents.record import PlainRecord
from inferlog.agents.training.examples import ExampleEncoder
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.buffer import Buffer
from inferlog.pipeline.sink.writer import Writer
from inferlog.pipeline.store.layout import Source
from inferlog.pipeline.store.store import open_store
from inferlog.pipeline.training import snapshot
from inferlog.pipeline.training.snapshot import obstacles
from inferlog.schemas.journal.commit_pb2 import Commit


@pytest.fixture
def commit(tmp_path):
    def run(examples, partition=0):
        source, settings = Source("examples", partition), Settings()
        writer = Writer(open_store(tmp_path, settings.storage), source, lambda step, *args: step(*args))
        start = writer.recover() or 0
        buffer = Buffer(source, Commit(start_offset=start), settings)
        values = [json.dumps({"dataset": "d"} | example).encode() for example in examples]
        ExampleEncoder({}).process(
            [PlainRecord(start + n, 0, value) for n, value in enumerate(values)], buffer
        )
        buffer.advance(start + len(values), len(values))
        made, contents = buffer.close()
        writer.commit(made, contents)
        return made

    return run


@pytest.fixture
def freeze(cli, tmp_path):
    """Returns the provenance, or the message of a refusal."""

    def run(*options, name="v1", status=0):
        result = cli("manifest", tmp_path, "d", "--name", name, *options, status=status)
        return (
            result if status else json.loads((tmp_path / f"manifests/d/{name}/provenance.json").read_text())
        )

    return run


def rows(numbers, **fields):
    return [{"features": [number, 0], "label": number % 3} | fields for number in numbers]


def read(tmp_path, manifest="v1/train.manifest"):
    batches = read_batches(tmp_path / "manifests/d" / manifest)
    return np.concatenate([batch.features[:, 0] for batch in batches]).tolist()


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_snapshot_has_a_manifest_per_split_and_their_provenance(commit, cli, tmp_path):
    commit(rows([9], dataset="other"))
    commit(rows([0, 1]) + rows([5], split="test") + [{"features": "bad"}])
    commit(rows([2]))
    commit(rows([3]), partition=1)
    (tmp_path / "training/d/train/stray.pbr").write_text("in no commit")
    channels = json.loads(cli("manifest", tmp_path, "d", "--name", "v1"))
    folder = tmp_path / "manifests/d/v1"
    assert {c["ChannelName"]: c["DataSource"]["S3DataSource"]["S3Uri"] for c in channels} == {
        split: f"file://{folder}/{split}.manifest" for split in ("test", "train")
    }
    names = [f"examples-{partition}-{offset:020d}.pbr" for partition, offset in ((0, 1), (0, 5), (1, 0))]
    prefix = tmp_path / "training/d/train"
    assert json.loads((folder / "train.manifest").read_text()) == [{"prefix": f"file://{prefix}/"}, *names]
    assert (read(tmp_path), read(tmp_path, "v1/test.manifest")) == ([0, 1, 2, 3], [5])
    found = json.loads((folder / "provenance.json").read_text())
    assert (found["format_version"], found["feature_dim"], found["sparse"]) == (1, 2, False)
    assert [(o["partition"], o["start_offset"], o["end_offset"]) for o in found["offsets"]] == [
        (0, 1, 6),
        (1, 0, 1),
    ]
    train = found["splits"]["train"]
    assert [(shard["records"], shard["sha256"]) for shard in train["shards"]] == [
        (count, hashlib.sha256((prefix / name).read_bytes()).hexdigest())
        for count, name in zip((2, 1, 1), names, strict=True)
    ]
    counts = {"0": 2, "1": 1, "2": 1}
    assert train["labels"] == {
        "value_type": "float32",
        "width": 1,
        "min": 0,
        "max": 2,
        "mean": 0.75,
        "counts": counts,
    }


def test_a_snapshot_never_changes(commit, freeze, tmp_path):
    commit(rows([1]))
    freeze()
    before = files(tmp_path / "manifests")
    commit(rows([2]))
    assert "snapshots never change" in freeze("--shard-size", "1MB", status=2)
    assert files(tmp_path / "manifests") == before and read(tmp_path) == [1]


def test_of_two_runs_with_one_name_the_later_leaves_nothing(commit, freeze, tmp_path, monkeypatch):
    commit(rows([1]))
    select, won = snapshot.select, {}

    def overtaken(*arguments):
        monkeypatch.setattr(snapshot, "select", select)
        freeze("--shard-size", "1MB")
        won.update(files(tmp_path / "manifests"))
        commit(rows([2]))
        return select(*arguments)

    monkeypatch.setattr(snapshot, "select", overtaken)
    assert "snapshots never change" in freeze("--shard-size", "1MB", status=2)
    assert files(tmp_path / "manifests") == won and read(tmp_path) == [1]


def test_a_time_range_takes_whole_commits(commit, freeze, tmp_path):
    times = []
    for number in range(3):
        times.append(datetime.fromtimestamp(commit(rows([number])).committed_ms // 10 / 100, UTC).isoformat())
        time.sleep(0.03)
    freeze("--since", times[1].replace("+00:00", ""), "--until", times[2])
    assert read(tmp_path) == [1]
    assert "in this time range" in freeze("--until", "2001-01-01", name="v2", status=1)


def test_consecutive_snapshots_miss_no_commit_that_came_to_light_late(commit, freeze, tmp_path):
    def now():
        time.sleep(0.003)
        return datetime.now(UTC).isoformat(timespec="milliseconds")

    commit(rows([1]))
    commit(rows([2]))
    late = tmp_path / "_journal/examples/0/journal_1"
    late.rename(tmp_path / "on-its-way")
    freeze("--until", first := now())
    commit(rows([3]), partition=1)
    freeze("--since", first, "--until", second := now(), name="v2")
    (tmp_path / "on-its-way").rename(late)
    commit(rows([4]))
    freeze("--since", second, "--until", third := now(), name="v3")
    commit(rows([5]))
    freeze("--since", third, name="v4")
    assert [read(tmp_path, f"v{n}/train.manifest") for n in range(1, 5)] == [[1], [3], [2, 4], [5]]


def test_a_commit_that_is_not_published_yet_is_left_out(commit, freeze, cli, tmp_path):
    commit(rows([1]))
    [_, file] = commit(rows([2]) + rows([3], split="test")).files
    (tmp_path / file.path).rename(tmp_path / file.staged_path)
    found = freeze()
    assert f"Left out: {file.path}" in cli.messages
    assert (read(tmp_path), list(found["splits"]), found["offsets"][0]["end_offset"]) == ([1], ["train"], 1)


EMPTY = {"features": {"shape": [2], "indices": [], "values": []}}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"features": [1]}, "of width 1"),
        ({"value_type": "float64"}, "the row is dense float64"),
        (EMPTY, "the row is sparse"),
        ({"label": None}, "with no label"),
        ({"label": [1, 2]}, "a label of 2"),
        ({"label": math.nan}, "the label is not finite"),
        ({"features": [1, 1e39]}, "a feature is infinite"),
        ({"features": [1], "split": "validation"}, "of width 1"),
    ],
)
def test_a_set_that_aws_cannot_read_is_refused_with_shard_and_cause(commit, freeze, tmp_path, change, cause):
    commit(rows([1]))
    [file] = commit(rows([2], **change)).files
    message = freeze(status=1)
    assert f"{file.path}: byte 0: " in message and cause in message
    assert not (tmp_path / "manifests").exists()


def test_an_all_zero_sparse_row_is_refused_unless_allowed_and_nan_is_a_missing_value(commit, freeze):
    commit([{"features": {"shape": [2], "indices": [0], "values": [math.nan]}}, EMPTY])
    assert "byte 36: an all-zero sparse row" in freeze(status=1)
    assert freeze("--allow-empty-rows")["splits"]["train"]["labels"] is None


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[: len(data) // 2], "byte 52: the shard is cut: expected 104 bytes"),
        (lambda data: b"", "byte 0: the shard is cut"),
        (lambda data: data * 2, "byte 104: expected the shard's end"),
        (lambda data: data[:-1] + b"\x41", "expected the SHA-256"),
    ],
)
def test_damage_that_leaves_whole_frames_is_found(commit, freeze, tmp_path, damage, cause):
    shard = tmp_path / commit(rows([1, 2])).files[0].path
    freeze()
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(DataError, match=cause):
        read(tmp_path)
    assert cause in freeze(name="v2", status=1)


def test_a_missing_shard_or_dataset_is_named(commit, freeze, tmp_path):
    commit(rows([1], dataset="other"))
    assert "there are shards of 'other'" in freeze(status=1)
    [file] = commit(rows([1])).files
    (tmp_path / file.path).unlink()
    assert f"{file.path}: no such file" in freeze(status=1)


def test_the_reader_refuses_an_edited_manifest_and_a_later_format(commit, freeze, tmp_path):
    commit(rows([1]))
    commit(rows([2]))
    found, folder = freeze(), tmp_path / "manifests/d/v1"
    with pytest.raises(DataError, match="name one of its manifests"):
        read(tmp_path, "v1")
    (folder / "train.manifest").write_text(
        json.dumps(json.loads((folder / "train.manifest").read_text())[:-1])
    )
    with pytest.raises(DataError, match="does not list the shards"):
        read(tmp_path)
    (folder / "provenance.json").write_text(json.dumps(found | {"format_version": 2}))
    with pytest.raises(DataError, match="format version 2, and this release reads 1"):
        read(tmp_path)


def test_repacking_makes_even_shards_and_leaves_the_originals(commit, freeze, tmp_path):
    for start, stop in ((0, 1), (1, 70), (70, 73), (73, 100)):
        commit(rows(range(start, stop)))
    originals = files(tmp_path / "training")
    train = freeze("--shard-size", "2kB")["splits"]["train"]
    assert [shard["records"] for shard in train["shards"]] == [34, 33, 33]
    assert [shard["records"] for shard in train["repacked_from"]] == [1, 69, 3, 27]
    assert train["prefix"].startswith(f"file://{tmp_path}/manifests/d/v1/")
    assert read(tmp_path) == list(range(100)) and files(tmp_path / "training") == originals


def test_names_stay_inside_their_folders(commit, cli, tmp_path):
    commit(rows([1], dataset="../d", split="../s"))
    cli("manifest", tmp_path, "../d", "--name", "..")
    [manifest] = tmp_path.glob("manifests/*/*/*.manifest")
    assert len(next(read_batches(manifest))) == 1


@pytest.mark.parametrize("options", [("--shard-size", "big"), ("--shard-size", "0"), ("--name", "")])
def test_wrong_options(commit, freeze, options):
    commit(rows([1]))
    assert "expected" in freeze(*options, status=2)


def test_the_channels_pass_botocores_model_or_are_warned_of(commit, cli, tmp_path):
    splits = ["train", "test", "hold out", "hold/out", "..", "é" * 100, *map(str, range(15))]
    commit([row for split in splits for row in rows([1], split=split)])
    channels = json.loads(cli("manifest", tmp_path, "d"))
    model = botocore.session.Session().get_service_model("sagemaker")
    assert not ParamValidator().validate(channels, model.shape_for("InputDataConfig")).has_errors()
    rule, names = model.shape_for("ChannelName").metadata, {channel["ChannelName"] for channel in channels}
    assert len(names - {".."}) == len(splits) > model.shape_for("InputDataConfig").metadata["max"]
    assert all(re.fullmatch(rule["pattern"], name) and len(name) <= rule["max"] for name in names)
    for warning in (
        "'hold out' is the channel hold_out-",
        "20 channels; leave out 1",
        "XGBoost.* test",
        "s3://",
    ):
        assert re.search(f"Warning: .*{warning}", cli.messages)


def test_train_and_validation_on_s3_need_no_warning():
    assert not list(obstacles({"train": "s3://b/t", "validation": "s3://b/v"}))
    assert "named train" in next(obstacles({"validation": "s3://b/v"}))


@pytest.mark.parametrize(
    ("last", "warning"),
    [
        ({"shape": [6], "keys": [0, 1], "values": [1, 2]}, None),
        (
            {"shape": [6], "keys": [1, 0], "values": [1, 2]},
            "byte [1-9][0-9]+: a row's indices are out of order",
        ),
        ({"shape": [2, 3], "indices": [0, 1], "values": [1, 2]}, r"rows that are matrices.*shape \[6\]"),
    ],
)
def test_rows_that_sagemaker_reads_wrongly_are_warned_of(commit, freeze, cli, last, warning):
    ordered = {"features": {"shape": [6], "indices": [4, 5], "values": [1, 2]}, "label": 1}
    commit([ordered, ordered, ordered | {"features": last}])
    assert freeze()["splits"]["train"]["records"] == 3
    found = [line for line in cli.messages.splitlines() if "Warning" in line and "s3://" not in line]
    assert len(found) == bool(warning) and all(re.search(warning, line) for line in found)
