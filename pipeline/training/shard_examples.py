"""A shard's records as the examples from which a worker makes the same records again."""

from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import msgspec
import numpy as np
import orjson

from inferlog.pipeline.streams import TRAINING
from inferlog.schemas.errors import DataError
from inferlog.schemas.files import recordio
from inferlog.schemas.files.record import RawTensor, Row, decode_row, decode_shape, decode_values
from inferlog.schemas.files.varint import decode_varints
from inferlog.schemas.tensor import pack


def shard_examples(name: str, blocks: Iterable[recordio.Frames]) -> Iterator[dict[str, Any]]:
    """Yield each record as an example. Records name no dataset or split, so the shard's path does."""
    path = PurePosixPath(name)
    destination = {"dataset": "shard" if name == "-" else path.stem[:50]}
    if path.parts[-4:-3] == (TRAINING.name,):
        destination = {"dataset": unquote(path.parts[-3])[:200], "split": unquote(path.parts[-2])[:200]}
    for data, base, bounds in blocks:
        for start in bounds[:-1]:
            try:
                yield destination | _example(decode_row(recordio.payload(data, start)))
            except DataError as error:
                raise DataError(f"{name}: byte {base + start}: {error}") from None


def _example(row: Row) -> dict[str, Any]:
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
    """Return the values as JSON numbers if those read back to the same bits, and else as a packed tensor."""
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
    return fields if msgspec.json.encode(fields).decode() == text else text
