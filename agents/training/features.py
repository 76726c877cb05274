"""An example's features and label, in every form that producers send, as tensors of a record."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from inferlog.schemas.errors import DataError
from inferlog.schemas.files.record import RawTensor, encode_values
from inferlog.schemas.files.varint import varint, varints
from inferlog.schemas.limits import MAX_DIMENSIONS, MAX_TENSOR_VALUES
from inferlog.schemas.messages.example import Features, Label, Structured
from inferlog.schemas.tensor import Array, Packed, ValueType, dense_size, unpack

_NUMBER = (float, bool)
# The tensor, its width, and whether it is sparse.
Encoded = tuple[RawTensor, int, bool]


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
