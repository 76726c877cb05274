"""Commands that are given another file than they expect, or one in a form that we never write."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import struct
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferlog import DataError, read_batches, read_idx, write_idx, write_shard
from inferlog.schemas.files import recordio
from inferlog.schemas.files.kinds import Kind, kind_of
from tests.schemas.records import library_frame

LINE = b'{"dataset": "d", "features": [1, 2]}\n'


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.jsonl"))


FILES = {
    Kind.JSONL: LINE,
    Kind.SHARD: library_frame([1, 10]),
    Kind.IDX: struct.pack(">4BIB", 0, 0, 8, 1, 1, 10),
    Kind.CSV: b"\xef\xbb\xbfA title\r\nx;y\r\n1;2\r\n",
    Kind.LIBSVM: b"1 2:0.5\n",
    Kind.NUMPY: saved(lambda file: np.save(file, [1])),
    Kind.ZIP: saved(lambda file: np.savez(file, [1])),
    Kind.TAR: gzip.compress(saved(tar)),
    Kind.PICKLE: pickle.dumps([1]),
    Kind.BZIP2: bz2.compress(LINE),
    Kind.TWICE: gzip.compress(gzip.compress(LINE)),
    Kind.PARQUET: b"PAR1\x15\x00",
    Kind.UTF16: LINE.decode().encode("utf-16-le"),
    Kind.MARKUP: b"<!DOCTYPE html>\n<p>404</p>",
    Kind.TEXT: b"[logs]\nmax_age = 5\n",
    Kind.BINARY: b'\x99\x98\x97\x96\x95\x01\n{"',
}
COMMANDS = {
    ("encode", "IN", "-o", "OUT"): {Kind.JSONL, Kind.CSV, Kind.PARQUET, Kind.LIBSVM},
    ("shape", "IN"): {Kind.JSONL},
    ("cat", "IN"): {Kind.JSONL, Kind.SHARD},
    ("idx", "encode", "IN", "-o", "OUT"): {Kind.IDX},
    ("idx", "export", "IN", "-o", "OUT"): {Kind.SHARD},
}


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_the_kind_is_named_and_the_output_left_alone(cli, tmp_path, command):
    paths = {"IN": tmp_path / "in", "OUT": tmp_path / "out"}
    paths["OUT"].write_bytes(b"good")
    for kind in FILES.keys() - COMMANDS[command]:
        paths["IN"].write_bytes(FILES[kind])
        assert f"but the file is {kind}" in cli(*(paths.get(word, word) for word in command), status=1)
        assert paths["OUT"].read_bytes() == b"good" and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("text", [b'[{"a": 1}, {"a": 2}]', b'[\n{"a": 1},\n{"a": 2}\n]', b"[[1, 2]]"])
def test_a_json_array_is_not_jsonl(text):
    assert kind_of(text) is Kind.JSON


@given(st.integers(1, 2**32 - 1), st.binary(min_size=4, max_size=4))
def test_a_segment_is_known_whatever_its_length(length, checksum):
    assert kind_of(struct.pack("<Q", length % 2**24 or 1) + checksum) is Kind.SEGMENT


@pytest.mark.parametrize(("content", "advice"), [(b"", "no examples"), (b'{"features": [1]}', "--dataset")])
def test_with_nothing_to_write_the_output_stays(cli, tmp_path, content, advice):
    (tmp_path / "in").write_bytes(content)
    (tmp_path / "out").write_bytes(b"good")
    assert advice in cli("encode", tmp_path / "in", "-o", tmp_path / "out", status=1)
    assert (tmp_path / "out").read_bytes() == b"good"


def test_an_input_is_never_the_output(cli, tmp_path):
    (link := tmp_path / "link").symlink_to(path := tmp_path / "in")
    for kind, *command in (Kind.JSONL, "encode"), (Kind.IDX, "idx", "encode"), (Kind.SHARD, "idx", "export"):
        path.write_bytes(FILES[kind])
        assert "also an input" in cli(*command, path, "-o", link, status=2)
        assert path.read_bytes() == FILES[kind]


def test_the_dataset_option_is_for_lines_that_name_none(cli, tmp_path):
    (tmp_path / "in").write_bytes(b' {"x": [3, 4]}\n' + LINE + b"{ }")
    (tmp_path / "c.toml").write_text('[datasets."a\\"b"]\nfeatures_field = "x"')
    options = "--dataset", 'a"b', "--config", tmp_path / "c.toml"
    assert "line 3: bad_example: Object missing" in cli(
        "encode", tmp_path / "in", "-o", tmp_path / "out", *options, status=1
    )
    assert next(read_batches(tmp_path / "out")).features.tolist() == [[3, 4], [1, 2]]


def test_send_takes_a_shard_as_examples_and_refuses_other_files(cli, rig, tmp_path):
    features = np.frombuffer(b"\n" * 24, np.float32).reshape(3, 2)
    write_shard(shard := tmp_path / "a.pbr", features, [0, 1, 2], ids=["a", "b", "c"])
    (table := tmp_path / "train.csv").write_bytes(FILES[Kind.CSV])
    rig.settings["datasets"] = {"mine": {"features_field": "x", "label_field": "y"}}
    config = "--config", rig.config()
    assert "the file is a recordIO shard" in cli("send", "events", shard, *config, status=1)
    assert "the file is CSV" in cli("send", "events", table, *config, status=1)
    assert cli("send", "examples", shard, "--dataset", "mine", *config).startswith(b"Sent 3 examples")
    rig.drain()
    assert not rig.dead_letters()
    batch = next(read_batches(f"{rig.store}/training/mine"))
    assert sorted(zip(batch.ids, batch.labels, strict=True)) == [("a", 0), ("b", 1), ("c", 2)]
    assert batch.features.tobytes() == features.tobytes()


def test_swapped_idx_files_are_warned_of_and_xz_is_read_and_written(cli, tmp_path):
    write_idx(images := tmp_path / "images.xz", np.ones((2, 3, 3), np.uint8))
    write_idx(labels := tmp_path / "labels", np.ones(2, np.uint8))
    assert lzma.decompress(images.read_bytes()).startswith(b"\0\0\x08\x03")
    assert next(read_idx(images, labels)).features.shape == (2, 9)
    for pair, warned in ((images, labels), False), ((labels, images), True):
        cli("idx", "encode", *pair, "-o", tmp_path / "out")
        assert ("files swapped?" in cli.messages) == warned


def part(flag, data):
    return struct.pack("<II", recordio.MAGIC, flag << 29 | len(data)) + data + bytes(-len(data) % 4)


def in_parts(frame, size):
    payload = recordio.payload(frame, 0)
    first, *middle, last = (payload[at : at + size] for at in range(0, len(payload), size))
    return part(1, first) + b"".join(part(2, piece) for piece in middle) + part(3, last)


@pytest.mark.parametrize("block", [5, 2**21])
def test_multipart_records_are_joined(cli, tmp_path, monkeypatch, block):
    monkeypatch.setattr(recordio, "_BLOCK", block)
    frames = [library_frame([number] * 9, label=[number]) for number in range(4)]
    shard = tmp_path / "split.pr"
    shard.write_bytes(in_parts(frames[0], 7) + frames[1] + in_parts(frames[2], 50) + in_parts(frames[3], 1))
    assert next(read_batches(shard)).features.tolist() == [[number] * 9 for number in range(4)]
    assert [json.loads(line)["label"] for line in cli("cat", shard).splitlines()] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((1,), "is cut"),
        ((1, 2), "is cut"),
        *((flags, "out of order") for flags in [(2, 3), (3,), (1, 0), (4,)]),
    ],
)
def test_a_broken_multipart_record_is_refused(flags, cause):
    shard = recordio.frame(b"ok") + b"".join(part(flag, b"abc") for flag in flags)
    with pytest.raises(DataError, match=f"byte 12: .*{cause}"):
        list(recordio.read_frames(io.BytesIO(shard), "shard"))
