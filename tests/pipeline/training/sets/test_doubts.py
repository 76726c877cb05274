"""Calls and labels that would give a wrong set or figure if they were taken as they come."""

import pytest

from inferlog.schemas.errors import DataError
from tests.pipeline.evaluation.labelled import Labelled, call, label, pairs
from tests.pipeline.tables.stores import NOON
from tests.pipeline.training.sets.sets import Made, store

ALL = ("--split", "time:100")


@pytest.mark.parametrize("flags", [["--no-labels"], ["--join-on", "x"], ["--where", "model_version=2"]])
def test_a_call_that_two_versions_answered_is_taken_once(tmp_path, flags):
    calls = [
        call(n, request={"x": n, "z": 1}, model_version=str(version), time_ms=NOON + n + 10 * version)
        for version in (1, 2)
        for n in range(4)
    ]
    logs = Labelled(tmp_path).commit(calls).label([label(n, n % 2) for n in range(4)])
    made = Made(logs, "--split", "time:50/50", *flags)
    assert [*made.split().ids, *made.split("validation").ids] == [f"{n}#0" for n in range(4)]


@pytest.mark.parametrize(
    "labels, cause",
    [
        ([0, 1, "NA", 1], "one is 'NA'"),
        (["cat", "Cat", "dog"], "'Cat' and 'cat'"),
        ([f"{n} €" for n in range(30)], "hardly any label is repeated"),
    ],
)
def test_labels_become_doubtful_classes_only_when_asked(tmp_path, labels, cause):
    logs = store(tmp_path, [{"x": 1}] * len(labels), labels)
    with pytest.raises(DataError, match=cause):
        Made(logs, *ALL)
    if "NA" in labels:
        assert Made(logs, *ALL, "--label-type", "classes").features.classes == ["0", "1", "NA"]


@pytest.mark.parametrize(
    "said, labels, cause", [([0, 1], [0, "NA"], "'NA' is no number"), (["a", "b"], ["a", "B "], "by case")]
)
def test_a_misspelt_label_is_not_held_against_the_model(tmp_path, said, labels, cause):
    logs = pairs(tmp_path, said, labels)
    with pytest.raises(DataError, match=cause):
        logs.evaluate()
    assert logs.evaluate("--task", "classes")["groups"][0]["accuracy"] == 0.5


def test_as_of_says_that_it_keeps_labels_without_a_time(tmp_path):
    logs = store(tmp_path / "store", [{"x": 1}] * 3, [])
    (file := tmp_path / "labels.csv").write_text("id,label,seen\nc0,1,2030-01-01\nc1,0,\nc2,#DIV/0!,\n")
    made = Made(logs, *ALL, "--labels", file, "--as-of", "2026-02-01")
    assert "keeps 2 labels with no time" in made.notes and made.split().labels.tolist() == [1, 0]
    assert "Features: x." in made.notes


def test_a_value_of_another_type_than_its_column_has_its_own_group(tmp_path):
    logs = store(tmp_path, [{"floor": 1}, {"floor": "ground"}, {"floor": None}])
    assert [group["floor"] for group in logs.evaluate("--by", "floor")["groups"]] == ["1", "ground", None]
