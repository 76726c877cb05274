import asyncio
import gzip
import json
import lzma
import os
import subprocess
import threading

import pytest
import zstandard
from aiokafka import AIOKafkaConsumer, TopicPartition

from inferlog.pipeline.store import user_files
from inferlog.pipeline.store.store import StorageSettings
from inferlog.schemas.errors import DataError
from tests.e2e.harness import COMMAND, event, wait_until

A, B = '{"a":"é\u2028"}'.encode(), b'{"b":2}'
BOM = b"\xef\xbb\xbf"


def read(path, content=None):
    if content is not None:
        path.write_bytes(content)
    return list(user_files.read_lines(str(path), StorageSettings()))


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        (A + b"\n" + B, (1, 2)),
        (BOM + A + b"\r\n" + BOM + B + b"\r\n", (1, 2)),
        (b"\n" + A + b"\n \t\r\n" + B + b"\n\n", (2, 4)),
        (gzip.compress(A + b"\n", mtime=0) + gzip.compress(B, mtime=0), (1, 2)),
        (zstandard.compress(BOM + A + b"\n" + B), (1, 2)),
        (zstandard.compress(A + b"\n") + zstandard.compress(B), (1, 2)),
        (lzma.compress(A + b"\n" + B), (1, 2)),
        (b"", ()),
    ],
)
def test_files_as_people_save_them(tmp_path, content, numbers):
    assert read(tmp_path / "a [1]*.jsonl", content) == list(zip(numbers, (A, B), strict=False))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (B.decode().encode("utf-16"), "UTF-16"),
        (B.decode().encode("utf-16-be"), "UTF-16"),
        (A + b"\r" + B + b"\r", "CR alone"),
        (json.dumps([{"a": 1}], indent=2).encode(), "one JSON object a line"),
        (BOM + b'{\r\n  "a": 1\r\n}', "one JSON object a line"),
        (gzip.compress(A, mtime=0)[:-4], "damaged gzip"),
        (lzma.compress(A)[:-4], "damaged xz"),
        (zstandard.compress(A) + zstandard.compress(B)[:-4], "damaged zstd"),
    ],
)
def test_a_file_that_is_not_jsonl_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(DataError, match=f"input.*{cause}"):
        read(tmp_path / "input", content)


@pytest.mark.parametrize("first", [b"{", b"[", b"[1]", b'{"a":\r1}'])
def test_a_broken_first_line_is_just_a_line(tmp_path, first):
    assert read(tmp_path / "input", first + b"\n" + B) == [(1, first), (2, B)]


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing: no such file"):
        read(tmp_path / "missing")
    with pytest.raises(OSError, match="Is a directory"):
        read(tmp_path)


def test_a_line_that_is_too_long_is_cut_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(user_files, "MAX_MESSAGE_BYTES", 100)
    (_, exact), (_, cut), last = read(
        tmp_path / "input", BOM + b"{" * 100 + b"\r\n" + b"y" * 2**21 + b"\n" + B
    )
    assert len(exact) == 100 < len(cut) < 200 and last == (3, B)


def test_a_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[B], daemon=True).start()
    assert read(pipe) == [(1, B)]


@pytest.mark.timeout(60)
def test_shape_answers_while_its_pipe_is_open(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*COMMAND, "shape", "-"], **pipes) as process:
        for number in range(2):
            process.stdin.write(event(number) + b"\n")
            assert json.loads(process.stdout.readline())["n"] == number
    assert process.returncode == 0


def test_send_delivers_while_its_pipe_is_open(rig):
    async def on_topic():
        async with AIOKafkaConsumer(bootstrap_servers=rig.address) as consumer:
            return sum((await consumer.end_offsets([TopicPartition(rig.events, n) for n in (0, 1)])).values())

    command = [*COMMAND, "send", "events", "-", "--config", rig.config()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as process:
        for count in (1, 2):
            process.stdin.write(event(count) + b"\n")
            wait_until(lambda count=count: asyncio.run(on_topic()) == count, seconds=40)
    assert process.returncode == 0
