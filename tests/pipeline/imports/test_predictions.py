"""Past predictions in CSV and Parquet become the right events, or the error names the cause."""

import gzip
import io
import json
import random
import tracemalloc
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.imports import table
from inferlog.pipeline.imports.predictions import Predictions
from inferlog.pipeline.imports.table import TableOptions
from inferlog.pipeline.query.labels import LabelSource
from inferlog.pipeline.query.selection import Selection
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.store.lines import line_blocks, line_reader
from inferlog.pipeline.store.store import StorageSettings
from inferlog.pipeline.training.sets.rows import Recipe, SetRows, Splitting
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.line_notes import read_notes
from tests.pipeline.evaluation.labelled import Labelled
from tests.pipeline.tables.stores import Logs


@pytest.fixture
def read(tmp_path):
    def run(content, outputs=("y",), **options):
        (path := tmp_path / "in").write_bytes(content.encode() if type(content) is str else content)
        run.file = Predictions(str(path), StorageSettings(), "m", outputs, TableOptions(**options))
        run.labels = [json.loads(one.value) for one in run.file.labels()]
        return [json.loads(one.value) for one in run.file.events()]

    return run


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


def column(read, cells, **options):
    events = read("x;y\n" + "".join(f"{cell};1\n" for cell in cells), **options)
    return json.dumps([event["request"]["x"] for event in events])


@pytest.mark.parametrize("block", [1, 2**16])
@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["12", "", "007"], ["12", None, "007"]),
        (["1", "NA", "#N/A", "NaN", "-3"], [1, None, None, None, -3]),
        (["1", "2.5", "1e-300"], [1.0, 2.5, 1e-300]),
        (["1.234", "0,5", "1.000,25"], [1234.0, 0.5, 1000.25]),
        (["0.5", "2", "1 234", "01.5"], ["0.5", "2", "1 234", "01.5"]),
        (["0.5", "2", "1 234", "1e-05"], [0.5, 2.0, 1234.0, 1e-5]),
        (["1,234", "0.5"], [1234.0, 0.5]),
        (["7%", "12,5 %"], [0.07, 0.125]),
        (["TRUE", "false", ""], [True, False, None]),
        (["true", "maybe"], ["true", "maybe"]),
        (["NA", "Nan", "NULL", '="042"'], ["NA", "Nan", None, "042"]),
        (["+4915112345678", "5"], ["+4915112345678", "5"]),
        (["1", "9" * 20], ["1", "9" * 20]),
        (["1.2.10", "2.1.11"], ["1.2.10", "2.1.11"]),
        (["01/02/2026", "13/02/2026"], ["2026-02-01", "2026-02-13"]),
        (["1/2/2026", "2/13/2026 12:05 AM"], ["2026-01-02T00:00:00", "2026-02-13T00:05:00"]),
        (["3-Feb-2026", "March 4, 2026"], ["2026-02-03", "2026-03-04"]),
        (["2026-01-31 10:00:00+02:00"], ["2026-01-31T08:00:00Z"]),
        (["[1, 2]", "['a']", "[0.1 1. ]", "{'k': None}"], [[1, 2], ["a"], [0.1, 1.0], {"k": None}]),
        (["[1]", "[see above]"], ["[1]", "[see above]"]),
    ],
)
def test_a_column_has_one_type(read, monkeypatch, block, cells, values):
    monkeypatch.setattr(table, "_BLOCK_CELLS", block)
    assert column(read, cells) == json.dumps(values)


def test_what_is_ambiguous_is_settled_by_another_column_or_an_option(read):
    assert read("x;y\n1.234;0,5\n")[0]["request"] == {"x": 1234}
    assert read("x,y\n1.234,1\n")[0]["request"] == {"x": 1.234}
    assert read("x,z,y\n01/02/2026,01/31/2026,1\n")[0]["request"]["x"] == "2026-01-02"
    assert column(read, ["1.234"], decimal=".") == "[1.234]"
    assert column(read, ["01/02/2026"], time_format="%d/%m/%Y %H:%M") == '["2026-02-01"]'
    assert column(read, ["01/02/2026"], text=["X"]) == '["01/02/2026"]'
    column(read, ["1", "2", "n.a."])
    assert read.file.notes == ["Read the column 'x' as text, because line 4 has no plain number."]


CLEAN = "id,at,zip,price,y,truth\na,2026-01-31 10:00,007,1234.5,0.25,true\nb,2026-02-01 22:30,10,2,1,\n"
NAMED = {"id": "id", "time": "at", "label": "truth"}
GERMAN = (
    "\ufeffExport vom Montag;;;;;;\r\n;;;;;;\r\nID;At;zip;price;Y;Truth;\r\n"
    "a;31.01.26 10:00;007;1.234,5;0,25;WAHR;\r\n\r\nb;01.02.26 22:30;10;2;1;;\r\n"
)


@pytest.mark.parametrize(
    "saved",
    [GERMAN, gzip.compress(CLEAN.encode()), CLEAN.replace(",", "\t").encode("utf-16")],
    ids=["german", "gzip", "utf-16"],
)
def test_a_file_reads_the_same_however_it_was_saved(read, saved):
    expected = read(CLEAN, **NAMED)
    assert expected[1] == {
        **{"id": "b", "model": "m", "time_ms": 1_769_985_000_000},
        **{"request": {"zip": "10", "price": 2.0}, "outputs": {"y": 1.0}},
        "tags": {"inferlog_import": "plain"},
    }
    assert [event | {"tags": None} for event in read(saved, **NAMED)] == [
        event | {"tags": None} for event in expected
    ]
    assert read.labels == [{"id": "a", "model": "m", "label": True, "call_time_ms": expected[0]["time_ms"]}]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("Title\n,x,z\n0,1,2\n", {}, "no column is named 'y', only 'x', 'z'; see --outputs"),
        (parquet(y=[1]), {"id": "key"}, "no column is named 'key', only 'y'; see --id-column"),
        ("x,y\n1,2\n", {"label": "Y"}, "'y' is given twice"),
        ("x,x,y\n1,2,3\n", {}, "several columns are named 'x'"),
        ("x,,y\n1,2,3\n", {}, "line 2: column 2 has a value, but no name"),
        ("x,y\n1,2\n3\n", {}, "line 3: the row has 1 cell, and not 2"),
        ("x,y\n1,2\n3,4,5\n", {}, "line 3: there are more cells"),
        ("x,y\n1,0.5\n2,0.1\n3,oops\n", {}, "line 4: the cell in the column 'y' is not a number"),
        ("x;y\n5;1\n1,234;1\n", {}, "line 3: 1,234 in the column 'x' can be two numbers"),
        ("x;y\n1.5;1,5\n", {}, "'x' has a decimal point and 'y' a decimal comma"),
        ("t,y\n01/01/2026,1\n01/02/2026,1\n", {"time": "t"}, "line 3: the date '01/02/2026' .* is ambiguous"),
        ("t,y\n31/01/2026,1\n31/02/2026,1\n", {"time": "t"}, "line 3: .* not a date like the others"),
        ("t,y\n46053.5,1\n", {"time": "t"}, "line 2: the time '46053.5' is not ISO 8601"),
        (parquet(t=[1_769_985_000, None], y=[1, 2]), {"time": "t"}, "row 2: the row has no time"),
        ("k,y\n1,1\n,2\n", {"id": "k"}, "line 3: the row has no id"),
        ("k,y\n1.23E+11,1\n", {"id": "k"}, "line 2: the id was rounded"),
        ("k,x,y,z\na,1,1,0\na,2,1,0\n", {"id": "k", "label": "z"}, "line 3: the row has the id of line 2"),
        ("x,y\n", {}, "has no rows"),
        ('{"y": 1}\n', {}, "expected CSV or Parquet, but the file is JSONL"),
        (parquet(y=[1])[:-5], {}, "damaged Parquet"),
        ("x,y\n" + "[" * 150 + "]" * 150 + ",1\n", {}, "line 2: the JSON is nested more than 128"),
        ("x,y\n" + "a" * 2**17 + "a,1\n", {}, "line 2: field larger than field limit"),
        ("x,y\n" + "1," * 2**22, {}, "line 2 is past the limit"),
        ("y" + "".join(f",c{n}" for n in range(2**16)), {}, "more columns than the limit"),
    ],
    ids=lambda value: value[:30] if type(value) is str else "",
)
def test_the_cause_and_its_place_are_named(read, content, options, message):
    with pytest.raises(DataError, match=message):
        read(content, **options)


def test_csv_and_parquet_of_one_data_frame_give_the_same_events(read):
    frame = pd.DataFrame(
        {
            "at": pd.to_datetime(["2026-01-31 10:00:00.123456789"] * 3).tz_localize("Europe/Berlin"),
            "seen": pd.to_datetime(["2026-01-01 00:00", "2026-01-02 03:04", None]),
            "day": pd.to_datetime(["2026-01-01", None, "2026-01-03"]),
            "zip": ["007", None, "12"],
            "plan": pd.Categorical(["a", "b", "a"]),
            "count": pd.array([1, None, 3], "Int64"),
            "small": pd.array([0.1, None, 1], "float32"),
            "price": [Decimal("1.10"), Decimal("2.00"), None],
            "flag": [True, False, True],
            "words": [["a"], [], ["b", "c"]],
            "y": [[0.1, 0.9]] * 3,
        },
        index=[7, 3, 4],
    )
    events = read(frame.to_parquet(), time="at")
    assert events == read(frame.to_csv(), time="at") and "index" in read.file.notes[0]
    assert events[0]["time_ms"] == 1_769_850_000_123 and events[0]["request"] == {
        **{"seen": "2026-01-01T00:00:00", "day": "2026-01-01", "zip": "007", "plan": "a", "count": 1},
        **{"small": 0.1, "price": 1.1, "flag": True, "words": ["a"]},
    }
    counted = frame.set_axis(pd.RangeIndex(10, 13, name="key"))
    assert [event["id"] for event in read(counted.to_parquet(), id="key")] == ["10", "11", "12"]


def test_parquets_other_types(read):
    noon = datetime(2026, 1, 31, 12, tzinfo=UTC)
    inner = pa.struct([("at", pa.timestamp("ns", "Asia/Tokyo")), ("v", pa.list_(pa.float32(), 1))])
    columns = {
        "k": (pa.array([uuid.UUID(int=1).bytes], pa.uuid()), None),
        "a.b": (pa.array([b"\xff"]), {"b64": "/w=="}),
        "text": (pa.array([b"plain"]), "plain"),
        "map": (pa.array([[(1, date(2026, 1, 2))]], pa.map_(pa.int8(), pa.date32())), {"1": "2026-01-02"}),
        "struct": (pa.array([{"at": noon, "v": [0.1]}], inner), {"at": "2026-01-31T12:00:00Z", "v": [0.1]}),
        "took": (pa.array([timedelta(seconds=1.5)], pa.duration("ns")), 1.5),
        "clock": (pa.array([time(1, 2)], pa.time64("ns")), "01:02:00"),
        "big": (pa.array([Decimal(10**30)]), str(10**30)),
        "half": (pa.array([0.5], pa.float16()), 0.5),
        "nothing": (pa.array([None]), None),
    }
    [event] = read(parquet(y=[1], **{name: array for name, (array, _) in columns.items()}), id="k")
    assert event["id"] == str(uuid.UUID(int=1))
    assert event["request"] == {name: value for name, (_, value) in columns.items() if name != "k"}


def test_ids_follow_from_the_calls_and_equal_rows_stay_apart(read):
    ids = [event["id"] for event in read("x,y,z\n1,1.0,\n1,1.0,0\n", label="z")]
    assert len(set(ids)) == 2 and [label["id"] for label in read.labels] == ids[:1]
    assert [event["id"] for event in read("x;y;z\n1;1;1\n1;1;0\n", label="z")] == ids
    assert not {event["id"] for event in read("x,y\n1,1\n2,1\n")} & set(ids)
    assert [event.get("tags") for event in read("k,y\na,1\na,1\n", id="k")] == [None, {"occurrence": 2}]


NAMES = "batch_size instances inputs input prompt model columns data examples dataframe_records timestamp"
NAMES += " error row event_id eval_duration predictions outputs output choices y"
VALUES = [
    2,
    0.5,
    "a",
    [],
    [1],
    [1, 2],
    ["a", "b"],
    [[1]],
    [[1, 2]],
    [[1], [2]],
    [[1, 2], [3, 4]],
    {"a": [1, 2]},
]
VALUES += [[{"a": 1}], [{"a": 1}, {"a": 2}]]


@pytest.mark.parametrize("layout", ["mly", "rows", "envelope"])
def test_a_row_stays_one_row_whatever_its_names_and_values(read, tmp_path, layout):
    draw, events, expected = random.Random(1), [], {}
    for number in range(1500):
        row = {name: draw.choice(VALUES) for name in draw.sample(NAMES.split(), draw.randint(2, 5))}
        outputs = list(row)[: draw.randint(1, 2)]
        cells = [json.dumps(value) if value != "a" else value for value in row.values()]
        events += read("\t".join(["k", *row]) + "\n" + "\t".join([f"k{number}", *cells]), outputs, id="k")
        expected[f"k{number}"] = [
            ({n: row[n] for n in row if n not in outputs}, {n: row[n] for n in outputs})
        ]
    found, logs = {}, Logs(tmp_path / "store", models={"m": {"layout": layout}}).commit(events)
    catalog = Catalog(logs.store)
    for file in catalog.journals()[0].commits(0)[-1].files:
        lines = b"".join(line_blocks(catalog.content(file)[1], "")).splitlines()
        for line, note in zip(lines, read_notes(file.line_notes), strict=False):
            for row in line_reader(file).rows(line, 0, note):
                found.setdefault(row["id"], []).append((row["request"], row["outputs"]))
    assert [(expected[key], found.get(key)) for key in expected if found.get(key) != expected[key]] == []


def test_redaction_reaches_a_request_that_is_sent_as_a_record(read, tmp_path):
    events = read("batch_size,email,y\n3,jo@example.com,1\n")
    logs = Logs(tmp_path / "store", models={"m": {"drop_fields": ["email"]}}).commit(events)
    assert [row[0] for row in logs.sql("SELECT request FROM m")] == [{"batch_size": 3}]


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_BLOCK_CELLS", 300)
    peaks = []
    for count in (1000, 10_000):
        (path := tmp_path / "in").write_text("k,x,y\n" + "".join(f"k{n},t{n},{n}.5\n" for n in range(count)))
        tracemalloc.start()
        file = Predictions(str(path), StorageSettings(), "m", ["y"], TableOptions(id="k"))
        assert sum(1 for _ in file.events()) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 100_000


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_damaged_file_is_read_or_refused(read, kind):
    frame = pd.read_csv(io.StringIO(CLEAN), parse_dates=["at"]).assign(v=[[1.5], []], d=[{"a": b"x"}] * 2)
    whole = frame.to_parquet(compression=None) if kind == "parquet" else frame.to_csv().encode()
    draw, refused = random.Random(2), 0
    for _ in range(1500):
        data = bytearray(whole)
        for _ in range(draw.randint(1, 3)):
            data[draw.randrange(len(data))] = draw.choice([draw.randrange(256), *b'",;\n[{.-%/09e'])
        try:
            assert all(event["id"] and event["time_ms"] >= 0 for event in read(bytes(data), **NAMED))
        except DataError:
            refused += 1
    assert 0 < refused < 1500


@pytest.mark.parametrize("february", ["5", "6"])
def test_an_id_keeps_a_label_for_each_of_its_times(read, tmp_path, february):
    logs, rows = Labelled(tmp_path / "store"), ["17,2026-01-31,5,a,a\n", f"17,2026-02-28,{february},a,b\n"]
    for part in (*rows, "".join(rows)):
        logs.commit(read("id,at,x,y,truth\n" + part, **NAMED)).label(read.labels)
        if part != rows[0]:
            result = logs.evaluate()
            assert (result["matched"], result["groups"][0]["accuracy"]) == (2, 0.5)


def test_a_training_set_keeps_an_ids_rows_of_other_times(read, tmp_path):
    rows = "".join(f"{n},2026-0{month}-28,{n},0.5,{n % 2}\n" for n in range(20) for month in (1, 2))
    logs = Labelled(tmp_path / "store").commit(read("id,at,x,y,truth\n" + rows, **NAMED)).label(read.labels)
    with Workspace(logs.tables()) as workspace:
        selected = Selection("m", labels=LabelSource()).run(workspace)
        assert SetRows(selected, Recipe("recordio", Splitting.parse("time:100"), 1), ["request"]).count == 40


@pytest.mark.parametrize(("layout", "together"), [("mly", False), ("envelope", True)])
@pytest.mark.parametrize(
    ("cells", "new"),
    [
        (["1", "2"], "2.5"),
        (["1", "NA", "25%"], "unknown"),
        (["80331", "10115"], "01067"),
        (["1.250", "0,50"], "k.A."),
        (["1.250", "0.5"], "unknown"),
        (["TRUE", "false"], "maybe"),
        (["01/02/2026", "13/02/2026"], "never"),
        (["2026-01-31"], "2026-02-01 10:00"),
        (["['a']", "['a', 'b']"], "none yet"),
        (["{'a': 1, 'b': None}"], "?"),
    ],
)
def test_a_grown_file_counts_once_if_a_column_changes_its_type(read, tmp_path, layout, together, cells, new):
    def events(cells):
        rows = "".join(f"{n};2026-01-31;{cell};1\n" for n, cell in enumerate(cells))
        return read("id;at;x;y\n" + rows, id="id", time="at")

    logs = Logs(tmp_path / "store", models={"m": {"layout": layout}})
    if together:
        logs.commit(events([*cells, new]) + events(cells))
    else:
        assert logs.commit(events(cells)).sql("SELECT count(*) FROM m") == [(len(cells),)]
        logs.commit(events([*cells, new]))
    assert logs.sql("SELECT count(*) FROM m") == [(len(cells) + 1,)]
    assert logs.run("verify").exit_code == 0


def test_calls_that_differ_stay_apart_with_one_id_and_time(read, tmp_path):
    logs = Logs(tmp_path / "store")
    for cells in (["1.1", "1.10", "word"], ["2"], ["002"], ["1"], ["true"]):
        logs.commit(read("id,at,x,y\n" + "".join(f"a,2026-01-31,{x},1\n" for x in cells), id="id", time="at"))
    live = {"model": "m", "id": "b", "time_ms": 1_769_985_000_000, "outputs": {}}
    logs.commit([live | {"request": {"x": x}} for x in (1, "1")])
    assert logs.sql("SELECT count(*) FROM m") == [(9,)]


def test_rows_with_times_count_once_in_any_order_of_rows_and_columns(read, tmp_path):
    rows = {"at": "2026-01-31", "a": [1, 1, 2, 3], "b": "t", "y": "p", "z": ["p", None, "q", "p"]}
    frame, logs = pd.DataFrame(rows), Labelled(tmp_path / "store")
    for saved in (frame, frame.iloc[:, ::-1], frame.iloc[::-1]):
        logs.commit(read(saved.to_csv(index=False), time="at", label="z")).label(read.labels)
    result = logs.evaluate()
    assert (result["matched"], result["unlabelled"]) == (3, 1)
    assert result["groups"][0]["accuracy"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("header", ["x,z,y\n", ""])
@pytest.mark.parametrize(
    ("cell", "value"),
    [
        (r'"say \"hi\""', 'say "hi"'),
        (r'"5\""', '5"'),
        (r'"\"a\",b"', '"a",b'),
        (r'"{\"a\":1,\"b\":\"c\\\\d\"}"', {"a": 1, "b": "c\\d"}),
        ('"one\n\\"two\\",\nthree"', 'one\n"two",\nthree'),
        (r'"C:\dir\"', "C:\\dir\\"),  # these two are standard CSV
        (r'"a\""b"', 'a\\"b'),
    ],
)
def test_a_quote_may_be_escaped_as_spark_does(read, header, cell, value):
    events = read(header + f"C:\\new,{cell},1\n" * 50, ["y" if header else "3"], no_header=not header)
    assert [list(event["request"].values()) for event in events] == [["C:\\new", value]] * 50


def test_sparks_quotes_may_first_come_late_and_errors_keep_their_lines(read):
    text = "x,y\n" + '"",1\n' * 99 + '"5\\"",1\nb,1\n"c,d",1\n'
    assert [event["request"]["x"] for event in read(text)[98:]] == [None, '5"', "b", "c,d"]
    assert read('x,y\n"a\\",b",1\n')[0]["request"] == {"x": 'a",b'}
    with pytest.raises(DataError, match=r"line 104: .* put the cell in quotes"):
        read(text + '"a"b,1\n')


def test_sparks_vectors_are_lists(read):
    dense = {"type": 1, "size": None, "indices": None, "values": [0.25, 0.75]}
    sparse = {"type": 0, "size": 2, "indices": [1], "values": [1.0]}
    wide = sparse | {"size": 2**18}
    first, second = read(parquet(x=[sparse, dense], words=[wide, wide], y=[dense, sparse]))
    assert (first["outputs"], second["outputs"]) == ({"y": [[0.25, 0.75]]}, {"y": [[0, 1]]})
    assert first["request"] == {"x": [0, 1], "words": wide}
    with pytest.raises(DataError, match="row 1: a sparse vector's indices"):
        read(parquet(y=[sparse | {"indices": [2]}]))


@pytest.mark.parametrize(
    ("digits", "pattern", "hour"),
    [(20260130, None, 0), (202601300900, None, 9), (20260130090000, None, 9), (2026013009, "%Y%m%d%H", 9)],
)
def test_a_date_in_digits_is_no_count_of_seconds(read, digits, pattern, hour):
    for content in (f"t,y\n{digits},1\n", parquet(t=[digits], y=[1]), parquet(t=[float(digits)], y=[1])):
        [event] = read(content, time="t", time_format=pattern)
        assert event["time_ms"] == datetime(2026, 1, 30, hour, tzinfo=UTC).timestamp() * 1000


@pytest.mark.parametrize("digits", [2026013009, 2601300900, 20260130112, 2026013009000])
def test_digits_that_are_no_plausible_time_need_a_format(read, digits):
    with pytest.raises(DataError, match=r"line 2: .*--time-format"):
        read(f"t,y\n{digits},1\n", time="t")


def test_a_column_can_be_the_models_version(read):
    events = read("x,Model Version,y\n1,1.10,1\n1,,1\n")
    assert [(one.get("model_version"), one["request"]) for one in events] == [
        ("1.10", {"x": 1}),
        (None, {"x": 1}),
    ]
    assert read(parquet(model_version=[3.0], y=[1]))[0]["model_version"] == "3"
    assert read("x,model_version\n1,2\n", ["model_version"])[0]["outputs"] == {"model_version": 2}
