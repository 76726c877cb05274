"""Reads tensors within limits, since a declared shape can ask for far more memory than its message takes."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import orjson
from msgspec import Raw

from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_PARTS, MAX_ROWS, MAX_TENSORS, MAX_VALUES
from inferlog.schemas.tensor import Array, Packed, dense_size, unpack


class _Keys(msgspec.Struct, gc=False):
    dtype: Raw = Raw()
    shape: Raw = Raw()
    base64: Raw = Raw()


WORTH_CUTTING = 1024
_find_keys = msgspec.json.Decoder(_Keys).decode
_decode_packed = msgspec.json.Decoder(Packed).decode


def is_packed(value: Raw) -> bool:
    """Return whether an object is a packed tensor, valid or damaged."""
    keys = _find_keys(value)
    return bool(keys.dtype and keys.shape and keys.base64)


class Allowance:
    """Holds all the tensors of one body to the limits, and counts the values that become null."""

    _tensors = _values = _lists = _spare_lists = strings = non_finite = 0

    def admit(self, shape: Sequence[int]) -> int:
        """Count a tensor of this shape against the limits, and return its number of values."""
        size = dense_size(shape)
        lists = sum(itertools.accumulate(shape[:-1], operator.mul))
        self._tensors += 1
        self._values += size
        self._lists += lists
        # A shape such as [60000, 0] or [1000, 1, 1, 1] asks for lists that cost its sender nothing.
        self._spare_lists += max(lists - math.prod(shape), 0)
        if self._spare_lists > MAX_ROWS:
            raise PastLimit(f"the tensors' shapes are past the limit of {MAX_ROWS} more lists than values")
        if self._values > MAX_VALUES or self._lists > MAX_PARTS:
            raise PastLimit(f"the tensors are past the limit of {MAX_VALUES} values or {MAX_PARTS} lists")
        if self._tensors > MAX_TENSORS:
            raise PastLimit(f"there are more tensors than the limit of {MAX_TENSORS}")
        return size

    def unpacked(self, value: Raw) -> Array | None:
        """Return a packed tensor as an array, or None for any other object."""
        if not is_packed(value):
            return None
        tensor = _decode_packed(value)
        self.admit(tensor.shape)
        return self.counted(unpack(tensor.dtype, tensor.shape, tensor.base64))

    def counted(self, array: Array) -> Array:
        self.non_finite += array.size - int(np.count_nonzero(np.isfinite(array)))
        return array


def array_text(array: Array) -> bytes:
    """Return an array as JSON. A float32 keeps its short spelling: 0.1, not 0.10000000149011612."""
    if not array.ndim:
        return array_text(array.reshape(1))[1:-1]
    return orjson.dumps(np.require(array, requirements=("C", "A")), option=orjson.OPT_SERIALIZE_NUMPY)


def nested(values: list[Any], shape: Sequence[int]) -> Any:
    """Return row-major values as nested lists of this shape."""
    if not shape:
        return values[0]
    for depth in range(len(shape) - 1, 0, -1):
        width = shape[depth]
        values = [values[row * width : (row + 1) * width] for row in range(math.prod(shape[:depth]))]
    return values


def innermost_lists(flat: Raw, shape: Sequence[int]) -> list[Raw]:
    """Cuts a long flat list of numbers at its commas, so that none is parsed. Empty for any other data."""
    if len(flat) < WORTH_CUTTING or len(shape) < 2 or shape[-1] < 2:
        return []
    text = bytes(flat).translate(None, b" \t\r\n")
    if text[0] != ord("[") or text.find(b"[", 1) > 0 or b'"' in text or b"{" in text:
        return []
    commas = np.flatnonzero(np.frombuffer(text, np.uint8) == ord(","))
    if len(commas) + 1 != math.prod(shape):
        return []
    cuts = [0, *commas[shape[-1] - 1 :: shape[-1]].tolist(), len(text) - 1]
    return [Raw(b"[%b]" % text[start + 1 : end]) for start, end in itertools.pairwise(cuts)]
