import shlex

import pyarrow.dataset
import pytest

from tests.pipeline.evaluation.labelled import label
from tests.pipeline.report.weeks import Weeks


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    """On 9 and 10 Jan, 14 inputs move and accuracy falls. On 7 Jan, some rows lack `city`."""
    truth = []

    def make(day, rng):
        is_broken = day in (4, 5)
        request = {f"x{n}": rng.gauss(is_broken, 1) for n in range(13)} | {
            "age": rng.gauss(40 + 30 * is_broken, 9)
        }
        request["city"] = None if day == 2 and rng.random() < 0.5 else rng.choice(["Oslo", "Rome"])
        truth.append(int(rng.random() < (0.7 if is_broken else 0.9)))
        return {"request": request, "outputs": {"class": 1}}

    weeks = Weeks(tmp_path_factory.mktemp("upstream")).fill(9, make, 250)
    return weeks.label([label(one["id"], y) for one, y in zip(weeks.events, truth, strict=True)])


def test_one_event_is_one_incident_led_by_its_harm(upstream):
    report = upstream.report()
    first, second = report["incidents"]
    assert first["sentence"].startswith("9 Jan: accuracy fell from 9")
    assert first["sentence"].endswith("%; 14 inputs moved that day, most of all age. It lasted until 10 Jan.")
    assert (first["since"], first["until"]) == ("2026-01-09T00:00:00Z", "2026-01-11T00:00:00Z")
    assert sorted(first["findings"] + second["findings"]) == list(range(16))
    assert second["sentence"] == report["findings"][second["findings"][0]]["sentence"]
    lines = upstream.run("report", "m").stdout.splitlines()
    assert lines[2] == f"accuracy  {first['sentence']}" and len(lines) < 14


def make_set(weeks, name, *flags):
    result = weeks.run("dataset", "m", "--name", name, "--format", "parquet", "--split", "time:100", *flags)
    assert result.exit_code == 0, result.output
    return result.stderr, pyarrow.dataset.dataset(result.stdout.strip()).to_table()


def test_a_set_names_its_incidents_and_the_condition_that_leaves_them_out(upstream):
    said, rows = make_set(upstream, "all", "--where", "request.x1 < 99 OR true")
    assert "rows of 2 incidents" in said and "most of all age. It lasted until 10 Jan. (500 rows)" in said
    flags = shlex.split(said.partition("again with")[2].splitlines()[0])
    said, clean = make_set(upstream, "clean", *flags)
    assert "incident" not in said and not clean["city"].null_count
    assert len(clean) == len(rows) - 500 - rows["city"].null_count


def test_a_set_that_lies_inside_an_incident_is_told_so(upstream):
    assert (
        "rows of 1 incident" in make_set(upstream, "in", "--since", "2026-01-10", "--until", "2026-01-11")[0]
    )
    assert "incident" not in make_set(upstream, "after", "--since", "2026-01-11")[0]


def test_too_little_data_is_not_called_no_change(tmp_path):
    weeks = Weeks(tmp_path).fill(3, lambda *_: {}, [100, 5, 5])
    assert weeks.report("--since", "2026-01-06")["state"] == "too little data"
    text = weeks.run("report", "m", "--since", "2026-01-06").stdout
    assert "too little data" in text and "No change" not in text


@pytest.mark.parametrize(
    ("versions", "sentence"),
    [
        (["12", "12", "1", "1"], "7 Jan: version 2 no longer seen, after "),
        (["1", "1", "2", "2"], "7 Jan: version 2 first seen, 100% of rows, in place of version 1."),
        (["1", "12", "2", "2"], "6 Jan: version 2 first seen, "),
    ],
)
def test_a_version_that_disappears(tmp_path, versions, sentence):
    (found,) = (
        Weeks(tmp_path).fill(4, lambda day, rng: {"model_version": rng.choice(versions[day])}, 60).sentences()
    )
    assert found.startswith(sentence)


def test_inputs_that_do_no_known_harm_are_told_with_a_figure(tmp_path):
    def make(day, rng):
        return {"request": {"a": None if day == 2 else rng.random(), "b": rng.random() + 0.4 * (day == 2)}}

    (incident,) = Weeks(tmp_path).fill(3, make, 200).report()["incidents"]
    assert incident["sentence"] == (
        "7 Jan: 2 inputs moved that day, most of all a, which was null in 100% of rows, up from 0%."
    )
