import json
import random

import pytest

from tests.pipeline.evaluation.labelled import label
from tests.pipeline.report.weeks import Weeks

TEAMS = ["Sales", "R&D's <x>", *"abcdefgh"]


def firm(folder, right=lambda day, row: 0.79, more=lambda day, row, rng: {}, days=8, calls=700):
    """`right` gives the chance that a row's answer is right, and `more` further members of its event."""
    truth = []

    def make(day, rng):
        row = {"Team name": rng.choice(TEAMS), "age": rng.randrange(18, 80), "vip": rng.random() < 0.4}
        row |= {"user": f"u{rng.randrange(3)}", "pay": rng.lognormvariate(8, 1)}
        own = {"request": row, "outputs": {"class": rng.choice("xy")}} | more(day, row, rng)
        truth.append(own["outputs"]["class"] if rng.random() < right(day, row | own) else "z")
        return own

    weeks = Weeks(folder).fill(days, make, calls)
    return weeks.label([label(one["id"], y) for one, y in zip(weeks.events, truth, strict=True)])


@pytest.mark.parametrize("team", TEAMS[:2])
def test_a_department_is_named_and_its_rows_can_be_selected(tmp_path, team):
    weeks = firm(
        tmp_path, lambda day, row: 0.51 if day >= 4 and row["Team name"] == team else 0.79, calls=1000
    )
    (finding,) = weeks.report()["findings"]
    assert (finding["kind"], finding["date"], finding["segment"]) == (
        "accuracy",
        "2026-01-09",
        {"request.Team_name": team},
    )
    assert finding["sentence"].startswith(f'9 Jan: where Team name is "{team}" (')
    count = sum(one["request"]["Team name"] == team for one in weeks.events[4000:])
    result = weeks.run("query", f"SELECT count(*) AS n FROM m WHERE {finding['where']}", "--format", "jsonl")
    assert json.loads(result.stdout) == {"n": count}


def test_a_segment_that_was_always_weak_and_a_fall_of_all_are_no_segments(tmp_path):
    weeks = firm(tmp_path, lambda day, row: (0.6 if row["Team name"] == "Sales" else 0.9) - 0.2 * (day >= 5))
    assert [one["segment"] for one in weeks.report()["findings"]] == [None]


def test_errors_in_a_pair_of_conditions(tmp_path):
    def more(day, row, rng):
        return (
            {"http_status": 500}
            if rng.random() < (0.6 if day == 3 and row["vip"] and row["age"] >= 65 else 0.01)
            else {}
        )

    (finding,) = firm(tmp_path, more=more).report()["findings"]
    assert finding["segment"] == {"request.vip": "true", "request.age": {"from": 65}}
    assert (finding["kind"], finding["ongoing"]) == ("errors", False) and "; overall, " in finding["sentence"]


def test_latency_under_a_tag(tmp_path):
    def more(day, row, rng):
        zone = rng.choice("abcdef")
        return {
            "tags": {"zone": zone},
            "eval_duration_us": int(rng.uniform(800, 1200) * (1.7 if (zone, day // 4) == ("c", 1) else 1)),
        }

    (finding,) = firm(tmp_path, more=more, calls=200).report()["findings"]
    assert finding["segment"] == {"tags.zone": "c"} and "latency was 1.6" in finding["sentence"]


def test_a_new_version_is_held_to_the_rows_before_it(tmp_path):
    def more(day, row, rng):
        return {"model_version": "2" if day >= 5 and rng.random() < 0.1 else "1"}

    report = firm(tmp_path, lambda day, row: 0.5 if row["model_version"] == "2" else 0.85, more).report()
    (incident,) = report["incidents"]
    assert (
        report["findings"][0]["segment"] == {"model_version": "2"}
        and "version 2 first seen" in incident["sentence"]
    )


def test_two_segments_are_both_named_and_an_id_never_is(tmp_path):
    def right(day, row):
        return 0.3 if day >= 4 and row["Team name"] in ("a", "b") else 0.9

    report = firm(tmp_path / "teams", right).report()
    assert sorted(one["segment"]["request.Team_name"] for one in report["findings"] if one["segment"]) == [
        "a",
        "b",
    ]
    (incident,) = report["incidents"]
    assert ", most of all where Team name is" in incident["sentence"]
    report = firm(
        tmp_path / "users", lambda day, row: 0.4 if day >= 4 and row["user"] == "u1" else 0.9
    ).report()
    assert report["findings"] and "u1" not in json.dumps(report)


def test_a_segments_figures_are_those_of_the_rows_that_it_selects(tmp_path):
    def make(day, rng):
        request = {"age": rng.randrange(18, 70), "spend": rng.lognormvariate(4, 0.7)}
        return {"request": request, "outputs": {"price": 3 * request["spend"] + 2 * request["age"]}}

    weeks, rng = Weeks(tmp_path).fill(8, make, 500), random.Random(2)
    is_off = [at >= 2500 and one["request"]["age"] >= 55 for at, one in enumerate(weeks.events)]
    prices = [one["outputs"]["price"] for one in weeks.events]
    truth = [price * rng.lognormvariate(0.4 * off, 0.1) for price, off in zip(prices, is_off, strict=True)]
    (finding,) = weeks.label(
        [label(one["id"], y) for one, y in zip(weeks.events, truth, strict=True)]
    ).report()["findings"]
    misses = [abs(y - price) for y, price, off in zip(truth, prices, is_off, strict=True) if off]
    assert finding["segment"] == {"request.age": {"from": 55}}
    assert (
        f"({len(misses) / 1500:.0%} of rows), the mean absolute error was {sum(misses) / len(misses):.0f},"
        in finding["sentence"]
    )


def test_a_lasting_segment_does_not_hide_a_later_fall_of_all(tmp_path):
    def right(day, row):
        return 0.3 if day >= 3 and row["Team name"] == "a" else 0.7 if day == 13 else 0.9

    found = {
        (one["date"], bool(one["segment"]))
        for one in firm(tmp_path, right, days=14, calls=400).report()["findings"]
    }
    assert {("2026-01-08", True), ("2026-01-18", False)} <= found
