import json
import shutil
from pathlib import Path

import pytest

import inferlog
from tests.pipeline.admin.erasure.test_erase import GONE, erase, holders
from tests.pipeline.tables.stores import Logs
from tests.pipeline.training.sets.sets import Made, store


@pytest.mark.parametrize(
    ("labels", "left"),
    [
        (["a", "b", "c", "c"], (1, 2, 5 / 3, {"1": 1, "2": 2})),
        ([[90, 91], [1, 2], [3, 4], [5, 6]], (1, 6, 3.5, None)),
    ],
)
def test_a_set_tells_nothing_of_its_erased_rows(tmp_path, labels, left):
    requests = [{"mail": mail, "n": 1, "plan": "gold"} for mail in (GONE, "ann", "ann", "bob")]
    logs = store(tmp_path, requests, labels)
    sets = [
        Made(logs, "--format", form, "--split", "time:100", name=form) for form in ("recordio", "parquet")
    ]
    erase(logs, "--where", "id=c0")
    assert holders(logs) == []
    for made in sets:
        found = made.provenance["splits"]["train"]["labels"]
        assert (found["min"], found["max"], pytest.approx(found["mean"]), found["counts"]) == left
        assert made.features.names == ["mail=ann", "mail=bob", "mail=(erased)", "n", "plan=gold"]


def test_the_labels_of_snapshots_whose_store_has_moved(tmp_path):
    logs = Logs(shutil.copytree(Path(__file__).parents[3] / "stored/version-1", tmp_path / "store"))
    shard = min(tmp_path.glob("store/training/digits/train/*"))
    (batch,) = inferlog.read_batches(str(shard))
    erase(logs, "--where", f"id={batch.ids[batch.labels.argmin()]}")
    for name in ("plain", "repacked"):
        provenance = json.loads((tmp_path / f"store/manifests/digits/{name}/provenance.json").read_text())
        assert provenance["splits"]["train"]["labels"]["counts"] == {"0": 1, "1": 2}
