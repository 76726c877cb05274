import itertools
import json
from random import Random

import numpy as np
import pyarrow.parquet
import pytest
from sklearn.metrics import ndcg_score, precision_score, roc_auc_score

from inferlog.pipeline.errors import SetupError
from inferlog.schemas.errors import DataError
from tests.pipeline.evaluation.labelled import Labelled, call, label
from tests.pipeline.rankers import FORMS, as_messages, ranking
from tests.pipeline.tables.stores import NOON


def by_hand(scores, gains, k):
    """NDCG, MRR and recall, each as the mean over every order that the scores allow. None is not returned."""
    returned = [at for at, score in enumerate(scores) if score is not None]
    ideal = sum(gain / np.log2(at + 2) for at, gain in enumerate(sorted(gains, reverse=True)[:k]))
    figures = []
    for order in itertools.permutations(returned):
        if all(scores[one] >= scores[other] for one, other in itertools.pairwise(order)):
            found = [gains[at] for at in order][:k]
            dcg = sum(gain / np.log2(at + 2) for at, gain in enumerate(found))
            first = next((1 / place for place, gain in enumerate(found, 1) if gain), 0)
            figures.append((dcg / ideal, first, np.count_nonzero(found) / np.count_nonzero(gains)))
    return np.mean(figures, axis=0)


@pytest.mark.parametrize("top", [None, 3])
def test_ranking_metrics_equal_the_references(tmp_path, top):
    rng, events, labels, calls = Random(top), [], [], []
    for number in range(120):
        size, pct, version = rng.randint(2, 6), rng.choice([100, 50, 10]), rng.choice("ab")
        scores = {100 + at: rng.randrange(-2, 3) / 2 for at in range(size)}
        gains = [rng.choice([0, 0, 0, 1, 2, 3.5]) for _ in scores]
        events.append(ranking(number, scores, top, sample_pct=pct, model_version=version))
        labels += [label(number, gain, item=item) for item, gain in zip(scores, gains, strict=True) if gain]
        returned = {one["item_id"] for one in events[-1]["outputs"]["results"]}
        calls.append(
            (version, 100 / pct, [s if item in returned else None for item, s in scores.items()], gains)
        )
    logs = Labelled(tmp_path).commit(events).label(labels)
    for k in (None, 1, 2):
        flags = [
            "--task",
            "ranking",
            "--missing-label",
            "0",
            "--by",
            "version",
            *(["--k", str(k)] if k else []),
        ]
        found = logs.evaluate(*flags)
        assert (found["k"], found["item"], found["output"]) == (k or 10, "request.item_id", "outputs.score")
        assert [group["version"] for group in found["groups"]] == ["a", "b"]
        for group in found["groups"]:
            own = [one[1:] for one in calls if one[0] == group["version"]]
            judged = [one for one in own if any(one[2])]
            weights = [weight for weight, *_ in judged]
            assert (group["calls"], group["none_relevant"]) == (len(judged), len(own) - len(judged))
            expected = np.average([by_hand(scores, gains, k) for _, scores, gains in judged], 0, weights)
            assert [group[name] for name in ("ndcg", "mrr", "recall_at_k")] == pytest.approx(expected)
            if top is None:
                each = [ndcg_score([gains], [scores], k=k) for _, scores, gains in judged]
                assert group["ndcg"] == pytest.approx(np.average(each, weights=weights))


@pytest.fixture
def clicks(tmp_path):
    rng, events, labels, truth = Random(0), [], [], []
    for number in range(60):
        scores = {f"i{item}": rng.random() for item in rng.sample(range(50), 5)}
        clicked = {item: rng.random() < score / 2 for item, score in scores.items()}
        events.append(ranking(number, scores, time_ms=NOON + number * 1000))
        labels += [label(number, 1, item=item) for item in scores if clicked[item]]
        truth += zip(clicked.values(), scores.values(), strict=True)
    return Labelled(tmp_path).commit(events).label(labels), *zip(*truth, strict=True)


def test_labels_for_clicks_only_are_refused_by_every_command(clicks):
    logs = clicks[0]
    for command, *flags in (
        ["evaluate"],
        ["evaluate", "--task", "ranking"],
        ["report", "--output", "score"],
        ["dataset", "--name", "a"],
    ):
        with pytest.raises(DataError, match="--missing-label 0"):
            logs.run(command, "m", *flags)
    assert "--missing-label 0" in " ".join(json.loads(logs.run("report", "m", "--json").stdout)["notes"])


def test_a_missing_label_goes_to_every_other_row_also_in_calls_without_a_click(clicks, tmp_path):
    logs, truth, scores = clicks
    found = logs.evaluate("--missing-label", "0")
    [group] = found["groups"]
    assert (found["matched"], found["filled"], found["unlabelled"]) == (sum(truth), 300 - sum(truth), 0)
    assert group["roc_auc"] == pytest.approx(roc_auc_score(truth, scores))
    assert group["precision"] == pytest.approx(precision_score(truth, np.array(scores) >= 0.5))
    notes = json.loads(logs.run("report", "m", "--json", "--missing-label", "0").stdout)["notes"]
    assert any(note.startswith("outputs.score is compared") for note in notes)
    flags = "--name", "a", "--format", "parquet", "--missing-label", "0", "--item", "item_id"
    assert logs.run("dataset", "m", *flags, "--split", "time:100").exit_code == 0
    written = pyarrow.parquet.read_table(tmp_path / "manifests/m/a/train")["label"].to_pylist()
    assert written == list(truth)


def test_calls_whose_labels_cannot_have_come_are_pointed_out(clicks):
    logs = clicks[0]
    assert "Warning" not in logs.run("evaluate", "m", "--missing-label", "0").output
    logs.commit([ranking(f"new{n}", {"a": 0.1, "b": 0.2}, time_ms=NOON + 100_000) for n in range(50)])
    assert "--until 2026-01-31T12:00:5" in logs.run("evaluate", "m", "--missing-label", "0").output


def test_a_rank_or_a_distance_orders_from_the_lowest(tmp_path):
    ids = call("a", request={"items": [5, 6, 7]}) | {"outputs": {"ranking": [7, 5, 6]}}
    logs = Labelled(tmp_path).commit([ids]).label([label("a", 1, item=7)])
    flags = "--task", "ranking", "--missing-label", "0"
    assert logs.evaluate(*flags)["groups"][0]["mrr"] == 1
    logs.commit([ids | {"id": "b", "outputs": {"ranking": [7, 5, 6], "distance": [1.5, 2.5, 3.5]}}])
    assert logs.label([label("b", 1, item=7)]).evaluate(*flags)["groups"][0]["mrr"] == 0.5


def test_a_document_that_a_reranker_left_out_counts_as_missed(tmp_path):
    request, answer, _ = FORMS["rerank"](["a", "b", "c"], [("c", 0.9), ("a", 0.2)])
    logs = Labelled(tmp_path).commit(as_messages(request, answer | {"took": 3}, True, "q"))
    logs.label([label("q", 1, item=0), label("q", 1, item=1)])
    [group] = logs.evaluate("--task", "ranking", "--missing-label", "0")["groups"]
    assert (group["mrr"], group["recall_at_k"]) == (0.5, 0.5)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--task ranking --missing-label 0 --threshold 0.5", "--threshold does nothing"),
        ("--task ranking --missing-label 0 --by price", "call by call"),
        ("--task ranking --missing-label no", "is no number"),
        ("--task ranking --missing-label 0 --output item_id", "can't order them"),
        ("--item price", "A row's request.price is '0', and a label's item is 'i"),
    ],
)
def test_flags_that_cannot_work_say_why(clicks, flags, message):
    with pytest.raises((DataError, SetupError), match=message):
        clicks[0].run("evaluate", "m", *flags.split())


def test_flags_that_do_nothing_are_refused(clicks):
    assert "--k does nothing" in clicks[0].run("evaluate", "m", "--k", "3").output
    assert "expected a label" in clicks[0].run("evaluate", "m", "--missing-label", "NULL").output
