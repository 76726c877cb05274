import json
import random

import numpy as np
import pandas
import pytest
from numpy.testing import assert_array_equal

from inferlog import DataError
from tests.pipeline.evaluation.labelled import Labelled, call, label
from tests.pipeline.training.sets.sets import Made, store

NAN = np.nan
ALL = ("--split", "time:100")


def test_each_kind_of_value_and_all_learnt_from_train_alone(tmp_path):
    requests = [
        {"Age (years)": 30, "vip": True, "plan": "gold", "v": [[1, 2]], "home": {"zip": "01234"}},
        {"Age (years)": None, "vip": False, "plan": "free", "v": [[3, None]], "cart": [{"sku": 1}]},
        {"Age (years)": "unknown", "plan": "new", "v": [5, 6], "later": 1},
        {"Age (years)": "41.5", "plan": None, "v": [[7]]},
    ]
    made = Made(store(tmp_path, requests, ["stay", "go", "go", "unseen"]), "--split", "time:50/50")
    assert made.features.names == [
        "Age_years",
        "home.zip=01234",
        "plan=free",
        "plan=gold",
        "v.0",
        "v.1",
        "vip",
    ]
    train, validation = made.split(), made.split("validation")
    assert_array_equal(train.features, [[30, 1, 0, 1, 1, 2, 1], [NAN, 0, 1, 0, 3, NAN, 0]])
    assert_array_equal(validation.features, [[NAN, 0, 0, 0, 5, 6, NAN]])
    assert made.features.classes == ["go", "stay"] and [*train.labels, *validation.labels] == [1, 0, 0]
    assert [*train.ids, *validation.ids] == ["c0#0", "c1#0", "c2#0"]
    assert made.provenance["left_out"] == {"label_unfit": 1}
    for said in ("objects: cart", "train split: later", "plan: 1 row has", "Age_years: 1 row has"):
        assert said in made.notes


@pytest.mark.parametrize("layout", ["mly", "envelope"])
def test_serving_gives_what_training_had_whatever_the_values(tmp_path, layout):
    draw = random.Random(layout)
    odd = [
        None,
        True,
        "7",
        "1e3",
        "007",
        "it's",
        "",
        2**53 + 1,
        0.1,
        3.0,
        [4],
        [["a"]],
        [1, 2],
        {"a": 1},
        "a\0]",
    ]
    odd += [[[1, 2, 3]], [1, "2", None], [True, 2.5, "x"], [], "TRUE", 1e-50, 1e22]
    usual = {
        "n": lambda: draw.randrange(99),
        "x": draw.random,
        "b": lambda: draw.random() < 0.5,
        "c/~": lambda: draw.choice(["a", "b", "1.10", "1.1"]),
        "v": lambda: [draw.random() for _ in range(3)],
        "one": lambda: [[draw.random()]],
    }
    requests = [
        {"k": 0}
        | {key: draw.choice(odd) if n and draw.random() < share else make() for key, make in usual.items()}
        for n, share in enumerate([0.03] * 200 + [0.5] * 200)
    ]
    requests[0]["n"] = "unknown"  # which makes its column text
    logs = store(tmp_path, requests, layout=layout)
    for name, split in (("v1", "time:50/50"), ("v2", "time:70/30")):
        made = Made(logs, "--split", split, name=name)
        kinds = {one.name: one.kind for one in made.features.features}
        assert (kinds["n"], kinds["c"], kinds["v"]) == ("number", "category", "vector")
        stored = np.concatenate([made.split().features, made.split("validation").features])
        assert_array_equal(made.features.apply(requests), stored)
        assert_array_equal(np.concatenate([made.features.apply(json.dumps(one)) for one in requests]), stored)


@pytest.mark.parametrize("layout", ["mly", "envelope"])
def test_serving_finds_a_batchs_rows_in_any_form(tmp_path, layout):
    rows = [{"age": 30, "plan": "a"}, {"age": 40, "plan": "b"}]
    logs = Labelled(tmp_path, models={"m": {"layout": layout}})
    logs.commit([call("b", [[0.1], [0.2]], {"instances": rows}, batch_size=2)]).label([label("b", [0, 1])])
    made = Made(logs, *ALL)
    apply, frame = made.features.apply, pandas.DataFrame(rows)
    tensors = [{"name": "age", "shape": [2, 1], "datatype": "INT32", "data": [30, 40]}]
    tensors += [{"name": "plan", "shape": [2], "datatype": "BYTES", "data": ["a", "b"]}]
    assert_array_equal(made.split().features, [[30, 1, 0], [40, 0, 1]])
    for request in (rows, {"instances": rows}, frame, {"inputs": tensors}, json.dumps(rows).encode()):
        assert_array_equal(apply(request), made.split().features)
    assert_array_equal(apply(frame.to_dict("list"), batch_size=2), made.split().features)
    with pytest.raises(DataError, match="give batch_size"):
        apply(frame.to_dict("list"))
    with pytest.raises(DataError, match="none of the features"):
        apply({"body": rows[0]})


def test_outputs_ids_and_hashes_are_features_only_if_named(tmp_path):
    logs = store(tmp_path, [{"x": n, "trace": f"t{n}", "user": f"{n % 2:064x}"} for n in range(30)])
    assert Made(logs).features.names == ["x"]
    named = Made(logs, "--features", "outputs.y,x:category,user", *ALL, name="v2")
    assert named.features.names[:3] == ["outputs.y", "x=0", "x=1"] and "hash it likewise" in named.notes
    assert named.features.apply({"x": 1.0}, outputs={"y": 0.25})[0, :3].tolist() == [0.25, 0, 1]
    with pytest.raises(DataError, match="`outputs` must be given"):
        named.features.apply({"x": 1})


def test_a_later_run_takes_an_earlier_runs_features(tmp_path):
    first = Made(store(tmp_path / "a", [{"gone": 1, "plan": "a"}, {"plan": "b"}], ["x", "y"]), *ALL)
    logs = store(tmp_path / "b", [{"plan": "b", "new": 1}, {"plan": "c"}], ["y", "y"])
    later = Made(logs, "--features-from", first.folder / "features.json", *ALL)
    assert later.features == first.features and "gone has no value" in later.notes
    assert_array_equal(later.split().features, [[NAN, 0, 1], [NAN, 0, 0]])
    assert later.split().labels.tolist() == [1, 1]


def test_features_from_a_table_that_kept_instances_whole(tmp_path):
    logs, path = store(tmp_path / "a", [{"age": 1}, {"age": 2}]), tmp_path / "features.json"

    def made_with(*keys):
        feature = {"name": "age", "path": ["request", *keys], "kind": "number", "width": 1}
        path.write_text(json.dumps({"value_type": "float32", "features": [feature]}))
        return Made(logs, "--features-from", path, *ALL, name=keys[0])

    assert made_with("instances", "age").split().features.tolist() == [[1], [2]]
    with pytest.raises(DataError, match="no feature has a value"):
        made_with("dataframe_split", "data")


def test_float32_never_falsifies_without_a_word(tmp_path):
    logs = store(tmp_path, [{"at": 2**24 + 1, "huge": 1e39}], [2**24 + 1])
    with pytest.raises(DataError, match="huge has numbers that float32 would make infinite"):
        Made(logs, *ALL)
    notes = Made(logs, *ALL, "--features", "at").notes
    assert "at is so large in 1 row that" in notes and "the label is so large" in notes
    exact = Made(logs, *ALL, "--value-type", "float64", name="v2").split()
    assert exact.features.tolist() == [[2**24 + 1, 1e39]] and exact.labels.tolist() == [2**24 + 1]


def test_labels_of_other_kinds(tmp_path):
    logs = store(tmp_path, [{"x": 1}] * 3, [1.5, "tbd", 10])
    with pytest.raises(DataError, match="one is 'tbd'"):
        Made(logs, *ALL)
    assert Made(logs, *ALL, "--label-type", "number").split().labels.tolist() == [1.5, 10]
    logs.label([label(f"c{n}", [n, 0.5]) for n in range(3)])
    assert Made(logs, *ALL, name="lists").split().labels.tolist() == [[0, 0.5], [1, 0.5], [2, 0.5]]
    logs.label([label("c0", {"a": 1})])
    with pytest.raises(DataError, match="--label-field"):
        Made(logs, *ALL, name="objects")
    assert not hasattr(Made(logs, *ALL, "--no-labels", name="none").split(), "labels")
