"""The Open Inference Protocol in JSON, as KServe, Triton and MLServer speak it."""

import itertools
import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw
from msgspec.structs import astuple

from inferlog.schemas.calls.body import (
    ANY_COUNT,
    LIST,
    OBJECT,
    REQUEST,
    RESPONSE,
    Body,
    Format,
    Members,
    Rows,
    Side,
    decode_members,
    decode_value,
    first_byte,
    flattened,
    scalar,
    without,
)
from inferlog.schemas.calls.tensors import WORTH_CUTTING, Allowance, innermost_lists, nested
from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_DIMENSIONS
from inferlog.schemas.messages.form import Form, TensorForm

# These say what a tensor is, and hold none of its data.
DESCRIPTION = ("name", "shape", "datatype")
# Of the call, not of its rows. In a request, `outputs` names those that are wanted.
_FRAMING = ("id", "model_name", "model_version", "outputs", "parameters")
_OPTIONS = ("model_name", "outputs")  # those of them that another server would need too
_CODEC_PARAMETERS = ("content_type", "binary_data_output", "binary_data_size", "headers")

WITHIN_LIMITS = 2**16  # bytes, which can't hold too many tensors or values
_OF_ONE_VALUE = [1, 1], [1]
_NO_TENSORS = Raw(b"[]")


class Tensor(msgspec.Struct, gc=False):
    """One tensor as the Open Inference Protocol has it."""

    name: str
    shape: Annotated[list[Annotated[int, Meta(ge=-1)]], Meta(max_length=MAX_DIMENSIONS)]
    datatype: str
    data: Raw
    parameters: Raw = Raw()


class _Described(msgspec.Struct, gc=False):
    name: str
    shape: Raw
    datatype: Raw


_decode_described = msgspec.json.Decoder(list[_Described]).decode
_decode_tensors = msgspec.json.Decoder(list[Tensor]).decode
_decode_flat = msgspec.json.Decoder(list[str | int | float | bool | None]).decode


def is_tensor_list(value: Raw) -> bool:
    """Return whether the value is a list of tensors, valid or damaged."""
    try:
        return first_byte(value) == LIST and bool(_decode_described(value))
    except msgspec.ValidationError:
        return False


def tensor_name(members: Members) -> str | None:
    """Return the name of an object that is a tensor. A damaged one counts, as redaction must find it too."""
    if "name" in members and "data" in members and ("datatype" in members or "shape" in members):
        name = decode_value(members["name"])
        return name if type(name) is str else None
    return None


def read_tensors(value: Raw, allowance: Allowance) -> dict[str, Any]:
    """Return a list of tensors by name, each as nested lists in its shape."""
    return _by_name(_decode_tensors(value), allowance, squeeze=False)


def _by_name(tensors: list[Tensor], allowance: Allowance, squeeze: bool) -> dict[str, Any]:
    """With `squeeze`, a tensor of shape [n, 1] is n bare values, and a longer innermost list may be text."""
    by_name = {}
    for tensor in tensors:
        if -1 in tensor.shape:
            tensor.shape = _inferred_shape(tensor)
        size = allowance.admit(tensor.shape)
        if squeeze and (lists := innermost_lists(tensor.data, tensor.shape)):
            by_name[tensor.name] = nested(lists, tensor.shape[:-1])
            continue
        values = _flat_values(tensor)
        if len(values) != size:
            raise DataError(f"a tensor's shape needs {size} values, found {len(values)}")
        by_name[tensor.name] = values if squeeze and tensor.shape[1:] == [1] else nested(values, tensor.shape)
    if len(by_name) < len(tensors):
        raise DataError("two tensors have one name")
    return by_name


def _flat_values(tensor: Tensor) -> list[Any]:
    """The data is row-major, flat or nested; the shape is what counts."""
    values = decode_value(tensor.data)
    if type(values) is not list:
        raise DataError("a tensor's data is not a list")
    while (kinds := set(map(type, values))) == {list}:
        values = list(itertools.chain.from_iterable(values))
    if list in kinds:
        raise DataError("a tensor's data mixes lists and bare values")
    return values


def _inferred_shape(tensor: Tensor) -> list[int]:
    """KServe and MLServer reshape with NumPy, which takes -1 for the size that the data needs."""
    if tensor.shape.count(-1) > 1 or 0 in tensor.shape:
        raise DataError("a tensor's shape has a -1 whose size can't be told")
    size = len(_flat_values(tensor)) // -math.prod(tensor.shape)
    return [size if one == -1 else one for one in tensor.shape]


def shared_members(members: Members, key: str) -> dict[str, Any]:
    """Return what the body says besides its tensors, without the protocol's own bookkeeping."""
    shared: dict[str, Any] = without(members, key, *_FRAMING)
    given = members.get("parameters")
    if given and first_byte(given) == OBJECT:
        parameters = without(decode_members(given), *_CODEC_PARAMETERS)
        shared |= {"parameters": parameters} if parameters else {}
    return shared


def _form(members: Members, key: str, tensors: list[Tensor], has_rows: bool) -> dict[str, Any]:
    """Return what the rows leave out of a request. With `has_rows`, the first dimension counts them."""
    if key != REQUEST.tensors:
        return {}
    described = [
        TensorForm(
            one.name,
            one.datatype,
            [-1, *one.shape[1:]] if has_rows and one.shape else one.shape,
            _codec_of(one.parameters) if one.parameters else None,
        )
        for one in tensors
    ]
    return {"rows": "tensors", "tensors": described, "options": options_of(members)}


def options_of(members: Members) -> dict[str, Any]:
    """Return what a request tells the protocol besides its tensors, and another server would need too."""
    options: dict[str, Any] = {name: members[name] for name in _OPTIONS if name in members}
    if (given := members.get("parameters")) and first_byte(given) == OBJECT:
        parameters = decode_members(given)
        if codecs := {name: parameters[name] for name in _CODEC_PARAMETERS[:2] if name in parameters}:
            options["parameters"] = codecs
    return options


def _codec_of(parameters: Raw) -> str | None:
    """Return the `content_type` among a tensor's parameters, by which MLServer decodes it."""
    members = decode_members(parameters) if first_byte(parameters) == OBJECT else {}
    codec = scalar(members.get("content_type"))
    return codec if type(codec) is str else None


def single_row(members: Members, key: str) -> list[Rows]:
    """Split short, flat tensors of one row, or return nothing. This is the fast path of `tensor_rows`."""
    if len(members[key]) > WITHIN_LIMITS:
        return []
    row: dict[str, Any] = {}
    try:
        tensors = _decode_tensors(members[key])
        for tensor in tensors:
            values, shape = _decode_flat(tensor.data), tensor.shape
            if len(values) == 1 and shape in _OF_ONE_VALUE:
                row[tensor.name] = values
            elif shape == [1, len(values)] and len(tensor.data) < WORTH_CUTTING:
                row[tensor.name] = [values]
            else:
                return []
    except msgspec.ValidationError:
        return []
    if not tensors or len(row) < len(tensors):
        return []
    return [
        Rows(1, shared_members(members, key), row, are_tensors=True, form=_form(members, key, tensors, True))
    ]


def tensor_rows(members: Members, key: str) -> list[Rows]:
    """Split tensors along their first dimension. The count is 0 if they differ in it, or are damaged."""
    try:
        tensors = _by_name(listed := _decode_tensors(members[key]), Allowance(), squeeze=True)
    except PastLimit:
        raise
    except (DataError, msgspec.ValidationError):
        return [Rows(0)]
    columns = {name: tensor for name, tensor in tensors.items() if type(tensor) is list}
    shared = {name: tensor for name, tensor in tensors.items() if name not in columns}
    shared |= shared_members(members, key)
    counts = set(map(len, columns.values())) or {1}
    count = counts.pop() if len(counts) == 1 else 0
    return [Rows(count, shared, dict(columns), are_tensors=True, form=_form(members, key, listed, count > 0))]


def _split(body: Body, side: Side, other: Body) -> list[Rows]:
    members, key = body.members, side.tensors
    if members[key] == _NO_TENSORS:  # as after redaction has dropped them all
        return [Rows(ANY_COUNT, shared_members(members, key), form=_form(members, key, [], False))]
    return single_row(members, key) or (tensor_rows(members, key) if is_tensor_list(members[key]) else [])


def _join(members: dict[str, Any], rows: list[dict[str, Any]], form: Form) -> None:
    tensors = []
    for name, datatype, shape, codec in map(astuple, form.tensors):
        data = flattened([members.pop(name)] if name in members else [row.get(name) for row in rows])
        if shape[:1] == [-1]:
            shape = [len(data) // width if (width := math.prod(shape[1:])) else len(rows), *shape[1:]]
        tensor = {"name": name, "shape": shape, "datatype": datatype, "data": data}
        tensors.append(tensor | ({"parameters": {"content_type": codec}} if codec else {}))
    parameters = form.options.get("parameters", {}) | members.get("parameters", {})
    members |= form.options | {REQUEST.tensors: tensors} | ({"parameters": parameters} if parameters else {})


_MARKS = {side: (side.tensors,) for side in (REQUEST, RESPONSE)}
FORMAT = Format(split=_split, marks=_MARKS, join={"tensors": _join})
