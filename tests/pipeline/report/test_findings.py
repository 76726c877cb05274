import pytest

from tests.pipeline.evaluation.labelled import label
from tests.pipeline.report.weeks import MONDAY, Weeks
from tests.pipeline.tables.stores import DAY


@pytest.fixture
def weeks(tmp_path):
    return Weeks(tmp_path / "store")


@pytest.fixture(scope="module")
def churn(tmp_path_factory):
    def make(day, rng):
        request = {
            "tenure": None if day >= 3 else rng.randrange(60),
            "age": rng.gauss(55 if day == 2 else 40, 9),
        }
        return {"request": request, "model_version": "2" if day == 4 and rng.random() < 0.25 else "1"}

    return Weeks(tmp_path_factory.mktemp("churn")).fill(5, make)


def test_findings_are_sentences_with_the_most_serious_first(churn):
    nulls, shift, version = churn.report()["findings"]
    assert nulls["sentence"] == "8 Jan: tenure was null in 100% of rows, up from 0%. It has lasted since."
    assert (nulls["kind"], nulls["date"], nulls["column"]) == ("nulls", "2026-01-08", "request.tenure")
    assert (nulls["ongoing"], shift["ongoing"], shift["until"]) == (True, False, "2026-01-08T00:00:00Z")
    assert shift["sentence"].startswith("7 Jan: age had a median of 5")
    assert version["sentence"].startswith("9 Jan: version 2 first seen, 2")
    assert nulls["sentence"] in churn.run("report", "m").stdout


@pytest.mark.parametrize(("kinds", "status"), [("errors", 0), ("errors,NULLS", 1), ("any", 1), ("null", 2)])
def test_fail_on(churn, kinds, status):
    assert churn.run("report", "m", "--fail-on", kinds).exit_code == status


def test_fail_since_passes_over_older_findings(churn):
    def status(time, *more):
        return churn.run("report", "m", "--fail-since", time, *more).exit_code

    assert status("2026-01-08T00:30", "--fail-on", "nulls") == 1
    assert status("2026-01-09T00:30", "--fail-on", "nulls") == 0
    assert status("1d") == 2


def test_a_baseline_takes_the_place_of_the_days_before(churn):
    assert ("shift", "2026-01-08", "request.age") in churn.found("--baseline", "2026-01-07")
    found = churn.found("--baseline", "2026-01-05..2026-01-07", "--since", "2026-01-09")
    assert found == [("nulls", "2026-01-09", "request.tenure"), ("version", "2026-01-09", "model_version")]
    assert churn.run("report", "m", "--baseline", "2026-01-07..2026-01-05").exit_code == 2


def test_a_model_that_fell_silent(churn):
    silence = "10 Jan: no calls, down from a usual 300. It has lasted since."
    assert silence in churn.sentences("--until", "2026-01-13")
    assert churn.sentences("--baseline", "2026-01-05..2026-01-10", "--until", "2026-01-13") == [silence]


def test_figures_are_weighted(tmp_path):
    def make(day, rng):
        return {"http_status": 500, "error": "down"} if rng.random() < (0.1 if day == 2 else 0.01) else {}

    weeks = Weeks(tmp_path, models={"m": {"layout": "envelope", "sample_pct": 20}}).fill(3, make, 3000)
    report = weeks.report()
    assert report["rows"] < 2500 and report["calls"] == pytest.approx(9000, rel=0.06)
    (finding,) = report["findings"]
    assert finding["kind"] == "errors" and 8 <= float(finding["sentence"][7:].split("%")[0]) <= 12


def test_failures_are_told_with_what_they_share(weeks):
    def make(day, rng):
        if day == 1 and rng.random() < 0.2:
            return {"request": {"age": None, "x": 1}, "http_status": 422, "error": "secret"}
        return {"request": {"age": 40, "x": 1}}

    (sentence,) = weeks.fill(2, make).sentences()
    assert sentence.endswith("of calls failed, up from 0%; most of them had status 422 and lacked age.")


def test_a_single_day_goes_by_the_hour(weeks):
    weeks.fill(6, lambda hour, rng: {"eval_duration_us": 9000 if hour == 4 else 1000}, 100, DAY // 24)
    assert weeks.sentences() == ["5 Jan 04:00: the median call took 9 ms, up from 1 ms."]


def test_weekends_and_an_unfinished_day_are_no_news(weeks):
    def make(day, rng):
        request = {"spend": rng.gauss(80 if day % 7 > 4 else 50, 10), "weekday": day % 7, "day": f"d{day}"}
        return {"request": request}

    weeks.fill(16, make, [100 if day % 7 > 4 else 300 for day in range(16)])
    weeks.commit([one | {"time_ms": one["time_ms"] + 16 * DAY} for one in weeks.events[:30]])
    assert weeks.found() == []


@pytest.mark.slow
def test_a_second_step_and_a_return_are_told_apart(weeks):
    levels = [0, 0, 0, 1, 1, 1, 9, 9, 0, 0]
    weeks.fill(10, lambda day, rng: {"request": {"x": rng.gauss(levels[day], 1)}})
    assert sorted(weeks.found()) == [("shift", f"2026-01-{day:02}", "request.x") for day in (8, 11)]


def test_the_loss_of_a_gain_is_a_finding(weeks):
    def make(day, rng):
        if 0 < day < 4:
            return {"request": {"coupon": 1}, "outputs": {"class": "a"}, "eval_duration_us": 1000}
        own = {"outputs": {"class": rng.choice("ab")}, "eval_duration_us": 5000}
        return own | ({"http_status": 500} if rng.random() < 0.3 else {})

    weeks.fill(5, make, 100).label([label(one["id"], "a") for one in weeks.events])
    last = {(kind, column) for kind, date, column in weeks.found() if date == "2026-01-09"}
    assert {kind for kind, _ in last} >= {"accuracy", "errors", "latency"}
    assert ("nulls", "request.coupon") in last


def test_what_a_median_or_the_whole_column_would_hide(weeks):
    def make(day, rng):
        city = rng.choice("ab") if day < 1 else f"c{rng.random()}"
        request = {"city": city, "swing": rng.gauss([0, 5, -5][day], 1)}
        return {"request": request, "outputs": {"score": rng.random() if day < 2 else 0.5}}

    report = weeks.fill(3, make, [100, 100, 400]).report("--fail-on", "latency")
    sentences = [one["sentence"] for one in report["findings"]]
    assert "7 Jan: outputs.score was 0.5 in 100% of rows, up from 0%." in sentences
    assert any(one.startswith("6 Jan: city was") for one in sentences)
    assert [one["ongoing"] for one in report["findings"] if one["column"] == "request.swing"] == [True, False]
    assert report["notes"] == ["--fail-on latency does nothing without eval_duration_us."]


def test_rescued_values_are_a_change_of_type_and_not_nulls(weeks):
    weeks.fill(3, lambda day, rng: {"request": {"Zip code": "secret" if day == 2 else rng.randrange(99)}})
    assert weeks.sentences() == ["7 Jan: Zip code was text, not a number, in 100% of rows, up from 0%."]


def test_categories_come_and_go(weeks):
    def make(day, rng):
        plans, places = "ab" + "c" * (day > 1), "xy" + "z" * (day < 3)
        return {"request": {"plan": rng.choice(plans), "place": rng.choice(places)}}

    assert sorted(weeks.fill(4, make).found()) == [
        ("category", "2026-01-07", "request.plan"),
        ("category", "2026-01-08", "request.place"),
    ]


def test_vectors_text_and_ids(weeks):
    def make(day, rng):
        request = {
            "short": [rng.random(), rng.random() + (day == 2)],
            "long": [rng.gauss(0, 1 + (day == 3)) for _ in range(70)],
            "review": " ".join(str(rng.random()) for _ in range(rng.randrange(3, 9) + 9 * (day == 1))),
            "order_id": day * 1000 + rng.randrange(1000),
            "trace": f"{day}{rng.random()}",
        }
        return {"request": request}

    found = {(date, column) for _, date, column in weeks.fill(4, make, 150).found()}
    assert found == {
        ("2026-01-06", "request.review"),
        ("2026-01-07", "request.short[1]"),
        ("2026-01-08", "request.long"),
    }


def test_what_is_not_checked_is_said(weeks):
    def make(day, rng):
        request = {"user": day, "months_as_customer": rng.gauss(20 + 30 * day, 5), "tiny": 1e-320 * (day + 1)}
        return {"request": request} | ({"http_status": 500} if rng.random() < 0.6 else {})

    report = weeks.fill(2, make).report()
    assert {one["column"] for one in report["findings"]} == {"request.months_as_customer", "request.tiny"}
    assert all("median of" in one["sentence"] and "nan" not in one["sentence"] for one in report["findings"])
    assert "of calls failed" in report["notes"][0] and report["notes"][1].endswith("type: user.")


def test_a_value_that_a_batch_repeats_counts_once(weeks):
    def make(day, rng):
        user = rng.gauss(0, 1)
        rows = [{"user_score": user, "price": rng.gauss(day == 4, 1)} for _ in range(50)]
        return {"request": {"instances": rows}, "outputs": {"predictions": [1] * 50}}

    assert weeks.fill(5, make, 12).found() == [("shift", "2026-01-09", "request.price")]


def test_accuracy_is_of_the_output_that_fits_the_labels(weeks):
    weeks.fill(3, lambda day, rng: {"outputs": {"took": rng.randrange(900), "class": rng.choice("ab")}})
    truth = {one["id"]: "a" if one["id"] > "2" else one["outputs"]["class"] for one in weeks.events}
    weeks.label([label(id, value) for id, value in truth.items()])
    (finding,) = weeks.report()["findings"]
    _, _, last = weeks.evaluate("--output", "class", "--by", "date")["groups"]
    assert finding["sentence"] == f"7 Jan: accuracy was {last['accuracy']:.0%}, down from 100%."
    assert finding["column"] == "outputs.class"


def test_a_file_of_numbers_as_labels(weeks, tmp_path):
    weeks.fill(3, lambda day, rng: {"outputs": {"price": rng.uniform(10, 99)}})
    rows = [f"{one['id']},{one['outputs']['price'] + (5 if one['id'] > '2' else 1)}" for one in weeks.events]
    (tmp_path / "labels.csv").write_text("\n".join(["id,label", *rows]))
    found = weeks.sentences("--labels", str(tmp_path / "labels.csv"))
    assert found == ["7 Jan: the mean absolute error was 5, up from 1."]


def test_a_call_with_a_wrong_clock(weeks):
    weeks.fill(2, lambda day, rng: {})
    weeks.commit([weeks.events[0] | {"time_ms": MONDAY - 3000 * DAY}])
    assert {kind for kind, _, _ in weeks.found()} <= {"volume"}


def test_values_that_are_alike_within_a_batch_count_for_less(weeks):
    def make(day, rng):
        user = rng.gauss(0, 1)
        return {
            "request": {"instances": [{"fit": rng.gauss(user, 1)} for _ in range(50)]},
            "outputs": {"y": [1] * 50},
        }

    assert weeks.fill(10, make, 12).found() == []
