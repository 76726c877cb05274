import math
import random

import pytest
from sklearn.metrics import ndcg_score, roc_auc_score

from tests.pipeline.evaluation.labelled import label
from tests.pipeline.report.weeks import MONDAY, Weeks
from tests.pipeline.tables.stores import DAY


def scored(folder, days, calls=300, outputs=lambda score: {"score": score}, spread=lambda day: 3):
    """A calibrated classifier. `truth` has each call's label, which is not sent yet."""
    weeks, truth = Weeks(folder), []

    def make(day, rng):
        score = 1 / (1 + math.exp(rng.gauss(0, spread(day))))
        truth.append(int(rng.random() < score))
        return {"outputs": outputs(score)}

    weeks.fill(days, make, calls)
    return weeks, list(zip(weeks.events, truth, strict=True))


@pytest.mark.parametrize(
    "output", [lambda x: 1 / (1 + math.exp(4 - x)), lambda x: 7 * x], ids=["chance", "margin"]
)
def test_a_rare_event_does_not_hide_behind_its_accuracy(tmp_path, output):
    truth = []

    def make(day, rng):
        truth.append(rng.random() < 0.05)
        return {"outputs": {"score": output(rng.gauss(truth[-1] * (1 if day < 4 else -0.14), 1))}}

    weeks = Weeks(tmp_path).fill(7, make, 800)
    report = weeks.label([label(one["id"], y) for one, y in zip(weeks.events, truth, strict=True)]).report()
    (finding,) = report["findings"]
    assert (finding["kind"], finding["date"]) == ("accuracy", "2026-01-09") and "ROC AUC was 0.4" in finding[
        "sentence"
    ]
    scores = [one["outputs"]["score"] for one in weeks.events[:800]]
    assert report["days"][0]["roc_auc"] == pytest.approx(roc_auc_score(truth[:800], scores))


def test_a_rare_class_without_a_score_is_judged_by_its_recall(tmp_path):
    truth = []

    def make(day, rng):
        truth.append("fraud" if rng.random() < 0.02 else "fine")
        return {"outputs": {"class": truth[-1] if rng.random() < (0.8 if day < 3 else 0.4) else "fine"}}

    weeks = Weeks(tmp_path).fill(6, make, 1500)
    weeks.label([label(one["id"], y) for one, y in zip(weeks.events, truth, strict=True)])
    assert any(one.startswith('8 Jan: recall of class "fraud" was') for one in weeks.sentences())


def test_a_ranker_that_turned_random(tmp_path):
    gains, scores = [], []

    def make(day, rng):
        gains.append(rng.sample([3, 1, 0, 0, 0], 5))
        scores.append([rng.gauss(gain * (day < 3), 1) for gain in gains[-1]])
        return {
            "request": {"instances": [{"sku": f"s{n}"} for n in range(5)]},
            "outputs": {"score": scores[-1]},
        }

    weeks = Weeks(tmp_path).fill(5, make, 60)
    labels = [
        (one["id"], n, gain)
        for one, own in zip(weeks.events, gains, strict=True)
        for n, gain in enumerate(own)
    ]
    report = weeks.label([label(id, gain, item=f"s{n}") for id, n, gain in labels]).report()
    assert report["incidents"][0]["sentence"].startswith("8 Jan: NDCG fell from 0.9")
    assert report["days"][4]["ndcg"] == pytest.approx(ndcg_score(gains[-60:], scores[-60:]))
    assert weeks.report("--task", "ranking")["days"] == report["days"]


@pytest.mark.parametrize("are_dated", [True, False])
@pytest.mark.parametrize("slow", [0, 1])
def test_labels_of_one_class_that_come_late_are_no_finding(tmp_path, are_dated, slow):
    weeks, calls = scored(tmp_path, 12, 150)
    due = [(one, y, one["time_ms"] + 3 * DAY * (y == slow)) for one, y in calls]
    times = [(one, y, {"time_ms": ms} if are_dated else {}) for one, y, ms in due if ms < MONDAY + 12 * DAY]
    report = weeks.label([label(one["id"], y, **time) for one, y, time in times]).report()
    assert (
        report["findings"] == []
        and "Too early to judge, as labels are still to come: 14 Jan to 16 Jan." in report["notes"]
    )
    assert [day["accuracy"] is None for day in report["days"]] == [False] * 9 + [True] * 3
    assert all(day["estimated_accuracy"] == pytest.approx(0.83, abs=0.05) for day in report["days"][9:])
    assert 50 < report["days"][-1]["labelled"] < 100 < report["days"][-1]["rows"]


def test_clicks_that_are_still_to_come_are_no_finding(tmp_path):
    weeks, calls = scored(tmp_path, 10, 150)
    clicks = [label(one["id"], 1, time_ms=one["time_ms"] + 2 * DAY) for one, y in calls[: 8 * 150] if y]
    report = weeks.label(clicks).report("--missing-label", "0")
    assert (
        report["findings"] == [] and [day["too_early"] for day in report["days"]] == [False] * 8 + [True] * 2
    )


def test_a_fall_is_new_when_its_labels_have_come(tmp_path):
    weeks, calls = scored(tmp_path, 12, 150)
    flipped = [(one, y ^ (one["time_ms"] >= MONDAY + 8 * DAY)) for one, y in calls[: 9 * 150]]
    weeks.label([label(one["id"], y, time_ms=one["time_ms"] + 3 * DAY) for one, y in flipped])
    flags = "report", "m", "--fail-on", "accuracy", "--fail-since"
    assert [weeks.run(*flags, time).exit_code for time in ("2026-01-16", "2026-01-17")] == [1, 0]
    # The scores no longer mean what they did, and the days without labels belong to the fall.
    report = weeks.report()
    assert report["days"][-1]["estimated_accuracy"] < 0.3 and report["findings"][0]["until"].startswith(
        "2026-01-17"
    )


@pytest.mark.parametrize(
    "outputs",
    [
        lambda score: {"score": score},
        lambda score: {"probabilities": [1 - score, score]},
        lambda score: {"class": int(score >= 0.5), "confidence": max(score, 1 - score)},
    ],
    ids=["score", "list", "confidence"],
)
def test_harder_inputs_show_before_their_labels(tmp_path, outputs):
    weeks, calls = scored(tmp_path, 7, outputs=outputs, spread=lambda day: 3 if day < 5 else 1)
    report = weeks.label([label(one["id"], y) for one, y in calls[:1200]]).report()
    assert report["incidents"][0]["sentence"].startswith("10 Jan: estimated accuracy fell from 8")
    assert (
        "accuracy" not in {one["kind"] for one in report["findings"]} and "can't see" in report["notes"][-1]
    )
    last = report["days"][-1]
    assert last["accuracy"] is None and last["estimate_band"][0] < 0.675 < last["estimate_band"][1]


@pytest.mark.parametrize("outputs", [lambda score: {"score": score}, lambda score: {"class": round(score)}])
def test_an_odd_label_is_counted_apart(tmp_path, outputs):
    weeks, calls = scored(tmp_path / "store", 2, 150, outputs)
    rows = [f"{one['id']},{'maybe' if at == 7 else y}" for at, (one, y) in enumerate(calls)]
    (path := tmp_path / "labels.csv").write_text("\n".join(["id,label", *rows]))
    report = weeks.report("--labels", str(path))
    assert "labels of 299 rows" in report["notes"][0] and report["notes"][0].endswith("such a value: 1.")
    assert report["days"][0]["accuracy"] > 0.7


def test_a_range_without_labels_yet(tmp_path):
    weeks, calls = scored(tmp_path / "store", 4, 100)
    (path := tmp_path / "labels.csv").write_text(
        "\n".join(["id,label", *(f"{one['id']},{y}" for one, y in calls[:200])])
    )
    (note,) = weeks.report("--labels", str(path), "--since", "2026-01-07")["notes"]
    assert "no call in this time range has a label yet" in note


def test_a_batch_that_is_right_or_wrong_as_one_counts_once(tmp_path):
    weeks = Weeks(tmp_path).fill(
        10, lambda *_: {"request": {"instances": [1] * 40}, "outputs": {"class": ["a"] * 40}}, 12
    )
    rng = random.Random(3)
    assert weeks.label([label(one["id"], [rng.choice("aab")] * 40) for one in weeks.events]).found() == []


def test_a_rare_class_among_several(tmp_path):
    truth = []

    def make(day, rng):
        truth.append("abuse" if rng.random() < 0.02 else rng.choice("abc"))
        is_right = rng.random() < 0.85 and not (day >= 3 and truth[-1] == "abuse")
        return {"outputs": {"class": truth[-1] if is_right else rng.choice("abc")}}

    weeks = Weeks(tmp_path).fill(6, make, 600)
    weeks.label([label(one["id"], y) for one, y in zip(weeks.events, truth, strict=True)])
    assert weeks.sentences()[0].startswith('8 Jan: recall of class "abuse" was 0%, down from')


def test_the_class_that_was_served_is_judged_with_its_score(tmp_path):
    weeks, calls = scored(tmp_path, 2, outputs=lambda score: {"score": score, "flag": int(score > 0.1)})
    report = weeks.label([label(one["id"], y) for one, y in calls]).report()
    hits = [one["outputs"]["flag"] == y for one, y in calls[:300]]
    assert (
        report["days"][0]["accuracy"] == pytest.approx(sum(hits) / 300) and report["days"][0]["roc_auc"] > 0.8
    )


def test_a_probability_that_turns_into_a_percentage_is_a_fall(tmp_path):
    weeks, calls = scored(tmp_path, 3)
    later = [
        (one | {"id": f"x{n}", "time_ms": one["time_ms"] + 3 * DAY}, y) for n, (one, y) in enumerate(calls)
    ]
    weeks.commit([one | {"outputs": {"score": 100 * one["outputs"]["score"]}} for one, _ in later])
    weeks.label([label(one["id"], y) for one, y in calls + later])
    assert ("accuracy", "2026-01-08", "outputs.score") in weeks.found()


def test_labels_that_turn_into_other_words_have_stopped(tmp_path):
    weeks, calls = scored(tmp_path, 12, 60)
    values = [y if at < 6 * 60 else ["no", "yes"][y] for at, (_, y) in enumerate(calls)]
    weeks.label(
        [label(one["id"], y, time_ms=one["time_ms"]) for (one, _), y in zip(calls, values, strict=True)]
    )
    report = weeks.report()
    assert report["days"][0]["accuracy"] > 0.7 and not report["days"][-1]["too_early"]
    assert any(note.startswith("Labels have stopped: 11 Jan to 16 Jan") for note in report["notes"])


def test_labels_of_one_class_that_have_stopped_are_not_still_to_come(tmp_path):
    weeks, calls = scored(tmp_path, 12, 100)
    sent = [(one, y) for at, (one, y) in enumerate(calls) if y or at < 600]
    report = weeks.label([label(one["id"], y, time_ms=one["time_ms"]) for one, y in sent]).report()
    assert not report["findings"]
    assert "Not judged, as labels of one kind are overdue: 11 Jan to 16 Jan." in report["notes"]


def test_an_output_that_was_renamed_is_judged_as_one(tmp_path):
    def make(day, rng):
        return {"outputs": {"risk": 0.9} if day < 2 else {"score": rng.random()}}

    weeks = Weeks(tmp_path).fill(4, make, 100)
    weeks.label([label(one["id"], int(at % 9 > 0)) for at, one in enumerate(weeks.events)])
    assert ("accuracy", "2026-01-07", "outputs.score") in weeks.found()
    first, second = weeks.report("--output", "risk")["notes"]
    assert "labels of 200 rows" in first
    assert second.startswith("Not judged, as no row has outputs.risk: 7 Jan")


def test_a_fleet_shows_the_quality_since_a_fall(tmp_path):
    weeks = Weeks(tmp_path).fill(4, lambda *_: {"outputs": {"class": "a"}}, 100)
    weeks.label([label(one["id"], "ab"[at >= 200 and at % 2]) for at, one in enumerate(weeks.events)])
    assert " accuracy 50% " in weeks.run("report").stdout
