"""Turns each training example, in any form that producers send, into a record or a dead letter.

A sparse matrix's key is row * columns + column, in 64 bits. The bytes differ from sagemaker-spark's in two
ways: these keys don't wrap at 2**31, and a repeated index is refused. Only stored values count toward the
limits, so a sparse vector can be 2**64 - 1 wide.

To split by id, the first 4 bytes of sha256(salt + ":" + id) are read as a share of 2**32. That share falls
into the range of train, validation or test, in this order.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, get_args

import msgspec
import numpy as np

from inferlog.agents.contract import SLICE_BYTES, KafkaRecord, Route, Run, Sink, check_name, explain
from inferlog.agents.logs.credentials.masking import Masker
from inferlog.agents.training.settings import DatasetSettings, SplitName
from inferlog.schemas.errors import DataError, Rejected
from inferlog.schemas.files.record import RawTensor, Row, encode_row, encode_values, varint, varints
from inferlog.schemas.limits import MAX_DIMENSIONS, MAX_TENSOR_VALUES
from inferlog.schemas.messages.example import (
    Addressed,
    Example,
    Features,
    Label,
    Structured,
    decode_as,
    example_type,
)
from inferlog.schemas.messages.example_decoder import ExampleDecoder
from inferlog.schemas.messages.wrapping import unwrapped
from inferlog.schemas.tensor import Array, Packed, ValueType, dense_size, unpack

_NUMBER = (float, bool)
_MASKER = Masker()
# The tensor, its width, and whether it is sparse.
Encoded = tuple[RawTensor, int, bool]


class ExampleEncoder:
    def __init__(self, datasets: Mapping[str, DatasetSettings], redacts_letters: bool = False) -> None:
        self._redacts_letters = redacts_letters
        self._datasets = {name: Dataset(settings) for name, settings in datasets.items()}
        self._default = self._datasets.get("*") or Dataset(DatasetSettings())

    def process(self, records: Sequence[KafkaRecord], sink: Sink) -> int:
        runs: dict[tuple[str, str], Run] = {}
        seen: dict[str, Dataset] = {}
        dataset = self._default
        done = output = 0
        clock, deadline = sink.clock, sink.deadline
        for record in records:
            if done and (output > SLICE_BYTES or clock() > deadline):
                break
            done += 1
            name = ""
            try:
                if not (value := record.value):
                    raise Rejected("no_data", "the record has no value")
                if value[:2] != b'{"':
                    value = unwrapped(value)
                # One pass is enough for an example with the same field names as the one before it.
                example = dataset.decode(value)
                named = (example or decode_as(Addressed, value)).dataset
                if named not in seen:
                    check_name(named, "dataset's name")
                    seen[named] = self._datasets.get(named, self._default)
                name, dataset = named, seen[named]
                if example is None or type(example) is not dataset.example_type:
                    example = decode_as(dataset.example_type, value)
                key = name, dataset.split(example)
                encoded = dataset.encode(example)
            except Exception as error:  # no record may stop the worker
                sink.reject([record], name, *explain(error, "bad_example"), self._redacts_letters)
                output += len(record.value or b"")
                continue
            run = runs.get(key)
            if run is None:
                run = runs[key] = Run(record.offset)
            run.parts.append(encoded)
            output += len(encoded)
            run.times.append(record.timestamp)
        for (name, split), run in runs.items():
            sink.write(Route("training", name, split=split), run)
        return done


class Dataset:
    """Checks, encodes and splits examples by one dataset's settings."""

    def __init__(self, settings: DatasetSettings) -> None:
        self.example_type = example_type(settings.features_field, settings.label_field)
        self.decode = ExampleDecoder(self.example_type).decode
        # Copied out, because a pydantic model's fields are slow to read once per record.
        self._value_type, self._width, self._kind = settings.value_type, settings.width, settings.kind
        self._label_required, self._mark_empty = settings.label_required, settings.xgboost_empty_rows
        self._shares, self._salt = settings.split_pct, settings.split_salt

    def encode(self, example: Example) -> bytes:
        value_type = example.value_type or self._value_type or "float32"
        if self._value_type not in (None, value_type):
            raise DataError(f"the dataset holds {self._value_type} values, not {value_type}")
        features, width, sparse = encode_features(example.features, value_type)
        if self._width not in (None, width):
            raise DataError(f"the dataset is {self._width} wide, and the example {width}")
        if self._kind == ("dense" if sparse else "sparse"):
            raise DataError(f"the dataset is {self._kind}, and the example is not")
        if self._mark_empty and sparse and width and not features.values:
            # XGBoost's container crashes on a sparse row with no entry. A NaN still counts as missing.
            features = RawTensor(value_type, encode_values([math.nan], value_type), varint(0), features.shape)
        label = None
        if example.label is not None:
            label = encode_label(example.label, example.label_type or value_type)
        if self._label_required and not (label and label.values):
            raise DataError("the dataset needs a label")
        provenance = example.provenance
        if provenance is not None:
            text, _ = _MASKER.masked(msgspec.json.encode(provenance))
            provenance = text.decode() if isinstance(provenance, dict) else msgspec.json.decode(text)
        return encode_row(Row(features, label, None if example.id is None else str(example.id), provenance))

    def split(self, example: Example) -> str:
        if example.split is not None:
            check_name(example.split, "split's name")
            return example.split
        shares = self._shares
        if not shares:
            return "train"
        if example.id is None:
            raise DataError("the dataset is split by id, and the example has neither an id nor a split")
        # Not MD5, which samples the logs: a 1% sample must not lie wholly in one split.
        digest = sha256(f"{self._salt}:{example.id}".encode()).digest()
        point = int.from_bytes(digest[:4]) / 2**32 * 100
        names: list[SplitName] = [name for name in get_args(SplitName) if shares.get(name)]
        for name in names[:-1]:
            point -= shares[name]
            if point < 0:
                return name
        return names[-1]


def encode_features(features: Features, value_type: ValueType) -> Encoded:
    if isinstance(features, list):
        if features and isinstance(features[0], list):
            return _dense(_nested(features), value_type)
        return RawTensor(value_type, _values(features, value_type)), len(features), False
    if features.base64 is not None:
        data, shape = features.base64, features.shape
        if features.dtype == value_type == "float32" and len(shape) == 1 and 4 * shape[0] == len(data):
            # Already the record's bytes; and no message has room for more than the limit of values.
            return RawTensor(value_type, data), shape[0], False
        return _dense(unpack(features.dtype or "", shape, data), value_type)
    if features.values is None:
        raise DataError("features as an object need `values` or `base64`")
    values = _flat(features.values)
    if features.indices is not None and features.keys not in (None, features.indices):
        raise DataError("`keys` is another name for `indices`, and the two differ")
    if (indices := features.keys if features.indices is None else features.indices) is not None:
        return _sparse(features, _integers(indices), values, value_type)
    if features.format is not None or features.indptr is not None:
        raise DataError("a sparse matrix needs `indices`")
    return _shaped(features, values, value_type)


def encode_label(label: Label, value_type: ValueType) -> RawTensor:
    if isinstance(label, _NUMBER):
        return RawTensor(value_type, encode_values([label], value_type))
    return RawTensor(value_type, _values(_flat(label), value_type))


def _values(values: Any, value_type: ValueType) -> bytes:
    if len(values) > MAX_TENSOR_VALUES:
        raise DataError(f"the tensor is past the limit of {MAX_TENSOR_VALUES} values")
    try:
        return encode_values(values, value_type)
    except DataError:
        raise
    except (struct.error, ValueError):
        raise DataError("the features mix rows and bare values") from None


def _flat(values: list[Any] | Packed) -> list[Any] | Array:
    return values if isinstance(values, list) else unpack(values.dtype, values.shape, values.base64).ravel()


def _integers(numbers: list[int] | Packed) -> list[int]:
    flat = _flat(numbers)
    if isinstance(flat, list):
        return flat
    if flat.dtype.kind not in "iu":
        raise DataError("indices must be integers")
    return list(flat.tolist())


def _nested(rows: list[Any]) -> Array:
    try:
        array = np.array(rows, dtype=object)
        if array.ndim <= MAX_DIMENSIONS and set(map(type, array.ravel())) <= {int, float, bool}:
            return array.astype(np.float64)
    except (ValueError, OverflowError):
        pass
    raise DataError(f"nested features must be numbers in rows of one length, at most {MAX_DIMENSIONS} deep")


def _shape(shape: Sequence[int]) -> bytes:
    return b"".join(map(varint, shape))


def _dense(array: Array, value_type: ValueType) -> Encoded:
    dense_size(array.shape)
    shape = _shape(array.shape) if array.ndim > 1 else b""
    return RawTensor(value_type, encode_values(array, value_type), b"", shape), array.size, False


def _shaped(features: Structured, values: list[float] | Array, value_type: ValueType) -> Encoded:
    size = dense_size(features.shape)
    if len(values) != size:
        hint = "; sparse features need `indices`" if len(values) < size else ""
        raise DataError(f"the shape needs {size} values, found {len(values)}{hint}")
    if features.order == "F":
        values = np.asarray(values).reshape(features.shape, order="F").ravel()
    elif features.order != "C":
        raise DataError('`order` must be "C" or "F"')
    return RawTensor(value_type, _values(values, value_type), b"", _shape(features.shape)), size, False


def _sparse(
    features: Structured, indices: list[int], values: list[float] | Array, value_type: ValueType
) -> Encoded:
    shape = features.shape
    if not shape or max(shape) >= 2**64 or (width := math.prod(shape)) > 2**64:
        raise DataError("a sparse tensor needs a shape whose keys fit in 64 bits")
    if len(indices) != len(values):
        raise DataError(f"there are {len(indices)} indices for {len(values)} values")
    if features.format is None and features.indptr is None:
        _check_range(indices, width)
        keys = indices
    else:
        keys = _matrix_keys(features, indices)
    if len(set(keys)) != len(keys):
        raise DataError("an index is repeated")
    return RawTensor(value_type, _values(values, value_type), varints(keys), _shape(shape)), width, True


def _check_range(indices: list[int], size: int) -> None:
    ordered = sorted(indices)  # quicker than min and max, since indices mostly come in order
    if ordered and not (ordered[0] >= 0 and ordered[-1] < size):
        raise DataError(f"an index is negative or not below {size}")


def _matrix_keys(features: Structured, indices: list[int]) -> list[int]:
    if features.format not in ("csc", "csr") or features.indptr is None or len(features.shape) != 2:
        raise DataError('a sparse matrix needs a `format` of "csc" or "csr", `indptr` and two dimensions')
    rows, columns = features.shape
    by_row = features.format == "csr"
    major, minor = (rows, columns) if by_row else (columns, rows)
    indptr = _integers(features.indptr)
    if len(indptr) != major + 1 or indptr[0] != 0 or indptr[-1] != len(indices) or indptr != sorted(indptr):
        raise DataError(f"`indptr` must be {major + 1} numbers that rise from 0 to {len(indices)}")
    _check_range(indices, minor)
    lines = np.repeat(np.arange(major), np.diff(indptr)).tolist()
    pairs = zip(lines, indices, strict=True) if by_row else zip(indices, lines, strict=True)
    return [row * columns + column for row, column in pairs]
