import numpy as np

from inferlog.agents.labels.labels import LabelChecker
from tests.client.offline import drops, parse, run_agent


def test_labels_are_keyed_and_nan_withdraws_none(client):
    client.log_label("m", np.int64(7), np.array([1, 0]), time_ms=5)
    client.log_label("m", 7, None, row=np.int64(1), time_ms=6)
    client.log_label("m", 7, float("nan"))
    client.log_label("m", None, 1)
    outbox = client._senders.keyed("inference-labels").outbox
    ((_, parcel),) = outbox.parcels([0], 0, 1, 2**20)
    records = outbox.records(parcel)
    outbox.settle(parcel)
    assert drops(client) == {"invalid": 2} and {record.key for record in records} == {b"7"}
    lines = parse(run_agent(LabelChecker({}), [record.value for record in records]))
    assert [(one["id"], one["label"], one.get("row")) for one in lines] == [
        ("7", [1, 0], None),
        ("7", None, 1),
    ]
