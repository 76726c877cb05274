"""The agent's bytes against those of sagemaker-spark and of the SageMaker SDK."""

import pytest

from inferlog.schemas.files.record_pb2 import Record
from tests.agents.training.running import encoded, process, refusal
from tests.schemas.records import framed, numbers, vectors


def cases(name):
    return pytest.mark.parametrize("case", vectors(name), ids=lambda case: case["name"])


def spark_example(case):
    given = case["features"]
    features = {"values": numbers(given["values"])}
    if given["kind"] == "dense_vector":
        features = features["values"]
    elif given["kind"] == "sparse_vector":
        features |= {"shape": [given["size"]], "indices": given["indices"]}
    elif given["kind"] == "dense_matrix":
        features |= {"shape": [given["rows"], given["cols"]], "order": "C" if given["transposed"] else "F"}
    else:
        features |= {
            "shape": [given["rows"], given["cols"]],
            "format": "csr" if given["transposed"] else "csc",
        }
        features |= {"indptr": given["col_ptrs"], "indices": given["row_indices"]}
    return {"features": features, "label": numbers(case["label"])}


UNWRAPPED_KEYS = {
    "first_overflow": [2**31],
    "wraps_onto_other_cell": [0, 2**32],
    "transposed": [5, 3_999_999_999, 5_999_999_999],
}


@cases("recordio.jsonl")
def test_bytes_equal_sagemaker_sparks_except_that_keys_do_not_wrap(case):
    expected = bytes.fromhex(case["record_hex"])
    if case["fault"]:
        record = Record.FromString(expected[8 : 8 + int.from_bytes(expected[4:8], "little")])
        record.features["values"].float32_tensor.keys[:] = UNWRAPPED_KEYS[case["name"].split("/")[1]]
        expected = framed(record.SerializeToString())
    assert encoded(spark_example(case)) == expected


def sdk_examples(case):
    def value_type(array):
        return "int32" if "int" in array["dtype"] else array["dtype"]

    given, labels = case["features"], case["labels"]
    for number, row in enumerate(given["rows"]):
        if given["kind"] == "sparse":
            row = {"shape": given["shape"][1:], "indices": row["indices"], "values": numbers(row["values"])}
        example = {"features": numbers(row), "value_type": value_type(given)}
        if labels and number < len(labels["values"]):
            example |= {"label": numbers(labels["values"][number]), "label_type": value_type(labels)}
        yield example


@cases("recordio_sdk.jsonl")
def test_bytes_equal_the_sdks(case):
    examples = list(sdk_examples(case))
    if case["name"] == "sparse_order/duplicate":
        assert refusal(examples[0]) == "an index is repeated"
        return
    kept = process(examples)
    records = [part for run in kept.runs.values() for part in run.parts]
    assert b"".join(records[: case["records"]]).hex() == case["hex"]
    # The SDK's other errors are about its input's dtypes and lengths, which a message doesn't have.
    refused = [case["records"]] if "out of range" in (case["error"] or "") else []
    assert [offset for offset, *_ in kept.rejects] == refused
