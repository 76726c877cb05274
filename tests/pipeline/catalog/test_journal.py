import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from inferlog.pipeline.catalog.catalog import Catalog, Journal
from inferlog.pipeline.cli.main import app
from inferlog.pipeline.sink.writer import Writer
from inferlog.pipeline.store.store import StorageSettings, open_store
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal import tfrecord
from inferlog.schemas.journal.commit import decode_segment, encode_segment
from inferlog.schemas.journal.commit_pb2 import Commit
from tests.pipeline.sink.simulation import SOURCE, SimulatedStore, retry

VECTORS = Path(__file__).parents[2] / "vectors" / "journal"
TENSORFLOW = VECTORS / "tf_data_dispatcher_journal"
EXPECTED = json.loads((VECTORS / "expected.json").read_text())["files"]


def segment(number):
    return encode_segment(
        Commit(format_version=1, start_offset=number, end_offset=number + 1, committed_ms=1000 + number)
    )


def print_hex(folder):
    return CliRunner().invoke(app, ["journal", str(folder), "--hex"], catch_exceptions=False).stdout.split()


@pytest.mark.parametrize("file", EXPECTED, ids=lambda file: file["file"])
def test_tensorflows_segments_are_read_and_written_byte_for_byte(file):
    data = (TENSORFLOW / file["file"]).read_bytes()
    payloads = list(tfrecord.read_frames(data, "x"))
    assert [payload.hex() for payload in payloads] == file["payloads_hex"]
    assert b"".join(map(tfrecord.frame, payloads)) == data


def test_the_command_prints_any_journal_in_order_and_ignores_other_files(tmp_path):
    shutil.copytree(TENSORFLOW, tmp_path, dirs_exist_ok=True)
    for name in ("notes.txt", "journal_07", "journal_4.tmp"):
        (tmp_path / name).write_text("not a segment")
    assert print_hex(tmp_path) == [payload for file in EXPECTED for payload in file["payloads_hex"]]


def test_a_missing_number_is_data_loss(tmp_path):
    shutil.copytree(TENSORFLOW, tmp_path, dirs_exist_ok=True)
    (tmp_path / "journal_1").unlink()
    with pytest.raises(DataError, match=r"data loss: .*journal_1 is missing"):
        print_hex(tmp_path)


def test_every_cut_and_every_changed_byte_is_reported_with_its_position():
    first, data = len(segment(1)), segment(1) + segment(2)
    for at in range(len(data)):
        changed = data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]
        for damaged in [changed] if at in (0, first) else [changed, data[:at]]:
            with pytest.raises(DataError, match=f"data loss in name at byte {first * (at >= first)}:"):
                decode_segment(damaged, "name")


@given(st.lists(st.binary(max_size=40) | st.binary(max_size=40).map(tfrecord.frame) | st.just(segment(1))))
def test_any_bytes_give_commits_or_our_error(parts):
    try:
        commits = decode_segment(b"".join(parts), "name")
    except DataError as error:
        assert "name" in str(error)
    else:
        assert all(commit.format_version == 1 for commit in commits)


def test_a_later_format_is_refused():
    with pytest.raises(DataError, match="format version 4"):
        decode_segment(encode_segment(Commit(format_version=4)), "name")


class CountingStore(SimulatedStore):
    calls = 0

    def call(self, effect):
        self.calls += 1
        return effect()

    def files(self, folder):
        assert not folder.startswith("_journal"), "a listing grows with the journal"
        return super().files(folder)


def test_recovery_from_100000_segments_costs_a_few_dozen_requests():
    store = CountingStore(0)
    store.objects = dict.fromkeys((f"_journal/t/0/journal_{n}" for n in range(100_000)), segment(99_999))
    assert Writer(store, SOURCE, retry).recover() == 100_000
    assert store.calls < 48 + 3  # look-ups and reads, and listings of the segments after the end


@pytest.mark.parametrize("length", range(20))
def test_the_end_is_found(length):
    store = SimulatedStore(0)
    store.objects = {f"j/journal_{n}": segment(n) for n in range(length)}
    journal = Journal(store, "j")
    assert journal.length() == length
    assert [c.start_offset for c in journal.between(1003, 1007, length)] == list(range(length))[3:7]


def test_empty_segments_are_passed_over():
    store = SimulatedStore(0)
    store.objects = {"_journal/t/0/journal_0": segment(4), "_journal/t/0/journal_1": b""}
    writer = Writer(store, SOURCE, retry)
    assert (writer.recover(), writer.slot) == (5, 2)


def test_a_wide_hole_in_a_long_journal_is_no_end():
    store = SimulatedStore(0)
    store.objects = {f"j/journal_{n}": b"" for n in (*range(1500), *range(5000, 9000))}
    with pytest.raises(DataError, match="journal_1500 is missing"):
        Journal(store, "j").length()


@pytest.mark.parametrize("where", ["disk", pytest.param("minio", marks=pytest.mark.tools)])
def test_a_hole_just_before_the_end_of_a_long_journal_is_no_end(request, tmp_path, where):
    server = request.getfixturevalue(where) if where == "minio" else None
    settings = StorageSettings(endpoint_url=server and server.endpoint)
    store = open_store(server.new_bucket() if server else tmp_path, settings)
    journal = Journal(store, "j")
    # Only the segments that a search for the end can meet, to save time.
    store.each(
        lambda n: store.write(journal.path(n), b""), [*(2**n - 1 for n in range(11)), *range(1023, 1100)]
    )
    assert journal.length() == journal.length_after(1100) == journal.length_after(1090) == 1100
    store.write(journal.path(3050), b"")
    for search in (journal.length, lambda: journal.length_after(1100)):
        with pytest.raises(DataError, match="journal_1100 is missing"):
            search()


def test_a_damaged_segment_comes_with_a_way_on():
    store = SimulatedStore(0)
    store.objects = {"j/journal_0": segment(0)[:-1]}
    with pytest.raises(DataError, match=r"is cut\. Restore it, or delete it and run `inferlog mend"):
        Journal(store, "j").commits(0)


def test_a_copy_of_a_journal_is_not_counted(tmp_path):
    (tmp_path / "_journal/t~2/0").mkdir(parents=True)
    (tmp_path / "_journal/t~2/0/journal_0").write_bytes(encode_segment(Commit(format_version=1, topic="t")))
    catalog = Catalog(open_store(tmp_path, StorageSettings()))
    shutil.copytree(tmp_path / "_journal/t~2/0", tmp_path / "_journal/t~2/0.bak")
    assert [len(journal.commits(0)) for journal in catalog.journals()] == [1]
    shutil.copytree(tmp_path / "_journal/t~2", tmp_path / "_journal/t.bak")
    with pytest.raises(DataError, match=r"t\.bak/0 holds commits of t/0"):
        [journal.commits(0) for journal in catalog.journals()]


@pytest.mark.parametrize(
    "missing", [range(0, 50), range(7, 8), range(1, 40)], ids=["expired", "hole", "wide hole"]
)
def test_a_writer_does_not_go_on_at_a_hole(tmp_path, missing):
    store = open_store(tmp_path, StorageSettings())
    (tmp_path / "_journal/t/0").mkdir(parents=True)
    for number in set(range(60)) - set(missing):
        (tmp_path / f"_journal/t/0/journal_{number}").write_bytes(segment(number))
    with pytest.raises(DataError, match=f"journal_{missing[0]} is missing"):
        Writer(store, SOURCE, retry).recover()
