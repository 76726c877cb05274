import numpy as np
import pytest

from inferlog.schemas.errors import DataError
from inferlog.schemas.limits import MAX_TENSOR_VALUES
from inferlog.schemas.tensor import dense_size, pack, unpack

DTYPES = [
    "bool",
    "float16",
    "float32",
    "float64",
    *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)),
]


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_array_comes_back(dtype):
    array = np.arange(6).reshape(2, 3).astype(np.dtype(dtype).newbyteorder(">")).T
    packed = pack(array)
    back = unpack(packed.dtype, packed.shape, packed.base64)
    assert back.dtype.name == dtype and back.tolist() == array.tolist()


def test_bytes_are_little_endian_and_row_major():
    assert unpack("int16", [2, 2], b"\x01\0\0\x01\xff\xff\0\0").tolist() == [[1, 256], [-1, 0]]


def test_any_byte_but_zero_is_true():
    assert unpack("bool", [3], b"\0\x01\x07").tobytes() == b"\0\x01\x01"


@pytest.mark.parametrize(
    ("dtype", "shape", "message"),
    [
        ("object", [1], "dtype must be one of"),
        (">f4", [1], "dtype must be one of"),
        ("float32", [2], "need 8 bytes, found 4"),
        ("float32", [2**32, 2**32], "past the limit"),
        ("float32", [0, 2**63], "past the limit"),
        ("float32", [2**20, 0], "empty rows"),
    ],
)
def test_refusals(dtype, shape, message):
    with pytest.raises(DataError, match=message):
        unpack(dtype, shape, bytes(4))


def test_the_limit_itself_is_allowed():
    assert dense_size([2, MAX_TENSOR_VALUES // 2]) == MAX_TENSOR_VALUES
    with pytest.raises(DataError):
        dense_size([MAX_TENSOR_VALUES + 1])
