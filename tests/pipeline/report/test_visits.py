import pytest

from tests.pipeline.evaluation.labelled import label
from tests.pipeline.report.weeks import Weeks


def visited(folder, who, older=lambda day: 0, right=lambda day, region: 0.8):
    """Each visit has about five calls with the same customer and outcome. `who` gives its other fields."""
    truth, visit = [], {}

    def make(day, rng):
        if not visit or rng.random() < 0.2:
            region = rng.choice(["eu", "us", "apac"])
            request = {"age": rng.gauss(40 + older(day), 10), "spend": rng.random(), "region": region}
            visit.update(request=request, user=len(truth), label=int(rng.random() < right(day, region)))
            visit.update(eval_duration_us=int(rng.lognormvariate(8, 1)))
            visit.update(http_status=422 if rng.random() < 0.03 else 200)
        truth.append(visit["label"])
        own = {"request": visit["request"] | who(visit["user"], rng), "outputs": {"class": 1}}
        return own | {name: visit[name] for name in ("eval_duration_us", "http_status")}

    weeks = Weeks(folder).fill(6, make, 900)
    return weeks.label([label(one["id"], y) for one, y in zip(weeks.events, truth, strict=True)])


def by_id(user, rng):
    return {"user_id": f"u{user}", "seconds": rng.random()}


@pytest.mark.parametrize("who", [by_id, lambda *_: {}], ids=["an id", "the same request"])
def test_steady_visits_are_no_finding(tmp_path, who):
    assert visited(tmp_path, who).sentences() == []


def test_a_change_still_shows_among_visits(tmp_path):
    weeks = visited(
        tmp_path,
        by_id,
        lambda day: 10 * (day >= 3),
        lambda day, region: 0.8 - 0.6 * (day >= 3 and region == "eu"),
    )
    found = [(one["column"], one["date"], one["segment"]) for one in weeks.report()["findings"]]
    assert found == [
        ("outputs.class", "2026-01-08", {"request.region": "eu"}),
        ("request.age", "2026-01-08", None),
    ]


def test_steady_callers_are_no_visits(tmp_path):
    """Each of 120 shops sends a few calls every day, so a slight change in all of them is clear."""

    def make(day, rng):
        shop = rng.randrange(120)
        return {"request": {"shop_id": shop, "size": shop + 20 * (day == 4)}}

    assert Weeks(tmp_path).fill(5, make, 900).found() == [("shift", "2026-01-09", "request.size")]
