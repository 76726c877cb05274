"""From the list of models to a finding, its calls, and one of them."""

import json
import re
import shlex
import threading
from collections import Counter

import pyarrow.parquet
import pytest
from typer.testing import CliRunner

from inferlog.pipeline.cli.main import app
from inferlog.pipeline.ui import calls, models
from tests.llm.calls import CASES, case_records
from tests.pipeline.evaluation.labelled import Labelled, call, label
from tests.pipeline.report.weeks import MONDAY, Weeks
from tests.pipeline.tables.stores import DAY, NOON, event
from tests.pipeline.ui.site import served


@pytest.fixture(scope="module")
def churn(tmp_path_factory):
    """On the fourth day, nearly all that a report can find happens at once."""
    labels = []

    def make(day, rng):
        is_late, team = day > 2, rng.choice(["R&D's", "Sales", "Care"])
        request = {
            "team": team,
            "plan": rng.choice(["free", "gold", "trial" if is_late else "free"]),
            "age": "old" if is_late and rng.random() < 0.1 else rng.randrange(18, 80),
            "zip code": None if is_late and rng.random() < 0.4 else rng.randrange(5),
            "shape": [rng.random(), None if is_late and rng.random() < 0.5 else rng.random()],
        }
        truth = rng.randrange(2)
        labels.append("maybe" if rng.random() < 0.02 else truth)
        is_right = rng.random() < (0.3 if is_late and team == "R&D's" else 0.95)
        failure = {"http_status": 500} if is_late and rng.random() < 0.15 else {}
        version = rng.choice("12") if is_late else "1"
        outputs = {"risk": 0.8 if truth == is_right else 0.2}
        return {
            "request": request,
            "outputs": outputs,
            "model_version": version,
            "eval_duration_us": 900,
        } | failure

    weeks = Weeks(tmp_path_factory.mktemp("churn")).fill(5, make)
    weeks.truth = {one["id"]: value for one, value in zip(weeks.events, labels, strict=True)}
    weeks.label([label(id, value) for id, value in weeks.truth.items()])
    steady = [event({"x": 1}, model="a/../calm", time_ms=MONDAY + n * DAY // 30) for n in range(150)]
    weeks.commit([*steady, {"model": "a/../calm", "time_ms": MONDAY, "request": {}, "batch_size": "x"}], 1)
    with served(weeks) as weeks.site:
        yield weeks


def wrong_ids(churn):
    return {
        one["id"]
        for one in churn.events
        if "http_status" not in one and churn.truth[one["id"]] == (one["outputs"]["risk"] < 0.5)
    }


def test_the_worst_model_comes_first_with_its_figures(churn):
    page = churn.site.get("/")
    assert re.search(
        r"m incident calls 1,500 failed \d.*% median latency 900 µs accuracy since 8 Jan \d\d%", page.text
    )
    assert re.search(r"m incident.*a/../calm ok calls 150", page.text)
    assert "last call, UTC 2026-01-09 23:55" in page.text and "a/../calm : 1 event rejected" in page.text
    cards = json.loads(re.search(r'<script id="data".*?>(.*?)</script>', page.html)[1])["cards"]
    assert [card["charts"][0]["series"][0][1] for card in cards] == [[300] * 5, [30] * 5]
    assert "a/../calm" in churn.site.get(page.links("Report")[1]).text


def test_each_finding_leads_to_its_calls(churn):
    page, findings = churn.site.get("/model", model="m"), churn.report()["findings"]
    assert {"accuracy", "errors", "nulls", "type", "category", "version"} <= {one["kind"] for one in findings}
    assert any(one["segment"] for one in findings)
    urls = {url: {row["id"] for row in churn.site.csv(url)} for url in set(page.links("Show the calls"))}
    for finding in findings:
        ids = {id for (id,) in churn.sql(f"SELECT id FROM m WHERE {finding['where']}")}
        assert (ids & wrong_ids(churn) if finding["kind"] == "accuracy" else ids) in urls.values(), finding


def test_a_reports_range_can_be_changed(churn):
    assert "5 Jan to 7 Jan" in (text := churn.site.get("/model", model="m", until="2026-01-08").text)
    assert "No change was found" in text
    assert "no calls in this time range" in churn.site.get("/model", model="m", since="2026-03-01").text


def test_the_pages_have_every_row_once_in_both_directions(churn):
    page, seen = churn.site.calls(until="2026-01-05 10:00"), []
    while True:
        seen.append(page.ids)
        if not page.links("Older"):
            break
        page = churn.site.get(*page.links("Older"))
    assert [id for ids in seen for id in ids] == [f"0-{n}" for n in reversed(range(125))]
    assert "125 rows" in churn.site.get(*page.links("Count all")).text
    for ids in reversed(seen[:-1]):
        page = churn.site.get(*page.links("Newer"))
        assert page.ids == ids
    assert not page.links("Newer")


FILTERS = {
    "version=2&failed=no": lambda one, _: one["model_version"] == "2" and "http_status" not in one,
    "failed=yes": lambda one, _: "http_status" in one,
    "label=true&since=2026-01-09": lambda one, truth: (
        truth == 1 and one["id"][0] == "4" and "http_status" not in one
    ),
    "answers=unlabelled": lambda one, _: "http_status" in one,
    "id=2-7": lambda one, _: one["id"] == "2-7",
    "field=age&op=is&value=old&field=age&op=is&value=30.0": lambda one, _: (
        one["request"]["age"] in ("old", 30)
    ),
    "field=Zip code&op=not&value=1": lambda one, _: one["request"]["zip code"] != 1,
    "field=team&op=contains&value=d's": lambda one, _: one["request"]["team"] == "R&D's",
    "field=request.shape[0]&op=below&value=0.1": lambda one, _: one["request"]["shape"][0] < 0.1,
    "field=shape&op=above&value=0.99": lambda one, _: max(filter(None, one["request"]["shape"])) > 0.99,
    "field=request&op=misfit&value=": lambda one, _: one["request"]["age"] == "old",
    "field=age&op=null&value=": lambda one, _: False,
}


@pytest.mark.parametrize("query", FILTERS)
def test_a_filter(churn, query):
    expected = [one["id"] for one in reversed(churn.events) if FILTERS[query](one, churn.truth[one["id"]])]
    assert churn.site.get(url := f"/calls?model=m&{query}").ids == expected[:50]
    assert [row["id"] for row in churn.site.csv(url)] == expected


def test_the_commands_take_the_same_rows(churn, tmp_path):
    page = churn.site.calls(answers="wrong", since="2026-01-08", field="team", op="is", value="R&D's")
    ids = {one["id"] for one in churn.events if one["request"]["team"] == "R&D's" and one["id"] > "3"}
    ids &= wrong_ids(churn)
    dataset, compare = (shlex.split(line)[1:] for line in page.commands)
    made = CliRunner().invoke(app, [*dataset, "--format", "parquet", "--split", "time:100"])
    assert set(pyarrow.parquet.read_table(made.stdout.strip())["id"].to_pylist()) == ids
    (path := tmp_path / "new.csv").write_text("id,risk\n" + "".join(f"{id},0.5\n" for id in churn.truth))
    at = compare.index("--candidate")
    compare[at : at + 2] = "--predictions", str(path), "--json"
    result = json.loads(CliRunner().invoke(app, compare).stdout)
    assert result["calls"] + sum(result["left_out"].values()) == len(ids)


def test_a_number_that_fits_no_column_is_compared_too(tmp_path):
    logs = Labelled(tmp_path).commit([call(n, request={"x": x}) for n, x in enumerate([1, 7, 2**70, "many"])])
    with served(logs) as site:
        assert site.calls(field="x", op="above", value=5).ids == ["2", "1"]


def test_a_mistake_in_the_address_is_named(churn):
    for query, words in {
        "faild=yes": "no parameter 'faild'",
        "failed=perhaps": "`failed`",
        "since=yesterday": "Write a time as",
        "since=2026-02-01&until=2026-01-01": "ends before it begins",
        "field=colour&op=is&value=red": "no field 'colour'",
        "field=age&op=from&value=old": "with a number",
        "field=age": "needs an op",
        "older=[1]": "damaged",
        "version=1&version=2": "twice",
    }.items():
        page = churn.site.get(f"/calls?model=m&{query}")
        assert page.status == 400 and words.strip("`") in page.text, query
    assert churn.site.calls(model="M").status == churn.site.get("/model", model="M").status == 404
    assert "No output of this model is compared" in churn.site.calls(model="a/../calm", answers="wrong").text


def test_a_download_past_the_limit_is_refused(churn, monkeypatch):
    monkeypatch.setattr(calls, "MAX_CSV_ROWS", 100)
    for query in ({}, {"label": 1}):
        assert "at most 100 rows" in churn.site.get("/calls.csv", model="m", **query).text


def test_a_batch_with_its_labels_and_a_reused_id(tmp_path):
    batch = event({"x": list(range(60))}, {"y": [0] * 60}, id="b", batch_size=60)
    clashing = [call("twice", request={"x": n}, time_ms=NOON + n) for n in (1, 2)]
    logs = Labelled(tmp_path).commit([batch, *clashing, call("b", model="other")])
    with served(logs.label([label("b", "kept", row=55), label("twice", 1)])) as site:
        first = site.get(site.get("/find", id="b").links("<bdi>m</bdi>")[0])
        assert "Row 49 of a batch of 60 No label Request x 49" in first.text
        assert "Row 55 of a batch of 60 Label: kept Request x 55" in site.get(*first.links("More rows")).text
        found = site.calls(field="x", op="is", value=55).links("<bdi>b</bdi>")
        assert (
            found[0].endswith("#row-55") and "UTC Show the rows as a table Row 50 of" in site.get(*found).text
        )
        assert (both := site.get("/find", id=" twice ")).ids == ["twice", "twice"]
        assert re.search(
            "No label.*Labels that were sent.*ambiguous", site.get(both.links("<bdi>twice</bdi>")[0]).text
        )
        assert "sampled out" in site.get("/find", id="absent").text


def test_every_providers_chat_reads_as_a_conversation(tmp_path):
    logs = Labelled(tmp_path, prices={"*": {"input": 1, "output": 2}}).commit(case_records())
    rows = logs.sql(
        "SELECT id, messages, outputs.content, outputs.tool_calls, cost FROM m WHERE messages NOTNULL"
    )
    seen = Counter()
    with served(logs) as site:
        assert set(site.calls().ids) == set(CASES)
        for id, messages, answer, tool_calls, cost in rows:
            page = site.get("/call", model="m", id=id, time=NOON)
            roles = re.findall(r'<li class="(\w+)">', page.html)
            assert roles[: len(messages)] == [one["role"] for one in messages]
            for text in filter(None, [answer, *(one["text"] for one in messages)]):
                assert " ".join(text.split()) in page.text
            assert all(f"Calls the tool {one['function']['name']}" in page.text for one in tool_calls or ())
            assert bool(re.search(r"prompt tokens.*\$[\d.]+ cost", page.text)) == (cost is not None)
            seen.update(
                [*roles, *["picture"] * ('<img src="data:image/' in page.html), *["cost"] * bool(cost)]
            )
    assert {"system", "user", "assistant", "tool", "answer", "reasoning", "cost"} <= seen.keys()


def test_a_new_system_prompt_leads_to_its_calls(tmp_path):
    def make(day, rng):
        system = "Be brief." if day < 2 or rng.random() < 0.5 else "Be kind."
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hi"}]
        return {"request": {"messages": messages}, "outputs": {"content": "Hello", "finish_reason": "stop"}}

    weeks = Weeks(tmp_path).fill(3, make, 40)
    with served(weeks) as site:
        (url,) = set(site.get("/model", model="m").links("Show the calls"))
        page = site.get(url)
    assert set(page.ids) == {one["id"] for one in weeks.events if "kind" in str(one)}
    assert "--format chat" in page.commands[0]


def test_it_says_when_it_is_busy_and_shows_new_calls(tmp_path, monkeypatch):
    logs, may_go_on, make_report = Labelled(tmp_path).commit([call(1)]), threading.Event(), models.make_report
    monkeypatch.setattr(models, "PATIENCE", 0.05)
    monkeypatch.setattr(models, "make_report", lambda *a, **k: may_go_on.wait(60) and make_report(*a, **k))
    with served(logs) as site:
        assert "Working… 1 of 1 report" in site.once("/").text
        assert site.once("/model", model="m").status == 202 and site.calls().ids == ["1"]
        may_go_on.set()
        assert "calls 1 failed" in site.get("/").text
        may_go_on.clear()
        logs.commit([call(2)])
        assert site.calls().ids == ["2", "1"] and "may be out of date" in site.get("/").text
        may_go_on.set()


def test_batches_under_a_name_of_their_own_are_warned_of(tmp_path):
    def batches(answers):
        requests = ({"tickets": [{"x": at} for at in range(n)]} for n in (1, 2, 3))
        return [call(n, [0] * answers(n), one) for n, one in enumerate(requests, 1)]

    logs = (
        Labelled(tmp_path / "batches").commit(batches(lambda n: n)).label([label(2, 0, row=1), label(1, 0)])
    )
    with served(logs) as site:
        assert "rows_from = 'tickets'" in site.get("/").text
    assert "rows_from" in logs.run("evaluate", "m").output
    orders = Labelled(tmp_path / "orders").commit(batches(lambda n: 2))
    assert "rows_from" not in orders.run("report", "m").output


def test_the_url_alone_says_which_answers_are_wrong(tmp_path):
    """Over all days the output `a` fits the labels best, and on the last day `b` does."""

    def make(day, rng):
        return {"outputs": {"a": int(rng.random() < (0.95, 0.95, 0.5)[day]), "b": int(rng.random() < 0.7)}}

    weeks = Weeks(tmp_path).fill(3, make, 150)
    with served(weeks.label([label(one["id"], 1) for one in weeks.events])) as site:
        assert "outputs.b is compared" in site.get("/model", model="m", since="2026-01-07").text
        for name, query in (("a", ""), ("b", "&judged_since=2026-01-07"), ("a", "")):
            rows = site.csv(f"/calls?model=m&answers=wrong{query}")
            assert {row["id"] for row in rows} == {
                one["id"] for one in weeks.events if not one["outputs"][name]
            }
        links = site.get("/model", model="m", since="2026-01-06", output="a").links("Show the calls")
        assert links and all("output=a&judged_since=2026-01-06" in url for url in links)
