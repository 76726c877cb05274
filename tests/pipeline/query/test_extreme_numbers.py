"""JSON can spell numbers that no double holds, and doubles whose sums overflow."""

import json
import random

import pytest

from inferlog.schemas.errors import DataError
from inferlog.schemas.files.snapshot import decode_provenance
from tests.pipeline.evaluation.labelled import Labelled, label
from tests.pipeline.report.test_page import page_of
from tests.pipeline.tables.stores import DAY, NOON, event

LARGEST = "1.7976931348623157e308"
TOO_LARGE = ["1e999", "-1e999", "9" * 400, "-" + "9" * 5000]
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def parsed(text):
    """As a browser would, which takes no NaN. Numbers stay text."""
    return json.loads(text, parse_constant=pytest.fail, parse_int=str, parse_float=str)


def filled(folder, numbers, share, in_labels=False):
    """Three days of 80 calls. On the last, `share` of them have the numbers, and call 200 has the first."""
    rng, lines = random.Random(1), {"events": [], "labels": []}
    for n in range(240):
        odd = numbers[n % len(numbers)] if n == 200 or (n >= 160 and rng.random() < share) else None
        x, y = ("@" if odd and in_labels == of_label else rng.random() * 50 for of_label in (False, True))
        request = {"x": x, "pair": [x, 1.5], "embedding": [x] * 70}
        call = event(request, {"y": x}, id=n, time_ms=NOON + n // 80 * DAY + n)
        for kind, message in (("events", call), ("labels", label(n, y))):
            lines[kind].append(json.dumps(message).replace('"@"', odd or "").encode())
    logs = Labelled(folder, models={"m": {"layout": "envelope"}})
    return logs.commit(lines["events"]).label(lines["labels"])


def findings(logs, folder):
    parsed(page_of(logs, folder)[1].split('type="application/json">')[1].split("</script>")[0])
    found = parsed(logs.run("report", "m", "--json").stdout)["findings"]
    assert not any({"inf", "-inf", "nan"} & set(one["sentence"].replace(",", " ").split()) for one in found)
    return {(one["kind"], one["column"]) for one in found}


@pytest.mark.parametrize("share", [0, 0.5])
def test_numbers_that_no_double_holds_are_a_finding_and_are_shown_as_sent(tmp_path, share):
    logs = filled(tmp_path / "store", TOO_LARGE, share)
    assert {("type", "request.x"), ("type", "outputs.y")} <= findings(logs, tmp_path)
    result = logs.evaluate()
    assert result["no_prediction"] > 0 and result["groups"][0]["mae"] < 50
    assert "a value that is no number, so NaN" in logs.run("dataset", "m", "--name", "v1").stderr
    assert parsed(logs.run("show", "200", "--json").stdout)["rows"][0]["request"]["x"] == "1e999"
    assert len([*map(parsed, logs.run("query", "FROM m", "--format", "jsonl").stdout.splitlines())]) == 240


@pytest.mark.parametrize("in_labels", [False, True])
@pytest.mark.parametrize(
    "numbers",
    [
        pytest.param([LARGEST], marks=pytest.mark.slow),
        pytest.param(["-" + LARGEST], marks=pytest.mark.slow),
        [LARGEST, "-" + LARGEST],
        [f"1.{n}e308" for n in range(1, 8)] + ["1e308", "1e307"],
    ],
    ids=["largest", "lowest", "both", "many"],
)
def test_the_largest_doubles_give_a_report_metrics_and_a_set(tmp_path, numbers, in_labels):
    logs = filled(tmp_path / "store", numbers, 0.9, in_labels)
    found = findings(logs, tmp_path)
    assert ("accuracy", "outputs.y") in found and (in_labels or ("shift", "request.x") in found)
    assert logs.evaluate("--by", "date")["groups"][0]["mae"] < 50
    assert max(map(len, logs.run("evaluate", "m", "--by", "id").stdout.splitlines())) < 100
    with pytest.raises(DataError, match="float32 would make infinite"):
        logs.run("dataset", "m", "--name", "v1")
    logs.run("dataset", "m", "--name", "v1", "--value-type", "float64")
    provenance = decode_provenance((tmp_path / "store/manifests/m/v1/provenance.json").read_bytes(), "v1")
    labels = provenance.splits["validation"].labels
    assert labels.min <= labels.mean <= labels.max


def test_a_column_of_the_smallest_doubles_gets_a_chart(tmp_path):
    logs = Labelled(tmp_path / "store").commit([event({"x": n % 12 * 5e-324}) for n in range(240)])
    assert '"histogram"' in page_of(logs, tmp_path)[1].split('<script id="data"')[1].split("</script>")[0]


def test_a_label_that_no_double_holds_is_left_out_or_named(tmp_path):
    assert filled(tmp_path / "a", ["1e999"], 0, in_labels=True).evaluate()["groups"][0]["rows"] == 239
    logs = filled(tmp_path / "b", ["9" * 400], 0, in_labels=True)
    assert "can't have such a value: 1." in logs.run("report", "m").stdout
    with pytest.raises(DataError, match=r"the label '9+' is no number"):
        logs.evaluate()


def test_jsonl_has_null_for_what_is_not_finite(tmp_path):
    logs = Labelled(tmp_path / "store").commit([event({})])
    sql = """SELECT 'nan'::DOUBLE AS "NaN", ['inf'::FLOAT, 1] AS list, to_json('nan'::DOUBLE) AS json,
        {a: [{b: -1e308 * 10}], text: 'NaN \\" Infinity'} AS deep, MAP {'k': 0 / 0} AS map
        FROM range(30000)"""
    row = {"NaN": None, "list": [None, "1.0"], "json": None, "map": {"k": None}}
    row["deep"] = {"a": [{"b": None}], "text": 'NaN \\" Infinity'}
    logs.run("query", sql, "-o", str(path := tmp_path / "out.jsonl"))
    for text in (logs.run("query", sql, "--format", "jsonl").stdout, path.read_text()):
        assert list(map(parsed, text.splitlines())) == [row] * 30000
