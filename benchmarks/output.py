"""Checks a contender's files: counts every record, and compares a sample with the messages that were sent."""

import base64
import functools
import itertools
from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import orjson
from fsspec import AbstractFileSystem
from isal import igzip
from pyarrow.parquet import ParquetFile

from benchmarks.contenders.lines import Line, Pairs, shaper
from benchmarks.lineup import Writes
from benchmarks.topics import Pool
from benchmarks.usage import Failed
from inferlog.schemas.files.record_pb2 import Record
from inferlog.schemas.files.recordio import read_frames

_SAMPLE = 500


def check_output(
    files: AbstractFileSystem, folder: str, pool: Pool, expected: int, writes: Writes = "lines"
) -> int:
    """The bytes in the data files."""
    ending, reader = _FORMATS["shards" if pool.workload.work == "shards" else writes]
    sizes = {
        path: entry["size"]
        for path, entry in files.find(folder, detail=True).items()
        if path.endswith(ending) and "/_" not in path.removeprefix(folder)
    }
    sample = -(-_SAMPLE // max(len(sizes), 1))

    def read(path: str) -> tuple[int, list[Hashable]]:
        with files.open(path) as file:
            return reader(file, sample)

    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(read, sizes))
    if (count := sum(count for count, _ in found)) != expected:
        raise Failed(f"the files hold {count} records, not {expected}")
    for path, (_, records) in zip(sizes, found, strict=True):
        if not _wanted(pool, writes).issuperset(records):
            raise Failed(f"{path} holds a record that matches no message")
    return int(sum(sizes.values()))


def _read_lines(file: Any, sample: int) -> tuple[int, list[Hashable]]:
    with igzip.GzipFile(fileobj=file) as text:
        return _read_text(text, sample)


def _read_text(text: Any, sample: int) -> tuple[int, list[Hashable]]:
    first = [_line_value(orjson.loads(line)) for line in itertools.islice(text, sample)]
    blocks = iter(lambda: text.read(2**19), b"")
    rest = sum(int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))) for block in blocks)
    return len(first) + rest, first


def _read_parquet(file: Any, sample: int) -> tuple[int, list[Hashable]]:
    table = ParquetFile(file)
    return table.metadata.num_rows, list(map(_line_value, next(table.iter_batches(sample)).to_pylist()))


def _read_shard(file: Any, sample: int) -> tuple[int, list[Hashable]]:
    frames = read_frames(file, "shard")
    first = []
    for _, payload in itertools.islice(frames, sample):
        record = Record.FromString(payload)
        features, label = record.features["values"].float32_tensor, record.label["values"].float32_tensor
        first.append(_row_value(list(features.values), features.keys, features.shape, label.values))
    return len(first) + sum(1 for _ in frames), first


_FORMATS = {
    "lines": (".gz", _read_lines),
    "shards": (".pbr", _read_shard),
    "events": (".jsonl", _read_text),
    "parquet": (".parquet", _read_parquet),
}


@functools.cache
def _wanted(pool: Pool, writes: Writes) -> set[Hashable]:
    workload = pool.workload
    if workload.capture:
        pairs = Pairs(workload.work)
        made: Iterable[list[Line]] = (pairs.lines(body, key, headers) for key, body, headers in pool.records)
        return {_line_value(line) for lines in made for line in lines}
    messages = (orjson.loads(record.value) for record in pool.records)
    if writes != "lines":
        return set(map(_line_value, messages))
    if workload.work == "shards":
        return set(map(_example_value, messages))
    made = map(shaper(workload.work, workload.sample_pct), messages)
    return {_line_value(line) for lines in made for line in lines}


def _line_value(line: dict[str, Any]) -> Hashable:
    """Whatever the spelling of its numbers. Only the mly layout gives an order to all members."""
    line.pop("form", None)  # which no peer writes
    if "sample_pct" in line:
        line["sample_pct"] = float(line["sample_pct"])
    return orjson.dumps(line, option=orjson.OPT_SORT_KEYS if "request" in line else 0)


def _example_value(example: dict[str, Any]) -> Hashable:
    features, label = example["features"], [example["label"]]
    if isinstance(features, list):
        return _row_value(features, (), (), label)
    if "base64" in features:
        return _row_value(np.frombuffer(base64.b64decode(features["base64"]), "<f4"), (), (), label)
    return _row_value(features["values"], features["indices"], features["shape"], label)


def _row_value(values: Any, keys: Any, shape: Any, label: Any) -> Hashable:
    return np.asarray(values, np.float32).tobytes(), tuple(keys), tuple(shape), tuple(label)
