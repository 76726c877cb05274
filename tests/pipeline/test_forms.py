"""A request that is written again from its rows and its form gives the same rows when it is read."""

import hashlib
import json
from random import Random
from urllib.parse import urlencode

import httpx
import pytest

from inferlog.schemas.calls.protocols import FORMATS
from inferlog.schemas.calls.writing import write_request
from inferlog.schemas.errors import DataError
from inferlog.schemas.messages.form import Form
from tests.agents.logs.running import Captured, half_records, run_call
from tests.agents.logs.test_envelope import PEOPLE, REQUESTS, RESPONSES, RISKS, split, stream, table, tensors
from tests.agents.logs.test_planted import binary, protobuf
from tests.agents.logs.test_wire import CASES, ENVELOPE, each_case, halves
from tests.pipeline import rankers
from tests.pipeline.tables.stores import NOON
from tests.pipeline.test_parts_agree import ANSWERED, ASKED, LAYOUTS, random_call, store, table_rows

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


def upload(data=None, **files):
    request = httpx.Request("POST", "http://127.0.0.1", data=data, files=list(files.items()))
    return Captured(request.read(), request.headers["content-type"])


MORE = {
    "binary": lambda rows: binary("inputs", rows),
    "protobuf": lambda rows: protobuf(7, rows),
    "tabs": lambda rows: Captured(table(rows, "\t"), "text/tab-separated-values"),
    "no header": lambda rows: Captured(b"1,2.5\n" * len(rows), "text/csv"),
    "one column": lambda rows: Captured(b"7\n" * len(rows), "text/csv"),
    "a form": lambda rows: urlencode(rows[0] | {"k": [1, 2]}, doseq=True).encode(),
    "events": lambda rows: stream(*rows),
    "text": lambda rows: Captured(f"Hello, {rows[0]}!".encode(), "text/plain; charset=utf-8"),
    "a number": lambda rows: b"7.5",
    "a picture": lambda rows: Captured(PNG, "image/png"),
    "an upload": lambda rows: upload(rows[0], image=("a.png", PNG), notes=("a.txt", b"a\r\n--b")),
    "an index": lambda rows: {
        "dataframe_split": split(rows) | {"index": [f"r{n}" for n in range(len(rows))]}
    },
    "no names": lambda rows: {"dataframe_split": {"data": split(rows)["data"]}},
    "a shared name": lambda rows: {"instances": rows, "age": "all", "plan": [1], "rate_": 2},
    "codecs": lambda rows: {
        "parameters": {"content_type": "pd", "k": 3},
        "inputs": [one | {"parameters": {"content_type": "str"}} for one in tensors(rows)],
        "outputs": [{"name": "risk"}],
    },
    "a cube": lambda rows: {
        "inputs": [{"name": "x", "datatype": "INT8", "shape": [len(rows), 2, 2], "data": [1] * 4 * len(rows)}]
    },
}


def logged(request, response, settings=None, **facts):
    sink = run_call(request, response, settings, **facts)
    assert not sink.rejects
    return sink.lines, sink.files


def rewritten(lines, files):
    written = write_request(
        [line["request"] for line in lines], lines[0].get("form"), lambda file: files[file["path"]]
    )
    return Captured(written.data, written.headers["content-type"])


def round_trip(request, response, settings=None, **facts):
    """Return the request as it is written again, and the lines of the first."""
    lines, files = logged(request, response, settings, **facts)
    again = rewritten(lines, files)
    new_lines, new_files = logged(again, response, settings, **facts)
    for old, new in zip(lines, new_lines, strict=True):
        assert (new["request"], new["outputs"]) == (old["request"], old["outputs"]), (request, again)
    assert new_files == files
    return again, lines


@pytest.mark.parametrize(("seed", "settings"), [(0, {}), (1, {"rows_from": "job.people"})])
def test_seeded_calls_in_every_form(seed, settings):
    rng, formats, layouts = Random(seed), set(), set()
    for _ in range(2500):
        _, request, response, _ = random_call(rng, ASKED | REQUESTS | MORE, ANSWERED | RESPONSES)
        again, lines = round_trip(request, response, settings)
        form = lines[0].get("form", {})
        formats.add(form.get("format"))
        layouts.add(form.get("rows"))
        if type(request) in (dict, list) and form.get("rows") != "tensors":
            assert json.loads(again.data) == request
    assert {name for one in FORMATS for name in one.write} - formats == {"grpc"}  # a real one is below
    assert {"text", "file"} < formats and {name for one in FORMATS for name in one.join} < layouts


@each_case
def test_calls_of_real_servers(case):
    request, response = halves(case)
    if request and request.data:
        _, lines = round_trip(request, response, http_status=case.get("status"))
        ENVELOPE.validate(lines[0])


def test_those_include_both_kinds_of_grpc():
    found = {logged(*halves(case))[0][0].get("form", {}).get("format") for case in CASES}
    assert {"grpc", "grpc_raw", "binary_tensors"} < found


@pytest.mark.parametrize("form", rankers.FORMS)
@pytest.mark.parametrize("best", [[("c", 0.9), ("a", 0.5), ("b", 0.1)], [("b", 0.9), ("a", 0.5)]])
def test_a_rankers_request_keeps_its_order(form, best):
    request, response, _ = rankers.FORMS[form](["a", "b", "c"], best)
    again, _ = round_trip(request, response)
    assert json.loads(again.data) == request


def test_an_item_that_only_the_answer_had_is_not_asked_for():
    request = {"user": "u", "items": rankers.records(["a", "b"])}
    again, lines = round_trip(request, {"results": rankers.results([("b", 0.9), ("z", 0.5), ("a", 0.1)])})
    assert len(lines) == 3 and json.loads(again.data) == request


def test_tensors_keep_their_types_shapes_and_codecs():
    for name in ("codecs", "a cube"):
        again, _ = round_trip(request := MORE[name](PEOPLE), {"outputs": tensors(RISKS)})
        assert json.loads(again.data) == request


@pytest.mark.parametrize("form", ["tensors", "split", "CSV", "binary"])
def test_masking_a_credential_leaves_the_form_as_it_is(form):
    def form_of(value):
        rows = [{"password": value, "age": "30", "api_key": value}] * 2
        lines, _ = logged((REQUESTS | MORE)[form](rows), RISKS, {"keep_secrets": value == "kept"})
        return lines[0]["request"]["password"], lines[0]["form"]

    assert form_of("hunter2hunter2") == ("[secret]", form_of("kept")[1])


def test_a_long_form_is_in_the_first_row_alone():
    wide = [{f"column {n}": n for n in range(100)}] * 3
    _, lines = round_trip({"dataframe_split": split(wide)}, {"predictions": [1, 2, 3]})
    assert ["form" in line for line in lines] == [True, False, False]


def test_the_table_has_the_same_form_whatever_the_layout(tmp_path):
    rng, records, requests = Random(0), [], ASKED | REQUESTS | MORE
    for number in range(400):
        _, request, response, _ = random_call(rng, requests, ANSWERED)
        for layout in LAYOUTS:
            records += half_records(request, response, model=layout, id=str(number), time_us=NOON * 1000)
    logs = store(tmp_path).commit(records)
    first, *others = (
        {key: rows[0].get("form") for key, rows in table_rows(logs, layout).items()} for layout in LAYOUTS
    )
    assert others == [first, first] and len(set(map(str, first.values()))) > 30


def test_a_file_that_was_not_kept_and_rows_that_do_not_fit_are_refused():
    digest = {"bytes": len(PNG), "sha256": hashlib.sha256(PNG).hexdigest()}
    for request in (Captured(PNG), upload(image=("a.png", PNG))):
        lines, files = logged(request, b"1", {"keep_files": False})
        assert digest in lines[0]["request"].values()
        with pytest.raises(DataError, match="not kept"):
            rewritten(lines, files)
    lines, files = logged(protobuf(7, PEOPLE), {"outputs": tensors(RISKS)})
    lines[0]["form"]["tensors"][1][:2] = "plan", "FP32"
    with pytest.raises(DataError, match="don't fit"):
        rewritten(lines, files)


def test_any_form_with_any_rows_gives_a_request_or_an_error_of_ours():
    rng, written = Random(0), 0
    calls = [logged(make(PEOPLE), RISKS) for make in (ASKED | REQUESTS | MORE).values()]
    for _ in range(3000):
        (lines, files), *others = rng.sample(calls, 3)
        forms = [one[0].get("form", {}) for one, _ in others]
        form = {key: value for key, value in (forms[0] | forms[1]).items() if rng.random() < 0.9}
        assert form.keys() <= set(Form.__struct_fields__)
        try:
            written += bool(rewritten([lines[0] | {"form": form}, *lines[1:]], files))
        except DataError:
            continue
    assert 300 < written < 2700


def test_a_large_batch_keeps_its_form_in_the_first_row_and_is_not_refused_for_it():
    count, names = 2**16, [f"col_{n:03}" for n in range(20)]
    frame = {"columns": names, "data": [[1] * len(names)] * count}
    sink = run_call(frame, {"predictions": [0] * count})
    first, *others = sink.texts
    assert not sink.rejects and len(others) == count - 1
    assert json.loads(first)["form"]["columns"] == names and b'"form"' not in b"".join(others)
