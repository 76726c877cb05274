import gzip
import json
from datetime import datetime

import pandas
import pytest

from inferlog.pipeline.evaluation.file import FileOptions, LabelFile
from inferlog.pipeline.store.store import StorageSettings
from inferlog.schemas.errors import DataError
from tests.pipeline.tables.stores import NOON

CLEAN = "id,label,time\n007,0.5,2026-01-31T12:00:00Z\nb,cat,\n"


@pytest.fixture
def read(tmp_path):
    def run(content, model="m", **options):
        (path := tmp_path / "labels").write_bytes(content.encode() if isinstance(content, str) else content)
        file = LabelFile(str(path), StorageSettings(), model, FileOptions(**options))
        labels = [(label.id, label.label, label.row, label.time_ms) for label in file]
        run.notes = " ".join(file.notes())
        return labels

    return run


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        gzip.compress(CLEAN.encode(), mtime=0),
        "\ufeffID;Label;TIME\r\n007;0,5;2026-01-31 12:00\r\n;;\r\n\r\nb; cat ;\r\nc;;\r\n",
        'Labels, January\n\n\tid\tlabel\ttime\n\t="007"\t0.5\t2026/01/31 13:00:00+01:00\n\tb\tcat\n',
        "sep=|\rid|label|time\r007|.5|1769860800\rid|label|time\rb|cat|NULL\r",
        '{"ID":"007","label":0.5,"time_ms":1769860800000}\n{"id":"c","label":NaN}\n{"id":"b","label":"cat"}',
        "model,id,label,time\nm,007,0.5,1769860800000\nother,x,1,\nm,b,cat,\n",
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(read, content):
    assert read(content) == [("007", 0.5, None, NOON), ("b", "cat", None, None)]


def test_a_time_in_seconds_means_the_same_in_every_format(read):
    row = {"id": "a", "label": 1, "time_ms": 1793491200}
    frame = pandas.DataFrame([row])
    for content in (json.dumps(row), frame.to_csv(), frame.to_parquet()):
        assert read(content) == [("a", 1, None, 1793491200000)]


@pytest.mark.parametrize(
    "title", ["Labels, January\n", "Export 2026-01-31\n\n", "Labels,\nBy,me\n,\n", '"Labels\n']
)
def test_a_title_is_skipped_with_a_note(read, title):
    assert read(title + "id,label\na1,cat\n") == [("a1", "cat", None, None)]
    assert "for a title" in read.notes


@pytest.mark.parametrize("separator", ",;\t|")
def test_the_hint_for_a_file_without_a_header_leads_to_all_its_rows(read, separator):
    content = "\ufeffa1,cat\r\n\r\na2,dog\r\n".replace(",", separator)
    with pytest.raises(DataError, match="--no-header"):
        read(content)
    assert read(content, no_header=True) == [("a1", "cat", None, None), ("a2", "dog", None, None)]
    assert read.notes == ""
    read(content, id="a1", label="cat")
    assert "line 1 was taken for the header" in read.notes


def test_a_header_is_not_read_as_a_label(read):
    with pytest.raises(DataError, match="leave out --no-header"):
        read("ID,Label\na1,cat\n", no_header=True)


def test_rows_above_the_header_whose_ids_look_unlike_the_others(read):
    with pytest.raises(DataError, match="line 1: this looks like data"):
        read("ann,cat\nbob,dog\nid,label\na1,cat\n")
    assert len(read("Export:,labels\nOwner:,ops\nid,label\na1,cat\n")) == 1


def test_more_columns_without_a_header_are_named_by_number(read):
    content = "0,5;a1;2026-01-31 12:00\n1;a2\n"
    with pytest.raises(DataError, match="--id-column with its number"):
        read(content, no_header=True)
    found = read(content, no_header=True, id="2", label="1", time="3")
    assert found == [("a1", 0.5, None, NOON), ("a2", 1, None, None)]


def test_an_id_that_was_saved_as_a_fraction_is_the_whole_number(read):
    def ids(*cells):
        return [row[0] for row in read("id;label\n" + "".join(f"{cell};1\n" for cell in cells))]

    assert ids("42.0", "7,0", "-3.00", "042.0", '="5.0"', "'-x") == ["42", "7", "-3", "042.0", "5.0", "-x"]
    assert "Read 3 ids of the form 42.0 as 42" in read.notes
    assert ids("1.0", "1.1") == ["1.0", "1.1"] and read.notes == ""


def test_empty_text_is_no_label(read):
    assert read('{"id":"a","label":""}\n{"id":"b","label":0}\n') == [("b", 0, None, None)]


def test_parquet_as_pandas_writes_it(read):
    rows = {
        "Id": [1.0, 2.0, 3.0],
        "label": [1, None, 0],
        "row": [2, 0, None],
        "time": datetime(2026, 1, 31, 12),
    }
    assert read(pandas.DataFrame(rows).to_parquet()) == [("1", 1, 2, NOON), ("3", 0, None, NOON)]


def test_sagemakers_ground_truth(read):
    lines = [
        {"groundTruthData": {"data": data, "encoding": "CSV"}, "eventMetadata": {"eventId": "a"}}
        for data in ("1", "1,0", "cat\ndog\n")
    ]
    assert [row[1] for row in read("\n".join(map(json.dumps, lines)))] == [1, [1, 0], ["cat", "dog"]]


def test_options_settle_what_is_ambiguous(read):
    content = "id;label;time\na;1.234;31.01.2026 12:00\nb;1.234,5;\n"
    found = read(content, decimal=",", time_format="%d.%m.%Y %H:%M")
    assert found == [("a", 1234, None, NOON), ("b", 1234.5, None, None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "id,label,time\na,1,\nb,1,01/02/2026\n",
            "line 3: the time '01/02/2026' is ambiguous.*--time-format",
        ),
        ("id;label\na;1,234\n", "line 2: the label 1,234 can be two numbers"),
        ("id,label\n1.23457E+11,1\n", "rounded by a spreadsheet"),
        ("id,label\n9007199254740993.0,1\n", "rounded by a spreadsheet"),
        ("a1,cat\na2,dog\na3,cat\nid,label\na4,dog\n", "line 1: this looks like data.*header is in line 4"),
        ("Labels\nann,cat\nid,label\nbob,dog\n", "line 2: this looks like data"),
        ("x\n" * 20 + "id,label\na,1\n", "not in the first 20 lines"),
        ("id,label\na,0,5\n", "line 2: there are more cells than columns"),
        ('id,label\na,"open\nb,1\n', "unexpected end of data"),
        ("id,label\n,1\n", "line 2: the label has no id"),
        ("id,label,row\na,1,first\n", "line 2: .*row"),
        ("call,label\na,1\n", "no column is named 'id', only 'call', 'label'; give --id-column"),
        ("id,label,Label\na,1,2\n", "2 columns are named label"),
        ("id,label\n", "has no labels"),
        ("id,label\na,caf\xe9\n".encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (b"PK\x03\x04....", "xlsx"),
        (b"PAR1 and no more", "damaged Parquet"),
        ('{"id":9007199254740993.0,"label":1}', "may have been rounded"),
    ],
)
def test_what_can_not_be_read_is_named(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


def test_a_number_may_be_a_date_in_digits(read):
    line, nine = '{"id": "a", "label": 1, "time": %d}\n', 1_769_763_600_000
    assert (
        read(line % 202601300900) == read(line % 2026013009, time_format="%Y%m%d%H") == [("a", 1, None, nine)]
    )
    with pytest.raises(DataError, match="--time-format"):
        read(line % 2026013009)


def test_a_label_may_name_its_calls_time(tmp_path):
    (path := tmp_path / "in").write_text("id,label,call_time_ms\na,1,2026-01-30 09:00\nb,1,\n")
    file = LabelFile(str(path), StorageSettings(), "m", FileOptions())
    assert [label.call_time_ms for label in file] == [1_769_763_600_000, None]
