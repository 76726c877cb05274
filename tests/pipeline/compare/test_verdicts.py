"""The figures and the verdict, for predictions from a file."""

import json

import numpy as np
import pytest
from scipy.special import softmax

from benchmarks.verdicts import CASES, coverage, verdicts
from inferlog.pipeline.compare.estimates import Paired, mean, of_classes, roc_auc, root_mean_square
from inferlog.pipeline.compare.segments import CUTS, worst_segments
from inferlog.pipeline.report.profiles import Feature
from inferlog.pipeline.report.segments.sample import Column
from tests.pipeline import rankers
from tests.pipeline.compare.models import Compared, Customers, predictions, write_csv
from tests.pipeline.evaluation.labelled import call, label
from tests.pipeline.tables.stores import NOON, event


@pytest.fixture(scope="module")
def people():
    return Customers(2000)


@pytest.fixture(scope="module")
def current(people):
    return people.scores(2)


@pytest.fixture(scope="module")
def logs(tmp_path_factory, people, current):
    return people.store(tmp_path_factory.mktemp("store"), current)


def test_a_model_that_is_better_as_a_whole_and_broken_for_one_team_is_worse(logs, people, tmp_path):
    good = people.scores(0)
    broken = [
        people.random.random() if team == "Sales" else y for y, team in zip(good, people.teams, strict=True)
    ]
    found = logs.compare(*predictions(tmp_path, broken))
    assert found["metrics"]["roc_auc"]["low"] > 0 and found["verdict"] == "worse"
    [segment] = [one for one in found["segments"] if one["worse"]]
    assert segment["segment"] == {"request.team": "Sales"} and 'team is "Sales"' in found["sentence"]
    assert logs.sql(f"SELECT count(*) FROM m WHERE {segment['where']}") == [(segment["rows"],)]
    others = logs.compare(*predictions(tmp_path, broken), "--where", f"NOT {segment['where']}")
    assert (others["verdict"], others["calls"]) == ("better", 2000 - segment["rows"])


def test_too_little_evidence_is_unknown_and_never_the_same(logs, people, current, tmp_path):
    assert logs.compare(*predictions(tmp_path, current[:25]))["verdict"] == "unknown"
    assert logs.compare(*predictions(tmp_path, current[:400]))["verdict"] == "same"
    equal = predictions(tmp_path, people.scores(2))
    assert logs.compare(*equal)["verdict"] == "unknown"
    assert logs.compare(*equal, "--tolerance", 0.08)["verdict"] == "same"


def test_scores_that_rank_as_before_but_claim_too_much_are_worse(logs, current, tmp_path):
    sure = predictions(tmp_path, [y**3 / (y**3 + (1 - y) ** 3) for y in current])
    found = logs.compare(*sure)
    assert (found["verdict"], found["agreement"]) == ("worse", 1) and "log loss" in found["sentence"]


def test_a_prediction_that_is_empty_or_no_probability_is_a_failed_call(logs, people, tmp_path):
    found = logs.compare(*predictions(tmp_path, ["", "inf", -1, *people.scores(0)[3:]]))
    assert found["failures"] == {"no usable output": 2, "a value far out of range": 1}
    assert (found["verdict"], found["labelled"]) == ("worse", 1997)


def test_one_huge_amount_does_not_hide_in_the_interval_that_it_widens(tmp_path):
    logs = (
        Compared(tmp_path / "store").commit(call(f"c{n}", n + 0.5) for n in range(50)).label_each(range(50))
    )
    found = logs.compare(*predictions(tmp_path, [1e6, *(n + 0.25 for n in range(1, 50))]))
    assert (found["verdict"], found["failed"], found["metrics"]["mae"]["candidate"]) == ("worse", 1, 0.25)


def test_labels_say_nothing_for_calls_on_which_the_models_are_much_further_apart(tmp_path, people, current):
    logs = people.store(tmp_path, current, is_labelled=False).label_each(people.labels[:1000])
    found = logs.replay(
        lambda request: {"y": abs(current[n := request.json["n"]] - (n >= 1000))}, "--limit", 500
    )
    assert (found["verdict"], found["labelled"]) == ("unknown", 450) and "have no label" in found["sentence"]


def test_a_rare_class_that_is_never_found_again_is_worse_and_a_retired_version_is_not_current(tmp_path):
    truth = ["abuse" if n % 40 == 0 else "ab"[n % 2] for n in range(1600)]
    old = [one if n % 3 or one == "abuse" else "b" for n, one in enumerate(truth)]
    events = (call(f"c{n}", y, time_ms=NOON + n, model_version=1 + (n >= 200)) for n, y in enumerate(old))
    logs = Compared(tmp_path / "store").commit(events).label_each(truth)
    found = logs.compare(*predictions(tmp_path, [one[0] for one in truth]), "--metric", "accuracy")
    assert found["metrics"]["accuracy"]["low"] > 0 and found["left_out"] == {"other_version": 200}
    assert found["verdict"] == "worse" and found["segments"][0]["where"] == "label = 'abuse'"


def test_a_small_loss_in_one_half_for_a_gain_in_the_other_is_no_worse_segment():
    random = np.random.default_rng(0)
    halves = Column.of_numbers(Feature("x", "number", "x"), np.arange(4000.0) % 2, CUTS)
    misses = random.exponential(size=4000)

    def is_worse(change):
        sides = mean(misses, True), mean(misses * (1 + np.where(halves.codes, change, -change)), True)
        paired = Paired(np.ones(4000), np.arange(4000), {"mae": sides})
        return worst_segments([halves], paired, ["mae"], 0.01, 0.01)[0].is_worse

    assert (is_worse(0.1), is_worse(0.2)) == (False, True)


def answers(kind, random, truth):
    noise = random.normal(size=(len(truth), 3))
    return {
        "score": 1 / (1 + np.exp(1 - 2 * (truth > 0) - noise[:, 0])).round(1),
        "scores": softmax(np.eye(3)[truth] + noise, 1),
        "class": (np.eye(3)[truth] + noise).argmax(1),
        "amount": truth + noise[:, 0],
    }[kind].tolist()


@pytest.mark.parametrize("kind", ["score", "scores", "class", "amount"])
def test_each_metric_is_that_of_evaluate_with_its_weights(tmp_path, kind):
    random = np.random.default_rng(0)
    truth = random.integers(0, 3, 300)
    labels = {"score": (truth > 0) * 1, "amount": truth + 0.5}.get(kind, truth).tolist()
    sides = {name: answers(kind, random, truth) for name in ("current", "candidate")}
    stores = {
        name: Compared(tmp_path / name)
        .commit(call(f"c{n}", y, sample_pct=10 if n % 3 else 100) for n, y in enumerate(values))
        .label_each(labels)
        for name, values in sides.items()
    }
    expected = {name: one.evaluate()["groups"][0] for name, one in stores.items()}
    found = stores["current"].compare(*predictions(tmp_path, sides["candidate"], "another name"))["metrics"]
    for name, figures in expected.items():
        assert {"rows": 300} | {metric: one[name] for metric, one in found.items()} == pytest.approx(figures)
    assert all(one["low"] < one["difference"] < one["high"] for one in found.values())


def test_a_ranker_is_judged_call_by_call_as_evaluate_does(tmp_path):
    random, items = np.random.default_rng(0), list("abcde")
    clicked = random.choice(items, 120).tolist()

    def ranked(noise):
        scores = ((one == item) + noise * random.normal() for one in clicked for item in items)
        return [
            sorted(((item, next(scores)) for item in items), key=lambda one: -one[1])[:4] for _ in clicked
        ]

    def store(name, bests):
        logs = Compared(tmp_path / name).capture(rankers.FORMS["items"](items, best)[:2] for best in bests)
        return logs.label([label(f"c{n}", 1, item=one) for n, one in enumerate(clicked)])

    flags, new = ["--task", "ranking", "--missing-label", "0", "-k", "3"], ranked(0.3)
    logs = store("current", ranked(2))
    rows = [(f"c{n}", item, score) for n, best in enumerate(new) for item, score in best]
    found = logs.compare(
        "--predictions", write_csv(tmp_path / "p.csv", [("id", "item_id", "score"), *rows]), *flags
    )
    assert (found["verdict"], found["failed"], found["rows"]) == ("better", 0, 600)
    for side, one in (("current", logs), ("candidate", store("candidate", new))):
        [figures] = one.evaluate(*flags)["groups"]
        assert {name: own[side] for name, own in found["metrics"].items()} == pytest.approx(
            {name: figures[name] for name in ("ndcg", "mrr", "recall_at_k", "roc_auc")}
        )


def test_the_rows_of_a_call_and_its_retries_are_one_piece_of_evidence(tmp_path):
    random = np.random.default_rng(0)
    old, new = (random.integers(0, 2, 60).tolist() for _ in range(2))
    labels, widths = [label(f"c{n}", n % 2) for n in range(60)], []
    for name, size, retries in (("single", 1, 1), ("copied", 10, 3)):
        events = [
            event({"instances": [{"x": n}] * size}, {"y": [y] * size}, id=f"c{n}", time_ms=2 * 10**12 + retry)
            for n, y in enumerate(old)
            for retry in range(retries)
        ]
        logs = Compared(tmp_path / name).commit(events)
        logs.label([one | {"row": row} for one in labels for row in range(size)])
        path = tmp_path / "p.jsonl"
        path.write_text(
            "".join(
                json.dumps({"id": f"c{n}", "row": row, "y": y}) + "\n"
                for n, y in enumerate(new)
                for row in range(size)
            )
        )
        found = logs.compare("--predictions", path)
        assert found["rows"] == 60 * size * retries
        widths.append(found["metrics"]["accuracy"]["high"] - found["metrics"]["accuracy"]["low"])
    assert widths[1] == pytest.approx(widths[0], rel=0.01)


@pytest.mark.parametrize("name", ["mean", "rmse", "precision", "recall", "f1", "f1 of one", "roc_auc"])
def test_a_rows_influence_is_what_its_weight_does_to_the_metric(name):
    random = np.random.default_rng(0)
    weights, values, (truth, predicted) = (
        random.random(40) + 1,
        random.random(40).round(1),
        random.integers(0, 3, (2, 40)),
    )
    metric = {
        "mean": mean(values),
        "rmse": root_mean_square(values),
        "f1 of one": of_classes("f1", truth, predicted, 2),
        "roc_auc": roc_auc(lambda: [(truth == 0, values), (truth == 1, -values)]),
    }.get(name) or of_classes(name, truth, predicted, None)
    found = metric(slice(None), weights)
    nudged = [metric(slice(None), weights * (1 + 1e-6 * one)).value for one in np.eye(40)]
    assert (np.array(nudged) - found.value) / 1e-6 == pytest.approx(found.influence, abs=1e-6)


def test_a_handful_of_calls_decides_nothing():
    def difference(count):
        sides = mean(np.ones(count)), mean(np.zeros(count))
        return Paired(np.ones(count), np.arange(count), {"accuracy": sides}).difference("accuracy")

    assert [difference(count).side(0.01, 0.025) for count in (1, 9, 10)] == [0, 0, -1]


@pytest.mark.parametrize("name", ["scores, 100 batches of 20", "scores, sampled at 10% but for hard calls"])
def test_a_short_simulation_of_the_intervals(name):
    """`python -m benchmarks.verdicts` has more cases, and ten times the trials."""
    assert all(0.9 <= share <= 0.995 for share in coverage(CASES[name], 200, 300_000).values())


def test_a_short_simulation_of_the_verdicts():
    case = CASES["scores, 0.3% of calls fail"]._replace(calls=400)
    assert verdicts(case, 120, 1)["worse"] <= 0.05 * 120
    assert verdicts(case, 10, 2.5) == {"worse": 10}


def test_a_model_that_never_flags_anything_is_not_better_and_a_shadow_is_not_current(tmp_path):
    truth = [int(n % 100 == 0) for n in range(1000)]
    flags = [int(n % 200 == 0 or n % 20 == 1) for n in range(1000)]
    events = [
        event(
            {"x": n},
            {"fraud": y, "currency": "EUR", "tookMs": n},
            id=f"c{n}",
            model_version=version,
            time_ms=NOON + n,
        )
        for n, flag in enumerate(flags)
        for version, y in (("old", flag), ("a shadow", 1))
        if n or version == "old"
    ]
    logs = Compared(tmp_path / "store").commit(events).label_each(truth)
    found = logs.compare(*predictions(tmp_path, [0] * 1000, "fraud"))
    assert found["metrics"]["accuracy"]["current"] == 0.945 and found["metrics"]["accuracy"]["low"] > 0
    assert found["verdict"] == "unknown" and "every call the same answer" in found["sentence"]
