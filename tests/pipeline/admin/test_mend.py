"""What `mend` and a starting worker make of a store that has lost some of its objects."""

import gzip
import shutil

import pytest

from inferlog.pipeline.admin.mend import Mender
from inferlog.pipeline.admin.status import Status
from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.catalog.safeguards import TopicReplaced, claim_topic
from inferlog.pipeline.errors import SetupError, Stop
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.writer import Writer
from inferlog.pipeline.store.layout import Source
from inferlog.pipeline.store.store import open_store
from inferlog.schemas.journal.commit_pb2 import Commit, Epoch, File

SOURCE = Source("t", 0)


@pytest.fixture
def store(tmp_path):
    """Offsets 0 to 39 in four commits, and no `topic_id`."""
    store = open_store(tmp_path, Settings().storage)
    writer = Writer(store, SOURCE, lambda step, *given: step(*given))
    for start in range(0, 40, 10):
        file = File(path=f"logs/m/dt=2026-01-31/hr=00/{SOURCE.file_stem(start)}.jsonl.gz", kind="logs")
        commit = Commit(topic="t", topic_id="first", agent="logs", files=[file], epochs=[Epoch()])
        commit.start_offset, commit.end_offset = start, start + 10
        writer.commit(commit, [gzip.compress(b"{}\n" * 10)])
    return store


def mend(store, group=None, offset=None, log_end=60, force=False, **settings):
    mender = Mender(Catalog(store), Settings(**settings), lambda *_: group, lambda _: log_end)
    for filling in mender.plan({} if offset is None else {SOURCE: offset}, force):
        mender.fill(filling)
    journal = Catalog(store).journal(SOURCE)
    return journal.last_commit(journal.length()).end_offset


@pytest.mark.parametrize("group", [32, 60], ids=["behind the files", "ahead of them"])
def test_a_groups_offset_that_the_files_do_not_bear_out_is_not_taken(store, group):
    store.delete("_journal/t/0/journal_3")
    with pytest.raises(Stop, match=rf"--offset t/0={group} +\({group - 30} offsets from 30 on, but 10 rows"):
        mend(store, group)
    assert mend(store, group, offset=40) == 40


@pytest.mark.parametrize("force", [False, True])
def test_an_offset_inside_the_files_is_refused(store, force):
    store.delete("_journal/t/0/journal_3")
    with pytest.raises(Stop, match="up to offset 39 at least"):
        mend(store, offset=39, force=force)


@pytest.mark.parametrize("is_whole", [False, True])
def test_an_offset_past_the_files_needs_force(store, is_whole):
    if not is_whole:
        store.delete("_journal/t/0/journal_3")
    with pytest.raises(Stop, match="only before offset 40"):
        mend(store, group=41, offset=41)
    assert mend(store, offset=41, force=True) == 41


@pytest.mark.parametrize(
    ("lines", "right", "wrong"),
    [(b'{"sample_pct":50}\n' * 10, 50, 45), (b'{"row":0}\n{"row":1}\n' * 5, 35, 40)],
    ids=["sampled", "batches"],
)
def test_the_group_decides_where_the_files_do_not_tell(store, lines, right, wrong):
    store.delete("_journal/t/0/journal_3")
    store.write(max(store.files("logs")), gzip.compress(lines))
    with pytest.raises(Stop, match=f"the group says at {right}"):
        mend(store, group=right, offset=wrong)
    assert mend(store, group=right, offset=right) == right


def test_a_new_generation_waits_for_the_lost_journal_of_the_last(store, tmp_path):
    shutil.rmtree(tmp_path / "_journal/t/0")
    with pytest.raises(Stop, match="files of generation 1 of t, but not their journal"):
        claim_topic(store, Source("t", 0, 2), "first")
    claim_topic(store, Source("other", 0, 2), "third")
    mend(store, offset=40)
    claim_topic(store, Source("t", 0, 2), "second")


def test_status_tells_of_a_gap(store):
    store.delete("_journal/t/0/journal_3")
    assert mend(store, group=40) == 40
    status = Status(store, range(2**62))
    status.refresh()
    assert status.journal_gaps == 1 and status.totals["logs", "m"].last_commit_ms > 0


@pytest.mark.parametrize(("offset", "message"), [(4, "store records twice"), (400, "ends at 60")])
def test_a_mistyped_offset_leaves_a_sound_journal_alone(store, offset, message):
    with pytest.raises(Stop, match=message):
        mend(store, offset=offset)
    assert mend(store) == 40


def test_a_lost_journal_of_a_topic_that_was_made_again(store, tmp_path):
    shutil.rmtree(tmp_path / "_journal")
    with pytest.raises(Stop, match="--offset t~1/0=N"):
        mend(store, generations={"t": 2})
    assert [mend(store, offset=offset, log_end=5) for offset in (40, 0)] == [40, 0]


def test_the_commits_stand_in_for_a_deleted_topic_id(store):
    with pytest.raises(SetupError, match="a second time"):
        claim_topic(store, Source("t", 0, 2), "first")
    with pytest.raises(TopicReplaced):
        claim_topic(store, SOURCE, "second")
    claim_topic(store, Source("t", 0, 2), "second")
    assert store.read("_journal/t/topic_id") == b"first"
