"""Any of our files as JSONL, told by its content."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import unquote

import msgspec
import numpy as np
import orjson

from inferlog.pipeline.store.layout import DATA_FOLDERS, JOURNALS
from inferlog.pipeline.store.lines import open_input
from inferlog.pipeline.store.settings import StorageSettings
from inferlog.pipeline.store.store import open_store
from inferlog.pipeline.streams import TRAINING
from inferlog.pipeline.training.shards import find_shards, shard_frames
from inferlog.schemas.errors import DataError
from inferlog.schemas.files import recordio
from inferlog.schemas.files.record import RawTensor, Row, decode_row, decode_shape, decode_values
from inferlog.schemas.files.varint import decode_varints
from inferlog.schemas.journal.commit import as_dict, decode_segment
from inferlog.schemas.tensor import pack

_encode: Callable[[Any], bytes] = msgspec.json.Encoder().encode


def print_path(url: str, storage: StorageSettings, output: BinaryIO) -> None:
    """A file, a manifest's shards, or the files below a folder. Of a whole store, the data files."""
    if url.endswith(".manifest"):
        for shard in find_shards(url, storage):
            _print_shard(shard.url, shard_frames(shard, storage), output)
        return
    if url != "-":
        store = open_store(url, storage)
        is_store = JOURNALS in store.folders("")
        names = [
            name for folder in (DATA_FOLDERS if is_store else [""]) for name in sorted(store.files(folder))
        ]
        if is_store or any(names):
            for name in names:
                if not PurePosixPath(name).name.startswith((".", "topic_id")):
                    _print_file(store.url(name), storage, output)
            return
    _print_file(url, storage, output)


def _print_file(url: str, storage: StorageSettings, output: BinaryIO) -> None:
    with open_input(url, storage) as stream:
        head = stream.peek(12)[:12]
        if head.startswith(recordio.MAGIC_BYTES) or url.endswith(".pbr"):
            _print_shard(url, recordio.read_blocks(stream, url), output)
        elif head[5:8] == b"\0\0\0":  # the high bytes of a TFRecord's length
            output.writelines(
                _encode(as_dict(commit)) + b"\n" for commit in decode_segment(stream.read(), url)
            )
        elif not head or head.startswith((b"{", b"[")):
            shutil.copyfileobj(stream, output)
        else:
            raise DataError(
                f"{url}: byte 0: expected JSONL, a shard or a journal segment, found {head[:4].hex()}"
            )


def _print_shard(url: str, blocks: Iterable[recordio.Frames], output: BinaryIO) -> None:
    path = PurePosixPath(url)
    place = {"dataset": "shard" if url == "-" else path.stem[:50]}
    if path.parts[-4:-3] == (TRAINING.name,):
        place = {"dataset": unquote(path.parts[-3])[:200], "split": unquote(path.parts[-2])[:200]}
    for data, base, bounds in blocks:
        for start in bounds[:-1]:
            try:
                output.write(_encode(place | as_example(decode_row(recordio.payload(data, start)))) + b"\n")
            except DataError as error:
                raise DataError(f"{url}: byte {base + start}: {error}") from None


def as_example(row: Row) -> dict[str, Any]:
    """The fields from which `encode` makes the same record again."""
    features, label = row.features, row.label
    example: dict[str, Any] = {} if row.uid is None else {"id": row.uid}
    example["features"] = _values(features)
    if features.keys and not features.shape:
        raise DataError("a sparse record has no shape")
    if features.shape:
        example["features"] = {"shape": decode_shape(features.shape), "values": example["features"]}
        if features.keys or not features.values:
            example["features"]["indices"] = decode_varints(features.keys).tolist()
    if label is not None:
        if label.keys or label.shape:
            raise DataError("a label with keys or a shape can't be shown as an example")
        example["label"] = _values(label, is_label=True)
        if label.value_type != features.value_type:
            example["label_type"] = label.value_type
    if features.value_type != "float32":
        example["value_type"] = features.value_type
    if row.metadata is not None:
        example["provenance"] = _provenance(row.metadata)
    return example


def _values(tensor: RawTensor, is_label: bool = False) -> Any:
    """Numbers where they read back to the same bits, and else the packed form, as for a NaN."""
    values = decode_values(tensor.values, tensor.value_type)
    if np.isfinite(values).all():
        numbers = orjson.loads(orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY))
        if is_label:
            numbers = [int(n) if abs(n) < 2**24 and n == int(n) and str(n) != "-0.0" else n for n in numbers]
        with np.errstate(over="ignore"):
            if np.array(numbers, values.dtype).tobytes() == values.tobytes():
                return numbers[0] if is_label and len(numbers) == 1 else numbers
    return pack(values)


def _provenance(text: str) -> Any:
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return text
    return fields if _encode(fields).decode() == text else text
