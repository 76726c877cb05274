import functools
import json
from pathlib import Path

import numpy as np
import pytest
from jsonschema import Draft202012Validator
from scipy import sparse

from inferlog.schemas.messages.json_schema import write_schemas
from inferlog_client import Sample
from tests.client.offline import encode, shape

PUBLISHED = Path(__file__).parents[2] / "docs" / "schemas"
EVENTS, EXAMPLES = (
    Draft202012Validator(json.loads((PUBLISHED / f"{name}.schema.json").read_text()))
    for name in ("inference-event", "training-example")
)
PACKED = {"dtype": "uint8", "shape": [2], "base64": "AQI="}
ABSENT = ...
OF_EVERY_TYPE = [ABSENT, None, True, -1, 0, 1, 1.5, 10**15, "", "x" * 200, "x" * 201, [], [1], {}]


def test_the_published_schemas_are_current(tmp_path):
    write_schemas(tmp_path)
    published = {path.name: path.read_text() for path in PUBLISHED.iterdir()}
    generated = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert published == generated, "run: python -m inferlog.schemas.messages.json_schema docs/schemas"
    for validator in (EVENTS, EXAMPLES):
        validator.check_schema(validator.schema)


def disagreements(validator, worker, usual, changes):
    found = []
    for name, value in changes:
        message = {key: item for key, item in (usual | {name: value}).items() if item is not ABSENT}
        if validator.is_valid(message) == bool(worker([json.dumps(message).encode()]).rejects):
            found.append((name, value))
    return found


def test_the_event_schema_and_the_worker_agree():
    names = [*EVENTS.schema["$defs"]["Event"]["properties"], "unknown"]
    output = {"name": "y", "shape": [1], "datatype": "FP32", "data": [1]}
    tensors = [1, "a", None, [1], [[1, 2]], PACKED, {"shape": [1]}]
    changes = [(name, value) for name in names for value in OF_EVERY_TYPE]
    changes += [("outputs", {"y": tensor}) for tensor in tensors]
    changes += [("outputs", [output]), ("outputs", [{"name": "y"}]), ("request", ' {"a": 1}\n')]
    worker = functools.partial(shape, layout="envelope")  # which takes the most
    assert disagreements(EVENTS, worker, {"model": "m", "request": {}, "outputs": {}}, changes) == []


def test_the_example_schema_and_the_worker_agree():
    names = [*EXAMPLES.schema["$defs"]["Example"]["properties"], "unknown"]
    vector = {"shape": [2], "indices": [1], "values": [1]}
    matrix = vector | {"shape": [1, 2], "format": "csr", "indptr": [0, 1]}
    forms = [[[1], [2]], ["a"], PACKED, vector, matrix, matrix | {"format": "coo"}, {"shape": [2]}]
    forms += [{"shape": [2], "values": [1, 2], "order": order} for order in "CFX"]
    forms += [{"shape": [2], "base64": "AQI="}, {"values": [1]}]
    changes = [(name, value) for name in names for value in OF_EVERY_TYPE]
    changes += [("features", form) for form in forms] + [("label", PACKED), ("value_type", "int32")]
    assert disagreements(EXAMPLES, encode, {"dataset": "d", "features": [1]}, changes) == []


@pytest.mark.parametrize("values", [[1, 2], np.ones((2, 100)), sparse.csr_matrix([[0, 1]])], ids=type)
def test_the_clients_messages_are_valid(new_client, values):
    client = new_client(sampling={"*": Sample(99.9, "salt", "user")})
    client.log_inference("m", {"user": 1}, {"y": values}, eval_duration_us=1, model_version=2, dict_hash=3)
    client.log_example("d", values, np.ones(2), split="test", provenance="feedback")
    EVENTS.validate(json.loads(*client.take()))
    EXAMPLES.validate(json.loads(*client.take("training-examples")))
