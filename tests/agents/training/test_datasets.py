import gzip
import hashlib
import json
import math

import pytest

from inferlog.agents.record import PlainRecord
from inferlog.agents.training.examples import ExampleEncoder
from inferlog.agents.training.settings import DatasetSettings
from tests.agents.training.running import Kept, encoded, process, refusal
from tests.schemas.records import library_frame

SPARSE = {"shape": [2], "indices": [1], "values": [3]}
SHARES = {"train": 80, "validation": 10, "test": 10}


def test_records_go_to_their_dataset_and_split_in_order_past_dead_letters():
    one = {"features": [1]}
    kept = process([None, one, b"{", one | {"split": "test"}, {}, one | {"dataset": "e"}, {"features": [2]}])
    assert {key: (run.first_offset, run.times) for key, run in kept.runs.items()} == {
        ("d", "train"): (1, [1001, 1006]),
        ("d", "test"): (3, [1003]),
        ("e", "train"): (5, [1005]),
    }
    assert kept.runs["d", "train"].parts == [library_frame([1]), library_frame([2])]
    assert [reject[:3] for reject in kept.rejects] == [
        (0, "", "no_data"),
        (2, "", "bad_example"),
        (4, "d", "bad_example"),
    ]


def test_the_sink_gets_a_turn_when_the_output_grows_large():
    value = json.dumps({"dataset": "d", "features": [0] * 200_000, "value_type": "float64"}).encode()
    kept = Kept()
    done = ExampleEncoder({}).process([PlainRecord(n, 0, value) for n in range(10)], kept)
    assert done == len(kept.runs["d", "train"].parts) == 3


@pytest.mark.parametrize(
    "fields", [{"dataset": ""}, {"dataset": "é" * 101}, {"split": "é" * 101}, {"split": ""}]
)
def test_names_are_1_to_200_bytes(fields):
    assert refusal({"features": [1]} | fields)


@pytest.mark.parametrize("table", ["d", "*"])
def test_renamed_fields_replace_the_usual_ones(table):
    datasets = {table: {"features_field": "x", "label_field": "y"}, "plain": {}}
    both = {"x": [1], "y": 2, "features": [3], "label": 4}
    kept = process(
        [both, both | {"dataset": "plain"}, {"x": [1], "label": "text"}, {"features": [3]}], datasets
    )
    assert kept.runs["d", "train"].parts == [library_frame([1], label=[2]), library_frame([1])]
    assert kept.runs["plain", "train"].parts == [library_frame([3], label=[4])]
    assert "missing required field `x`" in kept.rejects[0][3]


@pytest.mark.parametrize(
    ("rules", "good", "bad", "cause"),
    [
        ({"width": 2}, {"features": SPARSE}, {"features": [1]}, "2 wide, and the example 1"),
        ({"width": 4}, {"features": [[1, 2], [3, 4]]}, {"features": SPARSE}, "4 wide"),
        ({"kind": "dense"}, {"features": [1]}, {"features": SPARSE}, "is dense"),
        ({"kind": "sparse"}, {"features": SPARSE}, {"features": [1]}, "is sparse"),
        (
            {"value_type": "float64"},
            {"features": [1]},
            {"features": [1], "value_type": "int32"},
            "holds float64",
        ),
        ({"label_required": True}, {"features": [1], "label": 0}, {"features": [1]}, "needs a label"),
        (
            {"label_required": True},
            {"features": [1], "label": [0]},
            {"features": [1], "label": []},
            "a label",
        ),
        ({"split_pct": SHARES}, {"features": [1], "split": "own"}, {"features": [1]}, "neither an id nor"),
    ],
)
def test_an_example_that_breaks_a_rule_is_a_dead_letter(rules, good, bad, cause):
    assert encoded(good, **rules)
    assert cause in refusal(bad, **rules)


def test_an_all_zero_sparse_row_can_be_marked_for_xgboost():
    empty = {"features": {"shape": [2], "indices": [], "values": []}}
    assert encoded(empty) == library_frame([], [], [2])
    assert encoded(empty, xgboost_empty_rows=True) == library_frame([math.nan], [0], [2])
    assert encoded({"features": SPARSE}, xgboost_empty_rows=True) == library_frame([3], [1], [2])


def splits(ids, **rules):
    kept = process([{"features": [], "id": uid} for uid in ids], {"d": {"split_pct": SHARES} | rules})
    return {ids[time - 1000]: split for (_, split), run in kept.runs.items() for time in run.times}


def test_the_split_is_the_documented_hash_of_the_id():
    for uid, split in splits(range(500), split_salt="s").items():
        point = int(hashlib.sha256(f"s:{uid}".encode()).hexdigest()[:8], 16) / 2**32 * 100
        assert split == ("train" if point < 80 else "validation" if point < 90 else "test")


def test_a_sample_of_the_logs_is_spread_over_the_splits():
    sampled = [n for n in range(50_000) if hashlib.md5(f":{n}".encode()).digest()[0] < 13]
    found = list(splits(sampled).values())
    assert {name: found.count(name) / len(found) * 100 for name in SHARES} == pytest.approx(SHARES, abs=2.5)


@pytest.mark.parametrize(
    "rules",
    [
        {"split_pct": {"train": 50}},
        {"features_field": "id"},
        {"label_field": "features"},
        {"xgboost_empty_rows": True, "value_type": "int32"},
    ],
)
def test_rules_that_cannot_work_are_refused(rules):
    with pytest.raises(ValueError, match="Value error"):
        DatasetSettings(**rules)


def test_an_image_as_a_json_list_is_an_example():
    assert len(encoded({"features": [0.123456789] * (224 * 224 * 3)})) > 4 * 224 * 224 * 3


def test_what_a_serialiser_put_around_an_example_is_taken_off_or_named():
    value = json.dumps({"dataset": "d", "features": [1]}).encode()
    for wrapped in (gzip.compress(value), b"\0\0\0\0\7" + value, b"\xef\xbb\xbf" + value):
        assert encoded(wrapped) == encoded(value)
    assert "serialised twice" in refusal(json.dumps(value.decode()).encode())
    assert "Kafka Connect" in refusal(b'{"schema":null,"payload":%b}' % value)
