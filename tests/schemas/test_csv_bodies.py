import json

import pytest

from inferlog.schemas.calls.protocols.csv_text import read_csv
from tests.agents.logs.running import event, run


def read(text, content_type="text/csv"):
    body = read_csv(text.encode(), "input", content_type)
    return body and {name: json.loads(bytes(value)) for name, value in body.members.items()}


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("title", ["", "People\n", "In 2026,\n", "People,\nby plan,\n,\n", "People\n\n"])
def test_a_title_is_skipped(title, separator):
    text = (title + "plan,age\ngold,30\n").replace(",", separator).replace("\n", "\r\n")
    assert read(text) == {"columns": ["plan", "age"], "data": [["gold", 30]]}


@pytest.mark.parametrize(
    "text",
    [
        "1\n2\n3\nage,plan\n30,gold\n",
        "18,\n\nage,plan\n30,gold\n",
        "cat\ndog\nbird\nname,age\nfish,3\n",
        "cat,\nname,age\nfish,3\n",
        "Great film\nBad acting, bad plot\nSlow, but fine\n",
    ],
)
def test_what_could_be_data_is_not_dropped_as_a_title(text):
    # None leaves the body to be logged as text.
    assert (body := read(text)) is None or text.split()[0].strip(",") in json.dumps(body["input"][0])


def test_a_separator_inside_quotes_is_text():
    assert read('"a,b,c";n\nx;1\n') == {"columns": ["a,b,c", "n"], "data": [["x", 1]]}


def test_an_event_whose_csv_has_only_words_keeps_its_first_row():
    value = event(request="red,small\nblue,large\ngreen,big", outputs={"y": [1, 2, 3]}, id=42.0)
    lines = run([value], layout="envelope").lines
    assert [line["request"]["input"][0] for line in lines] == ["red", "blue", "green"]
    assert {str(line["id"]) for line in lines} == {"42"}
