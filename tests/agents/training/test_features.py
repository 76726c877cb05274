import base64
import json
import math
import random
import tracemalloc

import numpy as np
import pytest

from inferlog.schemas.files.record import decode_row, decode_values
from inferlog.schemas.files.recordio import payload
from tests.agents.training.running import encoded, process, refusal
from tests.schemas.records import VALUE_TYPES, library_frame, mutated, random_values


def packed(values, dtype=None):
    array = np.asarray(values, dtype)
    text = base64.b64encode(array.tobytes()).decode()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "base64": text}


def sparse(indices, width=10):
    return {"shape": [width], "indices": indices, "values": [1] * len(indices)}


@pytest.mark.parametrize("value_type", VALUE_TYPES)
def test_every_form_gives_the_protobuf_librarys_bytes(value_type):
    rng = np.random.default_rng(1)
    for count in [*range(40), 127, 128, 4095, 4096]:
        values, label = random_values(rng, value_type, count), random_values(rng, value_type, count % 3)
        keys = rng.permutation(np.arange(count) * 3 ** (count % 30)).tolist()
        texts = {"uid": "é" * count if count % 2 else None, "metadata": "m" * count if count % 5 else None}
        rest = {"label": label.tolist(), "id": texts["uid"], "provenance": texts["metadata"]}
        for features, tensor in (
            (values.tolist(), ()),
            (packed(values), ()),
            ({"shape": [1, count], "values": values.tolist()}, ((), [1, count])),
            ({"shape": [2**63], "indices": keys, "values": packed(values)}, (keys, [2**63])),
        ):
            assert encoded({"features": features} | rest, value_type=value_type) == library_frame(
                values.tolist(), *tensor, label=label.tolist(), value_type=value_type, **texts
            )


@pytest.mark.parametrize(
    "features",
    [
        [[1, 2, 3], [4, 5, 6]],
        packed([[1, 2, 3], [4, 5, 6]], "uint8"),
        packed([[1, 2, 3], [4, 5, 6]], "float32"),
        {"shape": [2, 3], "values": [1, 4, 2, 5, 3, 6], "order": "F"},
        {"shape": [2, 3], "values": packed([1, 2, 3, 4, 5, 6], "float16")},
    ],
)
def test_a_dense_matrix_is_stored_by_rows(features):
    assert encoded({"features": features}) == library_frame([1, 2, 3, 4, 5, 6], shape=[2, 3])


def test_booleans_and_whole_number_ids():
    assert encoded({"features": [True, False], "label": True, "id": 7}) == library_frame(
        [1, 0], label=[1], uid="7"
    )


def test_no_label_and_null_are_alike_and_an_empty_vector_is_a_record():
    assert encoded({"features": []}) == encoded({"features": [], "label": None}) == library_frame([])


def test_bare_nan_and_infinity_are_values_beside_packed_ones():
    example = {"features": packed([1], "float32"), "label": -math.inf}
    assert encoded(example) == library_frame([1], label=[-math.inf])


@pytest.mark.parametrize("form", [np.ndarray.tolist, packed])
def test_a_row_of_a_million_values_encodes_and_decodes(form):
    values = np.random.default_rng(2).random(10**6, np.float32)
    row = decode_row(payload(encoded({"features": form(values)}), 0))
    assert np.array_equal(decode_values(row.features.values, "float32"), values)


@pytest.mark.parametrize("key", [-1, 2**31, 2**32, 2**64 - 2, 2**64 - 1, 2**64, 2**80])
@pytest.mark.parametrize("width", [2**31, 2**64 - 1])
def test_a_hashed_id_as_a_key_is_exact_or_rejected(key, width):
    example = {"features": sparse([key], width)}
    if 0 <= key < width:
        assert encoded(example) == library_frame([1], [key], [width])
    else:
        assert f"negative or not below {width}" in refusal(example)


CSR = {"shape": [2, 3], "format": "csr", "indptr": [0, 1, 2], "indices": [0, 2], "values": [1, 2]}


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        (sparse([10]), "not below 10"),
        (sparse([3, 1, 3]), "repeated"),
        (sparse([1], 2**64), "64 bits"),
        (sparse([1]) | {"values": []}, "1 indices for 0 values"),
        (sparse([1]) | {"indices": packed([1.0])}, "must be integers"),
        (sparse([1]) | {"indices": packed([-1])}, "negative"),
        (CSR | {"indptr": [0, 2]}, "`indptr` must be 3 numbers"),
        (CSR | {"indptr": [0, 3, 2]}, "`indptr` must be 3 numbers"),
        (CSR | {"indices": [0, 3]}, "not below 3"),
        (CSR | {"indptr": [0, 2, 2], "indices": [1, 1]}, "repeated"),
        (CSR | {"format": "coo"}, '"csc" or "csr"'),
        (CSR | {"indices": None}, "needs `indices`"),
        ({"shape": [2, 2], "values": [1]}, "needs 4 values, found 1"),
        ({"shape": [1], "values": [1], "order": "K"}, "`order`"),
        ({"shape": [1]}, "`values` or `base64`"),
        (packed([1], "float32") | {"shape": [2]}, "need 8 bytes, found 4"),
        (packed([1], "float32") | {"dtype": "complex64"}, "dtype must be one of"),
        ([[1, 2], [3]], "rows of one length"),
        ([[1], ["2"]], "must be numbers"),
        (json.loads("[" * 33 + "1" + "]" * 33), "at most 32 deep"),
        ([1, [2]], "mix rows and bare values"),
        (["1"], "Expected"),
        ([None], "Expected"),
        (None, "Expected"),
    ],
)
def test_bad_features_are_a_dead_letter_that_says_why(features, cause):
    assert cause in refusal({"features": features})


@pytest.mark.parametrize("value", [0.5, 2**31, -(2**31) - 1, math.nan])
def test_int32_takes_only_what_it_holds(value):
    assert "whole numbers" in refusal({"features": [value], "value_type": "int32"})


def test_a_huge_shape_allocates_nothing():
    tracemalloc.start()
    assert "past the limit" in refusal({"features": {"shape": [10**6, 10**6], "values": []}})
    assert "past the limit" in refusal({"features": packed([1], "float32") | {"shape": [10**12]}})
    assert "indptr" in refusal({"features": CSR | {"shape": [10**12, 3]}})
    assert len(encoded({"features": sparse([5], 10**12)})) < 64
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


@pytest.mark.parametrize(
    ("item", "count", "cause"),
    [
        (b"[],", 2**20, "524288 lists, objects and strings"),
        (b"0,", 2**23 + 2**17, "2097152 values"),
        (b"    ", 2**23, "the limit is 33554432"),
    ],
)
def test_a_message_past_a_limit_is_refused_before_it_is_parsed(item, count, cause):
    message = b'{"dataset":"d","features":[' + item * count + b"0]}"
    tracemalloc.start()
    assert cause in refusal(message)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20 + 3 * len(message)


def test_a_tensor_at_the_limit_is_a_record_and_one_more_value_is_not():
    assert len(encoded({"features": packed(np.zeros(2**23, np.uint8))})) > 4 * 2**23
    assert "limit of 8388608 values" in refusal({"features": packed(np.zeros(2**23 + 1, np.uint8))})


def test_a_long_int32_row_equals_the_librarys():
    values = random_values(np.random.default_rng(4), "int32", 2**16 + 5)
    expected = library_frame(values.tolist(), value_type="int32")
    assert encoded({"features": packed(values)}, value_type="int32") == expected


@pytest.mark.slow
def test_mutated_messages_give_a_record_or_our_own_error():
    rng = random.Random(3)
    forms = [[1.5, 2], [[1], [2]], sparse([1, 3]), CSR, packed([[1, 2]], "int8"), packed([1], "float32")]
    forms += [{"shape": [1, 2], "values": [1, 2], "order": "F"}, sparse([1]) | {"indices": packed([1])}]
    rests = [
        {"label": 1, "id": "a", "split": "s"},
        {"label": [math.nan], "id": "a", "provenance": {"k": ["v"]}},
    ]
    rests += [{"label": packed([1]), "value_type": "int32"}, {"label": math.inf, "split": "s", "id": 1}]
    seeds = [json.dumps({"dataset": "d", "features": f} | rest).encode() for f in forms for rest in rests]
    pieces = b'[ ] { } " , : - 0 9 . e \\ \xff \0 [] [[]], null NaN 1e999 \\ud800 true'.split()
    pieces += [b"9" * 19, b"9" * 400, b"9" * 5000, b"0,", b"[" * 200]
    kept = process([mutated(rng, rng.choice(seeds), pieces) for _ in range(60_000)])
    assert [detail for *_, detail in kept.rejects if detail.startswith("unexpected")] == []
    records = [part for run in kept.runs.values() for part in run.parts]
    assert len(records) > 1000 and len(kept.rejects) > 1000
    assert all(decode_row(payload(record, 0)) for record in records)
