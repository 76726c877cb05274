import numpy as np
import pytest
from sklearn import metrics

from inferlog.pipeline.errors import SetupError
from inferlog.schemas.errors import DataError
from tests.pipeline.evaluation.labelled import Labelled, call, label, pairs
from tests.pipeline.tables.stores import DAY, NOON, event

ROWS = 300


def weighted(folder, predictions, labels):
    """Also each row's weight and version."""
    random = np.random.default_rng(0)
    rates, versions = random.choice([100, 10, 2.5], ROWS), random.choice(["1", "2"], ROWS)
    rows = enumerate(zip(predictions, rates.tolist(), versions.tolist(), strict=True))
    logs = Labelled(folder).commit([call(n, y, sample_pct=pct, model_version=v) for n, (y, pct, v) in rows])
    return logs.label([label(n, value) for n, value in enumerate(labels)]), 100 / rates, versions


def of_classes(truth, predicted, weights, **options):
    figures = metrics.precision_recall_fscore_support(
        truth, predicted, sample_weight=weights, zero_division=0, **options
    )
    accuracy = metrics.accuracy_score(truth, predicted, sample_weight=weights)
    return dict(zip(("precision", "recall", "f1"), figures, strict=False), accuracy=accuracy, rows=len(truth))


def test_a_score_by_version_is_as_scikit_learn_has_it(tmp_path):
    random = np.random.default_rng(1)
    scores = random.random(ROWS).round(1)  # with ties, and with 0 and 1
    truth = random.random(ROWS) < scores * 0.8 + 0.1
    logs, weights, versions = weighted(tmp_path, [[[s]] for s in scores.tolist()], truth.tolist())
    groups = logs.evaluate("--output", "y", "--by", "model_version")["groups"]
    assert [group.pop("model_version") for group in groups] == ["1", "2"]
    for group, version in zip(groups, "12", strict=True):
        t, s, w = (column[versions == version] for column in (truth, scores, weights))
        expected = of_classes(t, s >= 0.5, w, average="binary")
        expected["roc_auc"] = metrics.roc_auc_score(t, s, sample_weight=w)
        assert group == pytest.approx(expected | {"log_loss": metrics.log_loss(t, s, sample_weight=w)})


@pytest.mark.parametrize("form", ["list", "object", "class"])
def test_several_classes_are_as_scikit_learn_has_them(tmp_path, form):
    random, names = np.random.default_rng(2), np.array(["cat", "dog", "fox's"])
    scores = random.dirichlet([1, 1, 1], ROWS)
    truth, predicted = names[(scores + random.random((ROWS, 3))).argmax(1)], names[scores.argmax(1)]
    objects = [dict(zip(names.tolist(), row, strict=True)) for row in scores.tolist()]
    outputs = {"list": scores[:, None].tolist(), "object": objects, "class": predicted.tolist()}[form]
    logs, weights, _ = weighted(tmp_path, outputs, truth.tolist())
    expected = of_classes(truth, predicted, weights, average="macro")
    if form != "class":
        expected["roc_auc"] = metrics.roc_auc_score(truth, scores, sample_weight=weights, multi_class="ovr")
        expected["log_loss"] = metrics.log_loss(truth, scores, sample_weight=weights)
    named = ["--classes", ",".join(names)] if form == "list" else []
    assert logs.evaluate(*named)["groups"] == [pytest.approx(expected)]


def test_numbers_are_as_scikit_learn_has_them(tmp_path):
    truth, predicted = np.random.default_rng(3).normal(100, 30, (2, ROWS))
    logs, weights, _ = weighted(tmp_path, predicted.tolist(), truth.tolist())
    mae = metrics.mean_absolute_error(truth, predicted, sample_weight=weights)
    rmse = metrics.root_mean_squared_error(truth, predicted, sample_weight=weights)
    assert logs.evaluate()["groups"] == [pytest.approx({"rows": ROWS, "mae": mae, "rmse": rmse})]


def test_two_scores_are_one_and_either_class_can_be_the_positive(tmp_path):
    logs = pairs(tmp_path, [[[0.9, 0.1]], [[0.3, 0.7]], [[0.4, 0.6]]], ["no", "yes", "no"])
    (yes,), (no,) = (
        logs.evaluate("--classes", "no,yes", *more)["groups"] for more in ([], ["--positive", "no"])
    )
    assert (yes["precision"], yes["recall"], no["precision"], no["recall"]) == (0.5, 1, 1, 0.5)
    assert yes["log_loss"] == no["log_loss"] == pytest.approx(metrics.log_loss([0, 1, 0], [0.1, 0.7, 0.6]))
    assert logs.evaluate("--classes", "no,yes", "--threshold", "0.65")["groups"][0]["accuracy"] == 1


def test_spellings_are_one_class_and_rescued_predictions_count(tmp_path):
    logs = pairs(tmp_path, [1, "1", True, 1, 0, "false", None], [True, 1.0, "1", "TRUE", [0], "0.0", 1])
    result = logs.evaluate()
    assert (result["matched"], result["no_prediction"]) == (7, 1)
    assert result["groups"] == [{"rows": 6, "accuracy": 1, "precision": 1, "recall": 1, "f1": 1}]


def test_groups_of_one_class_have_no_auc_and_the_text_says_the_counts(tmp_path):
    calls = [call(n, 0.9, {"plan": "[red]a"}, time_ms=NOON + n * DAY) for n in range(3)]
    logs = Labelled(tmp_path).commit(calls).label([label(0, 1), label(1, 0), label(9, 0)])
    groups = logs.evaluate("--by", "day,plan")["groups"]
    assert [(one["day"], one["accuracy"], one["roc_auc"], one["recall"]) for one in groups] == [
        ("2026-01-31", 1, None, 1),
        ("2026-02-01", 0, None, None),
    ]
    text = logs.run("evaluate", "m", "--by", "plan").stdout
    assert "2 rows matched a label and 1 has none" in text and "1 of 3 labels fit no call" in text
    assert "[red]a" in text


UNFIT = [
    ([0, 1], ["yes", "no"], [], "share no class.*'no', 'yes'.*'0', '1'"),
    ([0.2, 0.7], ["yes", "no"], [], "share no class.*--positive"),
    ([0.2, 0.7], [1, 2], [], "--positive"),
    ([0.2, 0.7, 0.1], [0, 1, "unsure"], [], "--positive"),
    ([-2.5, 0.7], [0, 1], [], "no probability"),
    ([0.2, 0.7, 0.9], [0, 1, 2], [], "confidence"),
    ([1.5, 2.5, 3.5], [1.1, 2.2, "tbd"], [], "'tbd' is no number"),
    ([[[0.2, 0.8]]], ["cat"], [], "--classes names"),
    ([[[0.2, 0.7, 0.1]]] * 2, [1, 3], [], "'3' is none of the classes"),
    ([1], [{"a": 1}], [], "--label-field"),
    ([1.5, 2.5], [1.1, 2.2], ["--positive", "1"], "--positive does nothing"),
    ([1], [1], ["--output", "z"], "no field 'z'; they have outputs.y0"),
]


def test_what_can_not_be_compared_is_an_error(tmp_path):
    logs, calls, labels = Labelled(tmp_path), [], []
    for case, (predictions, truths, _, _) in enumerate(UNFIT):
        for n, (predicted, truth) in enumerate(zip(predictions, truths, strict=True)):
            calls.append(event({}, {f"y{case}": predicted}, id=f"{case}-{n}", time_ms=NOON + case * 60_000))
            labels.append(label(f"{case}-{n}", truth))
    logs.commit(calls).label(labels)
    for case, (_, _, flags, message) in enumerate(UNFIT):
        since, until = (f"2026-01-31T12:{minute:02d}" for minute in (case, case + 1))
        with pytest.raises((DataError, SetupError), match=message):
            logs.evaluate("--since", since, "--until", until, "--output", f"y{case}", *flags)


def test_a_file_stands_in_for_the_stored_labels(tmp_path):
    logs = pairs(tmp_path / "store", ["a", "b"], ["b", "a"])
    (file := tmp_path / "truth.csv").write_text("Call;Answer\n0;b\n1;b\n0;a\n")
    result = logs.evaluate("--labels", str(file), "--id-column", "call", "--label-column", "answer")
    assert (result["groups"][0]["accuracy"], result["replaced"]) == (1, 1)
