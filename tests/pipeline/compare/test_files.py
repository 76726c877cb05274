"""Files of predictions as people save them, and the files that the command writes."""

import csv
import gzip
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from inferlog.pipeline.errors import SetupError
from tests.pipeline.compare.models import Compared, Customers, predictions
from tests.pipeline.evaluation.labelled import call
from tests.pipeline.report.test_page import MARKUP, cards_of, chromium
from tests.pipeline.tables.stores import DAY, NOON, event

SCORES = [0.25, 0.75, 0.5]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    events = [call(n, y, {"x": n}) for n, y in enumerate(SCORES, 1)]
    events += [call("reused", 0.5, {"x": n}) for n in range(2)]
    events.append(event({"instances": [{"x": 1}, {"x": 2}]}, {"y": [0.5, 0.5]}, id="batch"))
    return Compared(tmp_path_factory.mktemp("store")).commit(events).synced()


def file_of(folder, content):
    (path := folder / "file").write_bytes(content.encode() if type(content) is str else content)
    return "--predictions", path


def parquet(**columns):
    pq.write_table(pa.table(columns), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffScores\r\n\r\nID;Label;X;Y\r\n1;1;9;0,25\r\n\r\n2;0;9;0,75\r\n3;1;9;0,5\r\n3;1;9;0,5\r\n",
        gzip.compress(b",id,weight,x,probability\n0,1.0,1,9,0.25\n1,2.0,1,9,0.75\n2,3.0,1,9,0.5\n"),
        "".join(
            json.dumps({"id": id, "y": y}) + "\n"
            for id, y in zip([1, 2, 3, "reused", "new"], SCORES * 2, strict=False)
        ),
        parquet(
            id=[3, 2, 1], row=[0, 0, 0], y=pa.array([[one] for one in SCORES[::-1]], pa.list_(pa.float32()))
        ),
    ],
    ids=["a spreadsheet", "pandas", "JSONL", "Parquet"],
)
def test_a_file_is_read_however_it_was_saved(logs, tmp_path, content):
    found = logs.compare(*file_of(tmp_path, content))
    assert (found["calls"], found["failed"], found["outputs"]["outputs.y"]["mean"]["change"]) == (3, 0, 0)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("key,y\n1,0.5\n", "no column is named 'id'"),
        ("id,y\n1,0.5\n1,0.6\n", "the call '1' has two different predictions"),
        ("id,y\nbatch,0.5\n", "'batch' is a batch, so the file needs the column row"),
        ("id,row,y\nbatch,-1,0.5\n", "line 2: `row` is not a whole number"),
        ("id,row,y\nbatch,1,0.5\nbatch,2,0.5\n", "has no row 2; rows are counted from 0"),
        ("id,y,new_y\n1,0.25,0.5\n", "could be 'y', 'new_y'"),
        ("id,y\nc1,0.5\n", "a call's id is '1', and one in the file is 'c1'"),
        ("id,y\nreused,0.5\n", "whose id other requests have too"),
        ("id,label,x\n1,1,9\n", "no column holds a prediction"),
        ('id,y\n1,"[0.5,0.5]"\n', "a list for only one of the models"),
        ('{"id":1,"y":0.5}\n{"y":', "line 2: "),
    ],
)
def test_a_file_that_is_unclear_is_refused_with_the_cause(logs, tmp_path, content, words):
    with pytest.raises(SetupError, match=re.escape(words)):
        logs.compare(*file_of(tmp_path, content))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "give either --candidate"),
        ("--predictions p.csv --rate 3", "do nothing with --predictions"),
        ("--candidate localhost:80", "--candidate is a URL such as"),
        ("--candidate http://me:hunter2@127.0.0.1:1", "takes no login"),
        ("--candidate http://127.0.0.1:1 --header Key=hunter2", "is written as 'Name: value'"),
        ("--candidate http://127.0.0.1:1 --header Key:$NOT_SET", "needs the variable 'NOT_SET'"),
        ("--candidate http://127.0.0.1:1 --rate 0", "a number above 0"),
        ("--candidate http://127.0.0.1:1 --differences d.xlsx", "expected the suffix"),
        ("--candidate http://127.0.0.1:1 --metric f1", "does nothing, as these calls have no labels"),
        ("--candidate http://127.0.0.1:1 --candidate-model new", "no model's name would be sent"),
        ("--candidate grpc://127.0.0.1:1", "takes only tensors"),
    ],
)
def test_wrong_usage_is_told_before_anything_is_sent(logs, cli, flags, words):
    message = cli("compare", logs.url, "m", *flags.split(), status=2)
    assert words in " ".join(message.replace("│", "").split()) and "hunter2" not in message


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    people, folder = Customers(1200), tmp_path_factory.mktemp("written")
    for n, request in enumerate(people.requests):
        request |= {
            "team": MARKUP if request["team"] == "Sales" else request["team"],
            "user_id": f"planted{n % 2}",
        }
        request |= {
            "city": f"planted{n}",
            "contact": "planted@example.org" if request["team"] == MARKUP else "none",
        }
    current, good = people.scores(1), people.scores(1)
    new = [1 - y if team == "Sales" else y for y, team in zip(good, people.teams, strict=True)]
    flags = [
        *predictions(folder, new),
        "-o",
        folder / "page.html",
        "--differences",
        folder / "differences.csv",
    ]
    result = people.store(folder / "store", current).run("compare", "m", *map(str, flags))
    return folder, result, [f"c{n}" for n in range(1200) if (current[n] >= 0.5) != (new[n] >= 0.5)]


def test_the_text_ends_with_the_verdict_and_the_differences_have_each_row_that_disagrees(written):
    folder, result, disagreeing = written
    assert result.exit_code == 1 and result.stdout.splitlines()[-1].startswith("The candidate is worse: ")
    assert re.search(r"ROC AUC +0\.\d{4} +0\.\d{4} +-0\.\d{4} +-0\.\d{4} to -0\.\d{4}", result.stdout)
    rows = list(csv.DictReader((folder / "differences.csv").open()))
    assert [row["id"] for row in rows] == disagreeing
    assert list(rows[0]) == ["id", "row", "time", "label", "current_y", "candidate_y", "error"]


def test_the_page_has_the_worst_segment_as_text_and_nothing_of_a_single_call(written):
    text = re.sub(r'<script id="plotly".*?</script>', "", (written[0] / "page.html").read_text())
    assert (
        "team is &#34;&lt;/script&gt;&lt;img" in text and "clearly worse" in text and len(cards_of(text)) == 2
    )
    assert MARKUP not in text and "planted" not in text + written[1].output


@pytest.mark.tools
def test_a_browser_draws_the_page(written, tmp_path):
    shown = chromium(written[0] / "page.html", tmp_path)
    assert shown.stdout.count('class="plot-container') == 2 and "CONSOLE" not in shown.stderr


def test_a_folder_of_parts_with_a_column_for_each_class_and_ids_that_come_again(tmp_path):
    times = [NOON, NOON + DAY]
    logs = Compared(tmp_path / "store").commit(
        call("u1", [n / 4, 1 - n / 4], {"x": n}, time_ms=ms) for n, ms in enumerate(times)
    )
    (folder := tmp_path / "scores.parquet").mkdir()
    for n, ms in enumerate(times):
        time = pa.array([ms], pa.timestamp("ms", "UTC"))
        (folder / f"part-{n}.parquet").write_bytes(
            parquet(user=["u1"], time=time, p0=[n / 4], p1=[1 - n / 4])
        )
    found = logs.compare("--predictions", folder, "--id-column", "user")
    assert (found["calls"], found["outputs"]["outputs.y"]["mean"]) == (2, {"change": 0})
