"""Reads a body of the Open Inference Protocol that holds one row, with a single pass of a typed decoder.

This is a fast path of `open_inference`, and a property test checks that both give the same log lines.
"""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

from inferlog.schemas.calls.body import REQUEST, RESPONSE, Members, Side
from inferlog.schemas.calls.protocols.open_inference import WITHIN_LIMITS, options_of, shared_members
from inferlog.schemas.calls.tensors import WORTH_CUTTING, innermost_lists
from inferlog.schemas.json_text import check_text
from inferlog.schemas.limits import MAX_NAME_BYTES
from inferlog.schemas.messages.event import Scalar
from inferlog.schemas.messages.form import Form

_is_one_row = re.compile(rb'"shape"\s*+:\s*+\[\s*+1\s*+[,\]]').match
_ABSENT: Any = None  # quicker to test for than an empty Raw
_LEAST_TENSOR = len('{"name":"","shape":[1],"datatype":"","data":[]}')
_NO_PARAMETERS = None, Raw(b"null"), Raw(b"{}")
_NO_WIDTH = -1  # of the shape [1]
# Shapes as a form has them, by their width. They are written quicker so.
_SHAPES = {_NO_WIDTH: Raw(b"[-1]")} | {width: Raw(b"[-1,%d]" % width) for width in range(WORTH_CUTTING)}


class _Shape(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    rows: int
    width: Annotated[int, Meta(ge=0)] = _NO_WIDTH


class _Tensor(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    name: str
    shape: _Shape
    datatype: str
    data: list[Scalar]
    parameters: dict[str, Scalar] | None = None


class _UnreadTensor(_Tensor):
    data: Raw  # type: ignore[assignment]


def _decoder(side: Side, tensor: type[_Tensor]) -> Any:
    """Return a decoder of one side's body. Decoding checks the UTF-8 and the depth of all that is not Raw."""
    fields: list[Any] = [("tensors", list[tensor]), ("id", Scalar, None), ("model_version", Scalar, None)]  # type: ignore[valid-type]
    fields += ("parameters", Raw, _ABSENT), ("model_name", Raw if side is REQUEST else Scalar, _ABSENT)
    fields += [("outputs", Raw, _ABSENT)] * (side is REQUEST)
    names = {"tensors": side.tensors}
    body = msgspec.defstruct("Body", fields, rename=names, forbid_unknown_fields=True, gc=False)
    return msgspec.json.Decoder(body).decode


_DECODERS = {side: (_decoder(side, _Tensor), _decoder(side, _UnreadTensor)) for side in (REQUEST, RESPONSE)}
_decode_flat = msgspec.json.Decoder(list[Scalar]).decode


class OneRow(msgspec.Struct, gc=False):
    tensors: dict[str, Any]  # each one's value, or its list of values
    shared: dict[str, Any]  # what the body says besides
    model_version: Scalar
    form: Form | None = None  # of a request


def may_be_one_row(data: bytes) -> bool:
    """Return whether the first shape in a body begins with 1, which spares a batch being read twice."""
    return (at := data.find(b'"shape"', 0, WORTH_CUTTING)) > 0 and _is_one_row(data, at) is not None


def read_one_row(data: bytes, side: Side) -> OneRow | None:
    """Return the row of flat tensors whose shapes are [1] or [1, n], or None for any other body.

    Raises DataError past the limits on JSON.
    """
    try:
        body = _decoded(data, side)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    if body is None or (body.model_version and len(str(body.model_version)) > MAX_NAME_BYTES):
        return None
    row: dict[str, Any] = {}
    described: list[Any] = []  # as tuples, which are written as a TensorForm is
    for tensor in body.tensors:
        values, shape, codec = tensor.data, tensor.shape, None
        if shape.rows != 1:
            return None
        if len(values) == 1 and (shape.width in (1, _NO_WIDTH) or type(values[0]) is Raw):
            row[tensor.name] = values[0]
        elif len(values) == shape.width:
            row[tensor.name] = values
        else:
            return None
        if tensor.parameters:
            codec = tensor.parameters.get("content_type")
            if "binary_data_size" in tensor.parameters or not (codec is None or _is_short_text(codec)):
                return None
        described.append((tensor.name, tensor.datatype, _SHAPES.get(shape.width) or (-1, shape.width), codec))
    if not row or len(row) < len(described):
        return None
    found = OneRow(row, {}, body.model_version)
    if side is REQUEST:
        found.form = Form("json", rows="tensors", tensors=described)
    if body.parameters or (side is REQUEST and (body.model_name or body.outputs)):
        check_text(data)
        _add_framing(found, body, side)
    return found


def _is_short_text(value: Scalar) -> bool:
    return type(value) is str and len(value) <= MAX_NAME_BYTES


def _add_framing(found: OneRow, body: Any, side: Side) -> None:
    """Add what the body has beside its tensors to the row and to the form."""
    names = ("parameters", "model_name", "outputs") if found.form else ("parameters",)
    members: Members = {name: value for name in names if (value := getattr(body, name))}
    if members.get("parameters") not in _NO_PARAMETERS:
        found.shared = shared_members(members, side.tensors)
    if found.form:
        found.form.shared, found.form.options = list(found.shared), options_of(members)


def _decoded(data: bytes, side: Side) -> Any:
    """Return the body with the values of its tensors. A long list of numbers is one value, as raw JSON."""
    decode, decode_unread = _DECODERS[side]
    if len(data) < 2 * WORTH_CUTTING:
        body = decode(data)
        if len(data) - _LEAST_TENSOR * len(body.tensors) < WORTH_CUTTING:
            return body
    if len(data) > WITHIN_LIMITS:
        return None
    check_text(data)
    body = decode_unread(data)
    for tensor in body.tensors:
        lists = innermost_lists(tensor.data, (1, tensor.shape.width))
        tensor.data = lists or _decode_flat(tensor.data)
    return body
