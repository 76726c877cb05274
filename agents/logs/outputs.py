"""An event's outputs for the mly and rows layouts: tensors as rows of values, and other JSON as it is."""

from typing import Any

import msgspec
import numpy as np
import orjson
from msgspec import Raw

from inferlog.agents.logs.spelled import LONG, spelled
from inferlog.schemas.calls.body import OBJECT, Body, decode_items, decode_value, encode, opener
from inferlog.schemas.calls.protocols.open_inference import read_tensors
from inferlog.schemas.calls.tensors import Allowance, array_text
from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import PastLimit, split_strings
from inferlog.schemas.limits import MAX_PARTS
from inferlog.schemas.tensor import Array

# A row is a list of values. One that doesn't have exactly one value may be its JSON text instead.
TensorRows = list[Any]
_decode = msgspec.json.Decoder().decode


class OutputReader:
    """Reads the outputs of one event. What comes back as text is to be written as it is."""

    def __init__(self, batch: bool, in_one_line: bool) -> None:
        self._batch, self._in_one_line = batch, in_one_line
        self._rows = 0
        self.allowance = Allowance()

    def read(self, outputs: Body) -> dict[str, TensorRows | Raw]:
        try:
            if outputs.is_list and "outputs" in outputs.members:
                tensors = read_tensors(outputs.members["outputs"], self.allowance)
                return {name: self._to_rows(tensor) or [] for name, tensor in tensors.items()}
            return {name: self._output(value) for name, value in outputs.members.items()}
        except msgspec.ValidationError as error:
            raise DataError(f"in an output: {error}") from None

    def _output(self, value: Raw) -> TensorRows | Raw:
        if opener(value) == OBJECT:
            array = self.allowance.unpacked(value)
            return value if array is None else self._array(array)
        if self._in_one_line and len(value) > LONG and (text := spelled(bytes(value), self._batch)):
            return text
        if _holds_object(bytes(value)):
            return value
        try:
            tensor = _decode(value)
        except msgspec.ValidationError:
            # Some JSON writers spell infinity as 1e+9999. msgspec refuses that, and writes it as null.
            tensor = decode_value(value)
            self.allowance.non_finite += encode(tensor).count(b"null") - bytes(value).count(b"null")
        rows = self._to_rows(tensor)
        return value if rows is None else rows

    def _array(self, array: Array) -> TensorRows | Raw:
        is_plain = self._in_one_line and array.size and 1 <= array.ndim <= 2
        if is_plain and (text := spelled(array_text(array), self._batch)):
            return text
        # Through text, so that a float32 keeps its short spelling.
        if array.ndim < 2:
            if array.size < 2 or self._batch:
                self._count(array.size)
                return to_rows(orjson.loads(array_text(array.reshape(-1))), self._batch) or []
            array = array[np.newaxis]
        self._count(len(array))
        if array.shape[1] == 1:
            return [[value] for value in decode_items(array_text(array[:, 0]))]
        return decode_items(array_text(array))

    def _to_rows(self, tensor: Any) -> TensorRows | None:
        if self._batch and type(tensor) is list:
            self._count(len(tensor))
        return to_rows(tensor, self._batch)

    def _count(self, rows: int) -> None:
        self._rows += rows
        if self._rows > MAX_PARTS // 2:
            raise PastLimit(f"the outputs are past the limit of {MAX_PARTS // 2} rows together")


def to_rows(tensor: Any, batch: bool) -> TensorRows | None:
    """None for a list that mixes rows and bare values, and so is no tensor."""
    if not isinstance(tensor, list):
        return [[tensor]]
    kinds = set(map(type, tensor))
    if list in kinds and len(kinds) > 1:
        return None
    if list in kinds or not tensor:
        return tensor
    return [[value] for value in tensor] if batch else [tensor]


def _holds_object(text: bytes) -> bool:
    return b"{" in text and any(b"{" in between for between in split_strings(text)[::2])
