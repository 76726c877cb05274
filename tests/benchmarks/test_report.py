"""Turns, saved results, and the page that is made of them. The numbers here are made up."""

import shutil

import pytest

from benchmarks.__main__ import entries_for
from benchmarks.lineup import CONTENDERS
from benchmarks.report import PAGE, table, write_report
from benchmarks.results import Case, Results, Run, Series
from benchmarks.series import take_turns
from benchmarks.targets import TARGETS, Target
from benchmarks.usage import Failed

FAUST = Target("single/inferlog", "single/faust", 15)


def case(rates, start=1, balance=1):
    return Case(
        "one", 500, start, [Run(rate * 10, 10 + start, 12, 2**20, rate * 1500, balance) for rate in rates]
    )


def series(**cases):
    return Series("2026-01-31", {f"single/{name}": own for name, own in cases.items()})


def names(entries):
    return [entry.name for entry in entries]


def test_the_plan_is_what_the_targets_compare():
    planned = names(entries_for([], [], CONTENDERS["earlier"], 1))
    assert sorted(planned) == sorted({name for target in TARGETS for name in target[:2]})


def test_a_part_brings_what_it_is_compared_with():
    chosen = entries_for(["wide"], ["quix"], CONTENDERS["earlier"], 1)
    assert names(chosen) == ["single/inferlog", "wide/earlier", "wide/inferlog", "wide/quix"]
    with pytest.raises(Failed, match="spark runs on none"):
        entries_for(["wide"], ["spark"], None, 1)


def turns_taken(seconds, failing=(), deadline=1000):
    now, order, made = [0], [], Series("")

    def measure(entry, left):
        order.append(name := entry.contender.name)
        now[0] += min(seconds[name], left)
        if (name, order.count(name)) in failing or seconds[name] > left:
            raise Failed("broke")
        return case([1]), seconds[name]

    entries = entries_for(["single"], list(seconds), None, 1)
    list(take_turns(entries, made, measure, 3, deadline, lambda: now[0]))
    return order, made


def test_contenders_take_turns_and_one_that_fails_leaves_no_figure():
    order, made = turns_taken({"inferlog": 1, "quix": 1, "faust": 1}, [("quix", 2)])
    assert order == ["inferlog", "quix", "faust"] * 2 + ["inferlog", "faust"]
    assert {name: len(own.runs) for name, own in made.cases.items()} == {FAUST.subject: 3, FAUST.other: 3}
    assert made.failed == ["single/quix"]


def test_a_slow_contender_gets_fewer_turns_and_the_deadline_is_no_failure():
    order, _ = turns_taken({"inferlog": 1, "quix": 40, "faust": 60})
    assert order == ["inferlog", "quix", "faust", "inferlog", "quix", "inferlog"]
    order, made = turns_taken({"inferlog": 1, "quix": 40, "faust": 60}, deadline=30)
    assert (order, list(made.cases), made.failed) == (["inferlog", "quix"], [FAUST.subject], [])


def test_no_ratio_mixes_two_series_or_outlives_a_failure():
    results = Results("", [series(inferlog=case([100]), faust=case([10])), series(inferlog=case([300]))])
    assert FAUST.outcome(results).pairs == [10]
    results.series[-1].failed.append(FAUST.other)
    assert FAUST.outcome(results) is None


@pytest.mark.parametrize(
    ("faust", "row"),
    [
        (case([10, 20, 10]), "| 15.00 (10.00 to 30.00, 3 pairs); ≥ 15 met |"),
        (case([10, 20], start=3), "| 12.50 (10.00 to 15.00, 2 pairs); ≥ 15 MISSED |"),
        (case([10], start=6), "(one pair), short or uneven"),
        (case([10], balance=0.1), "(one pair), short or uneven"),
    ],
)
def test_a_ratio_is_the_median_over_pairs(faust, row):
    assert row in table(Results("", [series(inferlog=case([150, 200, 300]), faust=faust)]), [FAUST])


def test_a_bound_on_memory_is_an_upper_one():
    results = Results("", [series(inferlog=case([150]), faust=case([10]))])
    assert "| 1.00 (one pair); ≤ 0.25 MISSED |" in table(results, [Target(*FAUST[:2], 0.25, True)])


def test_the_report_replaces_its_own_part_and_keeps_the_prose(tmp_path):
    page = tmp_path / "performance.md"
    shutil.copy(PAGE, page)
    write_report(Results("a new box", [series(inferlog=case([123_000]), faust=case([10]))]), page)
    assert all(part in page.read_text() for part in ("a new box", "123,000", "not measured"))
    assert not any(word in page.read_text() for word in ("MISSED", "earlier commit"))
    assert "123,000" in page.with_suffix(".svg").read_text()
