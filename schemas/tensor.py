"""Packed tensors: NumPy arrays as base64 inside JSON."""

import itertools
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from inferlog.schemas.errors import DataError
from inferlog.schemas.limits import MAX_DIMENSIONS, MAX_ROWS, MAX_TENSOR_VALUES

Array: TypeAlias = NDArray[Any]
Shape = Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(max_length=MAX_DIMENSIONS)]

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()  # noqa: SIM905
_DTYPES = {name: np.dtype(name).newbyteorder("<") for name in _NAMES}
# Checked by hand, because msgspec's error for a Literal would quote the payload.
DtypeName = Annotated[str, msgspec.Meta(extra_json_schema={"enum": _NAMES})]
ValueType = Literal["float32", "float64", "int32"]


class Packed(msgspec.Struct, gc=False):
    """A tensor as its little-endian, row-major bytes."""

    dtype: DtypeName
    shape: Shape
    base64: bytes


def pack(array: Array) -> Packed:
    name = array.dtype.name
    return Packed(name, list(array.shape), array.astype(_DTYPES[name], copy=False).tobytes())


def unpack(dtype_name: str, shape: Sequence[int], data: bytes) -> Array:
    dtype = _DTYPES.get(dtype_name)
    if dtype is None:
        raise DataError(f"a packed tensor's dtype must be one of {', '.join(_NAMES)}")
    expected = dense_size(shape) * dtype.itemsize
    if len(data) != expected:
        raise DataError(f"a packed tensor's shape and dtype need {expected} bytes, found {len(data)}")
    array = np.frombuffer(data, dtype)
    if dtype_name == "bool":
        array = array.view(np.uint8) != 0
    return array.reshape(shape)


def dense_size(shape: Sequence[int]) -> int:
    """The number of values in a dense tensor, once its shape is known to be within the limits."""
    size = math.prod(shape)
    if size > MAX_TENSOR_VALUES or (not size and math.prod(filter(None, shape)) > MAX_TENSOR_VALUES):
        raise DataError(f"the tensor's shape is past the limit of {MAX_TENSOR_VALUES} values")
    if not size and math.prod(itertools.takewhile(bool, shape)) > MAX_ROWS:
        raise DataError(f"the tensor's shape is past the limit of {MAX_ROWS} empty rows")
    return size
