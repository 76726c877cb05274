"""Output tensors, in every form that servers send, as rows of values."""

import itertools
import math
import operator
from typing import Any

import msgspec
import numpy as np
import orjson
from msgspec import Raw

from inferlog.agents.logs.request import decode_items
from inferlog.schemas.errors import DataError
from inferlog.schemas.limits import MAX_ROWS
from inferlog.schemas.messages.event import Event, OpenInferenceOutput, Tensor
from inferlog.schemas.tensor import Array, Packed, dense_size, unpack

# A row is a list of values. One that doesn't have exactly one value may be its JSON text instead.
Rows = list[Any]
_decode_tensor = msgspec.json.Decoder(Tensor).decode
_decode_open_inference = msgspec.json.Decoder(OpenInferenceOutput).decode


class OutputReader:
    """Reads the outputs of one event, and counts the values that were not finite and became null."""

    def __init__(self, batch: bool) -> None:
        self._batch = batch
        self._spare_lists = MAX_ROWS
        self.non_finite = 0

    def read(self, event: Event) -> dict[str, Rows]:
        if event.outputs is None:
            raise DataError("the event has no `outputs`")
        if isinstance(event.outputs, dict):
            return {name: self._tensor(raw) for name, raw in event.outputs.items()}
        outputs = dict(map(self._open_inference, event.outputs))
        if len(outputs) < len(event.outputs):
            raise DataError("two outputs have one name")
        return outputs

    def _tensor(self, raw: Raw) -> Rows:
        tensor = self._decode(_decode_tensor, raw)
        if not isinstance(tensor, Packed):
            _check_values([tensor])
            return to_rows(tensor, self._batch)
        array = unpack(tensor.dtype, tensor.shape, tensor.base64)
        self._admit(tensor.shape)
        self.non_finite += array.size - int(np.count_nonzero(np.isfinite(array)))
        # Through text, so that a float32 keeps its short spelling: 0.1, not 0.10000000149011612.
        if array.ndim < 2:
            if array.size < 2 or self._batch:
                return to_rows(orjson.loads(array_text(array.reshape(-1))), self._batch)
            array = array[np.newaxis]
        if array.shape[1] == 1:
            return [[value] for value in decode_items(array_text(array[:, 0]))]
        return decode_items(array_text(array))

    def _open_inference(self, raw: Raw) -> tuple[str, Rows]:
        """The protocol's data is row-major, flat or nested; its shape is what counts."""
        output = self._decode(_decode_open_inference, raw)
        values = output.data
        while (kinds := set(map(type, values))) == {list}:
            values = list(itertools.chain.from_iterable(values))
        if list in kinds or dict in kinds:
            raise DataError("an output's data holds an object, or mixes lists and bare values")
        if len(values) != (size := dense_size(output.shape)):
            raise DataError(f"an output's shape needs {size} values, found {len(values)}")
        self._admit(output.shape)
        return output.name, to_rows(np.array(values, object).reshape(output.shape).tolist(), self._batch)

    def _admit(self, shape: list[int]) -> None:
        """A shape such as [60000, 0] or [1000, 1, 1, 1] asks for lists that cost its sender nothing."""
        lists = sum(itertools.accumulate(shape[:-1], operator.mul))
        self._spare_lists -= max(lists - math.prod(shape), 0)
        if self._spare_lists < 0:
            raise DataError(f"the outputs' shapes are past the limit of {MAX_ROWS} more lists than values")

    def _decode(self, decode: Any, raw: Raw) -> Any:
        try:
            try:
                return decode(raw)
            except msgspec.ValidationError:
                # Some JSON writers spell infinity as 1e+9999. msgspec refuses that, and writes it as null.
                return decode(msgspec.json.encode(msgspec.json.Decoder(float_hook=self._float).decode(raw)))
        except msgspec.ValidationError as error:
            raise DataError(f"in an output: {error}") from None

    def _float(self, text: str) -> float:
        number = float(text)
        self.non_finite += math.isinf(number)
        return number


def array_text(array: Array) -> bytes:
    return orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)


def to_rows(tensor: Any, batch: bool) -> Rows:
    if not isinstance(tensor, list):
        return [[tensor]]
    kinds = set(map(type, tensor))
    if list in kinds and len(kinds) > 1:
        raise DataError("an output mixes rows and bare values")
    if list in kinds or not tensor:
        return tensor
    return [[value] for value in tensor] if batch else [tensor]


def _check_values(values: list[Any]) -> None:
    while values:
        kinds = set(map(type, values))
        if dict in kinds:
            raise DataError("an output holds an object where a value should be")
        lists = [value for value in values if type(value) is list] if list in kinds else []
        values = list(itertools.chain.from_iterable(lists))
