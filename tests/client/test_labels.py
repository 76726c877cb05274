import numpy as np
import pytest

from inferlog.agents.labels.labels import LabelChecker
from tests.client.offline import drops, parse, run_agent, take


def test_labels_are_keyed_and_nan_withdraws_none(client):
    client.log_label("m", np.int64(7), np.array([1, 0]), time_ms=5)
    client.log_label("m", 7, None, row=np.int64(1), time_ms=6)
    client.log_label("m", 7, float("nan"))
    client.log_label("m", None, 1)
    records = take(client._senders, "inference-labels")
    assert drops(client) == {"invalid": 2} and {record.key for record in records} == {b"7"}
    lines = parse(run_agent(LabelChecker({}), [record.value for record in records]))
    assert [(one["id"], one["label"], one.get("row")) for one in lines] == [
        ("7", [1, 0], None),
        ("7", None, 1),
    ]


def test_a_label_names_an_item_of_any_type(client):
    for item in (7, "7", np.int64(7), 7.0, float("nan")):
        client.log_label("m", "a", 1, item=item)
    lines = parse(
        run_agent(LabelChecker({}), [one.value for one in take(client._senders, "inference-labels")])
    )
    assert [one["item"] for one in lines] == ["7"] * 4 and drops(client) == {"invalid": 1}


@pytest.mark.parametrize("id", [42, "42", 42.0, np.float32(42), np.float64(42), np.uint8(42)], ids=repr)
def test_a_call_and_its_label_get_the_same_id_whatever_its_type(client, id):
    assert str(client.log_inference("m", {}, {}, id=id)) == "42"
    client.log_label("m", id, 1)
    [record] = take(client._senders, "inference-labels")
    assert record.key == b"42" and parse(run_agent(LabelChecker({}), [record.value]))[0]["id"] == "42"
