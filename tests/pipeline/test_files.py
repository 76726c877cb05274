"""A call's pictures and other files: how they are stored, checked, erased, expired and trained on."""

import gzip
import hashlib
import json
import time
from pathlib import Path
from random import Random

import pyarrow.parquet
import pytest
import urllib3

from inferlog.schemas.limits import MAX_FORM_PARTS
from tests.agents.logs.running import Captured, half_records, run_call
from tests.agents.logs.test_limits import mutate
from tests.pipeline.admin.erasure.test_erase import GONE, erase, holders, verified
from tests.pipeline.admin.erasure.test_lasting import Filtered
from tests.pipeline.admin.test_mend import mend
from tests.pipeline.evaluation.labelled import label
from tests.pipeline.tables.stores import DAY, NOON, event
from tests.pipeline.test_forms import PNG, upload
from tests.pipeline.test_parts_agree import LAYOUTS
from tests.pipeline.training.sets.sets import Made


def picture(of):
    return PNG + f"a picture of {of}".encode()


def digest(data):
    return {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def visit(user, id=None, day=0, second=0, model="m", **files):
    request = upload({"user": user}, **(files or {"image": (f"{user}.png", picture(user))}))
    time_us = (NOON + day * DAY + second * 1000) * 1000
    return half_records(request, {"y": 0.5}, 200, model=model, id=id or user, time_us=time_us)


def stored(logs):
    return sorted(map(logs.store.read, logs.store.files("files")))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_row_names_its_files_and_has_a_forms_text_fields(tmp_path, layout):
    raw = half_records(Captured(gzip.compress(PNG), "image/jpeg", "gzip"), picture("a mask"), id="raw")
    logs = Filtered(tmp_path, models={"m": {"layout": layout}}).commit([*visit("zoë"), *raw])
    [(user, image)] = logs.sql("SELECT request.user, request.image FROM m WHERE id = 'zoë'")
    path = image.pop("path")
    assert (user, image) == ("zoë", digest(picture("zoë")) | {"type": "image/png"})
    assert path.startswith("files/m/dt=2026-01-31/") and path.endswith(".png")
    [paths] = logs.sql("SELECT request.input.path, outputs.output.path FROM m WHERE id = 'raw'")
    assert list(map(logs.store.read, [path, *paths])) == [picture("zoë"), PNG, picture("a mask")]
    assert verified(logs)["ok"] and len(logs.run("cat").stdout.splitlines()) == 2


@pytest.mark.parametrize(
    "body",
    [
        Captured(b'<svg xmlns="http://www.w3.org/2000/svg"/>', "image/svg+xml"),
        Captured(b"P2\n1 1\n9\n5\n", "image/x-portable-graymap"),
        Captured(gzip.compress(PNG), "application/gzip"),
    ],
)
def test_a_picture_in_text_and_an_archive_are_kept_as_they_were_sent(body):
    assert list(run_call(body, b"1").files.values()) == [body.data]


def test_a_body_past_a_limit_keeps_its_short_members_and_escapes_no_rule(tmp_path):
    request = b'{"user":\n"%b","pixels":[%b0]}' % (GONE.encode(), b"0," * 2**21)
    logs = Filtered(tmp_path).commit(half_records(request, {"y": 1}, 200))
    assert stored(logs) == [request] and logs.sql("SELECT request.user FROM m") == [(GONE,)]
    erase(logs, "--where", f"request.user={GONE}")
    assert stored(logs) == []
    for rules in ({"drop_fields": ["user"]}, {"scrub_patterns": [GONE]}):
        sink = run_call(request, b"1", rules | {"keep_files": True})
        assert not sink.files and GONE not in str(sink.lines[0])


def test_no_file_is_kept_under_a_credentials_name_or_with_a_field_that_a_rule_names():
    request = upload(password=("a", b"hunter2"), meta=("blob", b'{"user": "ann"}'), image=("a.png", PNG))
    sink = run_call(request, b"1", {"drop_fields": ["user"], "keep_files": True})
    assert list(sink.files.values()) == [PNG]
    assert b"hunter2" not in run_call(request, b"1").files.values()


def test_no_name_or_type_that_a_caller_gives_gets_into_a_path():
    sink = run_call(upload(image=("../../a.html", b"<script>\0", "text/html/../x")), b"1")
    assert list(sink.files) == ["files/m/0.0.bin"]


@pytest.mark.parametrize(
    ("settings", "is_kept"),
    [
        ({}, True),
        ({"keep_files": False}, False),
        ({"drop_fields": ["user"]}, False),
        ({"scrub": ["email"]}, False),
        ({"drop_fields": ["user"], "keep_files": True}, True),
        ({"drop_fields": ["image"], "keep_files": True}, False),
        ({"hmac_fields": ["image"], "keep_files": True}, False),
        ({"sample_pct": 0}, False),
    ],
)
def test_a_model_with_rules_keeps_no_files_unless_it_says_so(settings, is_kept):
    sink = run_call(upload({"user": "ann"}, image=("a.png", PNG)), b"1", settings)
    assert list(sink.files.values()) == [PNG] * is_kept and not sink.rejects
    assert (b'"path"' in b"".join(sink.texts)) == is_kept


@pytest.mark.parametrize("secret", [b"password=hunter2hunter2\n", b"\0\1AKIAIOSFODNN7EXAMPLE\0\xff"])
def test_a_credential_is_in_no_text_field_and_no_file(secret):
    request = upload({"api_key": "hunter2hunter2"}, settings=("a.env", secret), image=("a.png", PNG))
    sink = run_call(request, b"1")
    [line] = sink.lines
    assert (line["request"]["api_key"], line["request"]["settings"]) == ("[secret]", digest(secret))
    assert list(sink.files.values()) == [PNG]
    assert len(run_call(request, b"1", {"keep_secrets": True}).files) == 2


def test_random_bytes_are_not_taken_for_a_credential():
    data = b"\0" + Random(0).randbytes(8_000_000)
    assert list(run_call(data, b"1").files.values()) == [data]


def test_a_form_past_its_limit_is_refused():
    part = b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n1\r\n'
    [line] = run_call(part * MAX_FORM_PARTS + b"--b--\r\n", b"1").lines
    assert line["request"] == {"a": ["1"] * MAX_FORM_PARTS}
    [(_, detail)] = run_call(part * (MAX_FORM_PARTS + 1) + b"--b--\r\n", b"1").rejects
    assert f"limit of {MAX_FORM_PARTS} parts" in detail


@pytest.mark.parametrize("settings", [{}, {"drop_fields": ["user"]}])
def test_a_damaged_form_gives_a_line_or_an_error_of_ours(settings):
    rng, with_files = Random(0), 0
    form = upload({"user": GONE, "n": [1, 2]}, image=("a.png", PNG[:20]), notes=("é.txt", b"a\r\n")).data
    for _ in range(3000):
        data = mutate(rng, form)[: rng.choice([None, None, rng.randrange(len(form))])]
        sink = run_call(data, b"1", settings)
        assert len(sink.lines) + len(sink.rejects) == 1 and "unexpected" not in str(sink.rejects)
        assert all(path.encode() in sink.texts[0] for path in sink.files)
        if settings and b'; name="user"\r\n' in data:
            assert GONE.encode() not in b"".join(sink.texts), data
        with_files += bool(sink.files)
    assert (with_files > 1000) != bool(settings)


def test_verify_finds_a_file_that_is_gone_changed_or_unknown(tmp_path):
    logs = Filtered(tmp_path).commit([*visit("a"), *visit("b"), *visit("c")])
    gone, changed, kept = (Path(tmp_path, path) for path in sorted(logs.store.files("files")))
    gone.unlink()
    changed.write_bytes(picture("x"))
    kept.with_name(kept.name.replace(".0.png", ".1.png")).write_bytes(PNG)
    found = {Path(one["path"]).name: one["kind"] for one in verified(logs)["problems"]}
    assert sorted(found.values()) == ["missing_file", "stray_file", "wrong_content"]
    assert (found[gone.name], found[changed.name]) == ("missing_file", "wrong_content")


def test_mend_takes_the_files_of_a_lost_commit(tmp_path):
    logs = Filtered(tmp_path, logs={"topics": ["t"]})
    for user in "abc":
        logs.commit(visit(user), topic="t")
    logs.store.delete("_journal/t/0/journal_2")
    assert mend(logs.store, offset=6, log_end=6, logs={"topics": ["t"]}) == 6
    assert not [one for one in verified(logs)["problems"] if "/files/" in one["path"]]
    erase(logs, "--where", "request.user=c")
    assert stored(logs) == [picture("a"), picture("b")]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("has_logs", [True, False], ids=["logged", "only in the table"])
def test_an_erasure_takes_the_files_of_its_calls(tmp_path, layout, has_logs):
    logs = Filtered(tmp_path, models={"m": {"layout": layout}}).commit([*visit(GONE, "1"), *visit("ann")])
    logs.label([label("1", 1), label("ann", 0)])
    Made(logs, "--format", "parquet", "--split", "time:100")
    for path in () if has_logs else logs.store.files("logs"):
        logs.store.delete(path)
    assert {path.partition("/")[0] for path in holders(logs)} > {"files", "manifests"}
    assert "files: 1 file" in logs.run("erase", "--where", f"request.user={GONE}", "--dry-run").stdout
    assert erase(logs)["rows"]["files"] == 1
    assert holders(logs) == [] and stored(logs) == [picture("ann")]
    assert not [one for one in verified(logs)["problems"] if "/logs/" not in one["path"]]


def test_a_call_from_before_an_erasure_brings_no_file_back(tmp_path):
    logs = Filtered(tmp_path).commit(visit("ann"))
    erase(logs)
    logs.commit([*visit(GONE, "1"), *visit("bob")])
    assert holders(logs) == [] and stored(logs) == [picture("ann"), picture("bob")] and verified(logs)["ok"]


def test_a_caller_cannot_name_another_models_file_as_its_own(tmp_path):
    logs = Filtered(tmp_path, models={"m": {"layout": "envelope"}}).commit(visit("ann", model="other"))
    [(link,)] = logs.sql("SELECT request.image FROM m", "other")
    forged = [link, link | {"path": f"files/m/dt=2026-01-31/../../../{link['path']}"}]
    logs.commit([*visit("bob"), *(event({"user": GONE, "image": one}, id=n) for n, one in enumerate(forged))])
    made = Made(
        logs.label([label(id, 1) for id in ("bob", 0, 1)]), "--format", "parquet", "--split", "time:100"
    )
    assert (column(made, "image"), made.provenance["left_out"]["no_file"]) == ([picture("bob")], 2)
    erase(logs)
    assert stored(logs) == [picture("ann"), picture("bob")]


def test_files_expire_with_their_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: (NOON + 9 * DAY) / 1000)
    logs = Filtered(tmp_path).commit([*visit("old"), *visit("new", day=8), *visit("other", model="other")])
    assert "files: 1 file" in logs.run("expire", "--keep-days", "3", "--model", "m").stdout
    assert stored(logs) == [picture("new"), picture("other")] and verified(logs)["ok"]


def column(made, name):
    return [one for path in sorted(made.folder.glob("train/*")) for one in read(path)[name].to_pylist()]


def read(path):
    return pyarrow.parquet.read_table(path)


def test_a_parquet_set_carries_the_bytes_and_counts_the_rows_that_lack_them(tmp_path):
    users = [f"u{n}" for n in range(6)]
    logs = Filtered(tmp_path).commit([one for n, user in enumerate(users) for one in visit(user, second=n)])
    logs.label([label(user, n % 2) for n, user in enumerate(users)])
    logs.store.delete(min(logs.store.files("files")))
    made = Made(logs, "--format", "parquet", "--split", "time:100")
    assert column(made, "image") == list(map(picture, users[1:])) and column(made, "label") == [1, 0, 1, 0, 1]
    assert made.provenance["left_out"]["no_file"] == 1
    assert [one["name"] for one in json.loads((made.folder / "features.json").read_text())["features"]] == [
        "user"
    ]
    again = Made(
        logs,
        "--format",
        "parquet",
        "--split",
        "time:100",
        "--features-from",
        made.folder / "features.json",
        name="v2",
    )
    assert column(again, "image") == column(made, "image")
    assert "--format parquet carries its bytes" in Made(logs, "--split", "time:100", name="v3").notes


def test_a_parquet_set_has_every_file_though_the_fields_form_varies(tmp_path):
    albums = [[picture(f"{n}.{at}") for at in range(count)] for n, count in enumerate([1, 3, 1, 2])]
    logs = Filtered(tmp_path)
    for n, album in enumerate(albums):
        fields = [("image", ("a.png", data)) for data in album]
        form = Captured(*urllib3.encode_multipart_formdata(fields))
        logs.commit(half_records(form, {"y": 1}, 200, id=n, time_us=(NOON + n) * 1000)).sql("FROM m")
    logs.commit(half_records({"image": "iVBOR"}, {"y": 1}, 200, id="text", time_us=NOON * 1000))
    made = Made(logs, "--format", "parquet", "--split", "time:100")
    assert column(made, "image") == albums and made.provenance["left_out"] == {"no_file": 1}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_uploads_that_are_declared_as_rows_each_have_their_prediction(tmp_path, layout):
    form = Captured(*urllib3.encode_multipart_formdata([("image", ("a", picture(n))) for n in range(2)]))
    logs = Filtered(tmp_path, models={"m": {"rows_from": "image", "layout": layout}})
    logs.commit(half_records(form, {"y": [0, 1]}, 200))
    found = logs.sql("SELECT outputs.y, request.image.path FROM m ORDER BY row")
    assert [(y, logs.store.read(path)) for y, path in found] == [(n, picture(n)) for n in range(2)]


@pytest.mark.parametrize(("uploads", "expected"), [(1, ["a" * 5000, "b" * 5000]), (2, [PNG, PNG])])
def test_a_field_of_text_and_files_is_what_most_of_its_rows_have(tmp_path, uploads, expected):
    logs = Filtered(tmp_path)
    for n, text in enumerate("ab"[: 3 - uploads]):
        logs.commit(half_records({"image": text * 5000}, {"y": 1}, id=text, time_us=(NOON + n) * 1000))
    logs.sql("FROM m")
    for n in range(uploads):
        logs.commit(half_records(upload(image=("a.png", PNG)), {"y": 1}, id=n, time_us=NOON * 1000))
    made = Made(logs, "--format", "parquet", "--split", "time:100")
    assert column(made, "image") == expected and sum(made.provenance["left_out"].values()) == 1
    assert not made.features.features
    assert "a" * 100 not in logs.run("show", "a").stdout


def test_a_call_that_was_sent_twice_is_one_row_though_its_file_has_two_paths(tmp_path):
    logs = Filtered(tmp_path).commit(visit("ann")).commit(visit("ann"), partition=1)
    assert logs.sql("SELECT count(*) FROM m") == [(1,)]
    erase(logs, "--where", "request.user=ann")
    assert stored(logs) == []
