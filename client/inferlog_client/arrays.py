"""NumPy arrays and SciPy sparse rows in the forms that the messages have for them."""

import math
from binascii import b2a_base64
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .errors import TooLarge, Unloggable

Array: TypeAlias = NDArray[Any]

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()  # noqa: SIM905
# dtype.name is worked out in Python on every read, which costs more than packing a small array.
NUMERIC = {np.dtype(name): name for name in _NAMES}


def as_array(value: Any, max_bytes: int) -> Array:
    """Return the value as an array whose numbers, if it holds any, have one of the NUMERIC types."""
    array = np.asarray(value)
    check_size(array.size, max_bytes)
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray) and value.mask.any():
        return np.where(value.mask, np.nan if array.dtype.kind in "biuf" else None, array)  # type: ignore[arg-type]
    dtype = array.dtype
    if dtype in NUMERIC or dtype.kind in "OSTUMm":
        return array
    if dtype.kind == "c":
        raise Unloggable("complex numbers have no JSON form")
    if dtype.kind in "iuf":
        native = dtype.newbyteorder("=")
        return array.astype(native if native in NUMERIC else np.float64)
    # bfloat16 and the 8-bit floats come from other packages, which register a cast.
    return array.astype(np.float32) if np.can_cast(dtype, np.float32) else array


def exact_array(value: Any, max_bytes: int) -> Array:
    """Return `as_array(value)`, but keep integers beside a missing value, which NumPy makes floats."""
    array = as_array(value, max_bytes)
    if type(value) is np.ndarray or array.dtype.kind != "f":
        return array
    if "int" not in repr(getattr(value, "dtype", None) or getattr(value, "type", "")).lower():
        return array
    for method in ("to_pylist", "to_list", "tolist"):  # Arrow; pandas and Polars; masked arrays
        if hasattr(value, method):
            return np.array(getattr(value, method)(), object)
    return array


def check_size(least_bytes: int, max_bytes: int) -> None:
    """Refuse a value before time and memory are spent on text that can't be sent."""
    if least_bytes > max_bytes:
        raise TooLarge(f"a value needs {least_bytes} bytes or more, and max_message_bytes leaves {max_bytes}")


def pack(array: Array, max_bytes: int) -> dict[str, Any]:
    check_size(array.nbytes, max_bytes)
    name = NUMERIC[array.dtype]
    data = (array if np.little_endian else array.byteswap()).tobytes()
    return {"dtype": name, "shape": array.shape, "base64": b2a_base64(data, newline=False).decode()}


def is_frame(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(type(value), "columns")


def is_table(value: Any) -> bool:
    return is_frame(value) or (isinstance(value, np.ndarray) and bool(value.dtype.names) and value.ndim > 0)


def named_parts(value: Any, max_bytes: int) -> dict[Any, Any] | None:
    """Return a table's columns or a row's cells by name, which redaction needs, or None if it has none."""
    if isinstance(value, np.ndarray | np.generic):
        return {name: value[name] for name in value.dtype.names} if value.dtype.names else None  # type: ignore[index]
    if is_frame(value):
        check_size(math.prod(getattr(value, "shape", ())), max_bytes)
        return {name: value[name] for name in getattr(value, "column_names", None) or value.columns}
    labels: Any = getattr(value, "index", None)
    # A pandas Series. An index that has a name of its own holds the keys of rows.
    if getattr(labels, "inferred_type", "") in ("string", "mixed-integer") and labels.name is None:
        check_size(len(labels), max_bytes)
        return dict(value.items()) if labels.is_unique else None
    return None


def is_sparse(value: Any) -> bool:
    return hasattr(value, "tocoo")


def sparse_fields(matrix: Any) -> dict[str, Any]:
    """Return a sparse matrix's shape, row-major indices and values. A matrix of one row is a vector."""
    shape = matrix.shape
    if len(shape) > 2:
        raise Unloggable("a sparse array has more than two dimensions")
    one_row = len(shape) == 1 or shape[0] == 1
    if one_row and matrix.format == "csr" and matrix.has_canonical_format:
        count = matrix.indptr[-1]
        return {"shape": shape[-1:], "indices": matrix.indices[:count], "values": matrix.data[:count]}
    # SciPy reads a repeated index as a sum, and the worker refuses one. Summing changes the matrix.
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    if one_row:
        return {"shape": shape[-1:], "indices": entries.col, "values": entries.data}
    if shape[0] * shape[1] > 2**64:
        raise Unloggable("a sparse matrix has more than 2**64 cells")
    indices = entries.row.astype(np.uint64) * np.uint64(shape[1]) + entries.col.astype(np.uint64)
    return {"shape": shape, "indices": indices, "values": entries.data}
