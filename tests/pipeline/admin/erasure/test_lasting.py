"""What comes after an erasure: from a backlog, a replay or a file that is sent again."""

import asyncio
import gzip
import json
import subprocess
import sys
import time
from unittest import mock

import pytest

from inferlog.agents.labels.labels import LabelChecker
from inferlog.agents.record import PlainRecord
from inferlog.agents.training.examples import ExampleEncoder
from inferlog.client.stamps import OFFSET_BITS, stamp_header
from inferlog.pipeline.admin.erasure.cut_filter import CutFilter
from inferlog.pipeline.admin.erasure.erased import ErasureLog
from inferlog.pipeline.admin.erasure.hashes import Finder
from inferlog.pipeline.errors import SetupError, Stop
from inferlog.pipeline.sink.writer import Writer
from inferlog.pipeline.streams import LABELS
from tests.e2e.harness import parse_lines, parse_records, request, response
from tests.pipeline.admin.erasure.test_erase import GONE, WHERE, erase, holders, users, verified
from tests.pipeline.evaluation.labelled import Labelled, label
from tests.pipeline.sink.running import HookedStore, assigned, give, give_records, new_lane
from tests.pipeline.tables.stores import DAY, NOON, event

LATER = int(time.time() * 1000) + DAY
LAYOUTS = ("mly", "rows", "envelope")


class Filtered(Labelled):
    """Commits as a worker does, through the filter."""

    def commit(self, *arguments, **options):
        cuts = CutFilter(ErasureLog(self.store, self.settings.read_hmac_key(if_given=True)))
        plain = Writer.commit

        def filtered(writer, commit, contents):
            cuts.refresh()
            cuts.apply(commit, contents)
            plain(writer, commit, contents)

        with mock.patch.object(Writer, "commit", filtered):
            return super().commit(*arguments, **options)

    def examples(self, examples):
        return self.commit(examples, agent=ExampleEncoder({}), topic="examples")

    def lines(self, folder):
        files = sorted(self.store.files(folder))
        return [
            line
            for path in files
            if len(data := self.store.read(path)) > 20
            for line in parse_lines(path, data)
        ]

    def example_ids(self):
        files = {path: self.store.read(path) for path in sorted(self.store.files("training"))}
        return [one.uid for path, data in files.items() if data for one in parse_records(path, data)]


def sent_later(message):
    """With no time of its own, and one in Kafka that is after any erasure."""
    if isinstance(message, dict):
        message = json.dumps({key: value for key, value in message.items() if key != "time_ms"}).encode()
    return PlainRecord(0, LATER, message)


def half(message):
    return PlainRecord(0, NOON, message.value, key=message.key, headers=message.headers)


def odd_records(value, model):
    """The value in every form that `erase` knows, and in some that it leaves."""
    text, percent = json.dumps(value), "".join(f"%{byte:02X}" for byte in value.encode())
    quoted = value.replace("@", "%40").replace(" ", "+")
    escaped = "".join(f"\\u{ord(letter):04x}" for letter in value)
    requests = [
        *({"user": one} for one in (value, value + "x", f"x {value}", value.upper(), {"of": value}, "ann")),
        {"friend": value},
        {"body": json.dumps({"inner": json.dumps({"user": value}), "user": value})},
        {"body": f"user={quoted}&x=1"},
        {"body": f"<r><user>{value}</user></r>"},
        {"instances": [{"user": "ann"}, {"user": value}]},
        {"dataframe_split": {"columns": ["n", "user"], "data": [[1, value], [2, "bob"]]}},
        f'{{"user":"{escaped}"}}',
        f'{{"user":{text},"user":"ann"}}',
        *([f'{{"user":{value}}}', '{"user":42.00}', '{"user":1.50}'] if value[0].isdigit() else []),
    ]
    body = json.dumps({"user": value}).encode()
    return [
        *(event(one, {"y": [1, 2]}, model) for one in requests),
        *(event(one, {"y": [1, 2]}, model, id=n) for n, one in enumerate(requests)),
        event({"n": 1}, model=model, route=f"/p?user={quoted}"),
        event({"n": 2}, model=model, route=f"/p?ad={percent}"),
        half(request(1, body=body, model=model)),
        half(response(1, model=model)),
        b'{"request":{"user":%b,' % text.encode(),
        gzip.compress(body) + b"cut",
        body.decode().encode("utf-16"),
        b"other",
    ]


@pytest.mark.parametrize("value", ["zoë a@example.org", 'q"\\/x-y.z', "42", "1.5"])
def test_a_worker_leaves_what_an_erasure_would(tmp_path, value):
    models = {layout: {"layout": layout} for layout in LAYOUTS}
    before, after = (Filtered(tmp_path / name, models=models) for name in ("before", "after"))
    erase(before, "--where", f"request.user={value}")
    for logs in (before, after):
        for number, layout in enumerate(LAYOUTS):
            logs.commit(odd_records(value, layout), number)
    assert erase(after, "--where", f"request.user={value}")["rows"]["logs"] > 30
    for folder in ("logs", "dead-letters"):
        assert before.lines(folder) == after.lines(folder) != []
    assert before.sql("FROM m ORDER BY line, row", "mly") == after.sql("FROM m ORDER BY line, row", "mly")
    report = verified(before)
    assert report["problems"] == [] and report["erased"] > 30


@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_is_counted_as_erased(tmp_path, layout):
    logs = Filtered(tmp_path, models={"m": {"layout": layout}})
    erase(logs)
    batches = [event({"user": [GONE, one]}, {"y": [1, 2]}, batch_size=2) for one in ("ann", GONE)]
    logs.commit([event({"user": GONE}), *batches, event({"user": GONE}, model="other"), GONE.encode(), b"x"])
    for user in (GONE, "bob"):
        halves = [request(0, body=json.dumps({"user": user}).encode(), model="m"), response(0, model="m")]
        logs.commit(map(half, halves))
    report = verified(logs)
    assert [report[key] for key in ("problems", "erased", "written", "rejected", "paired")] == [
        [],
        6,
        3,
        1,
        2,
    ]
    assert users(logs) == ["ann", "bob"] and holders(logs) == []


def test_later_calls_enter_unless_they_are_blocked(tmp_path):
    logs = Filtered(tmp_path).commit([event({"user": GONE}), event({"user": "ann"})])
    calls = [event({"user": GONE}, time_ms=time_ms) for time_ms in (NOON, LATER)]
    erase(logs)
    assert users(logs.commit(calls)) == ["ann", GONE]
    with pytest.raises(SetupError, match="no block has"):
        erase(logs, *WHERE, "--unblock")
    erase(logs, *WHERE, "--where", "request.user=bob", "--block")
    assert "blocked too" in logs.run("erase", *WHERE).stderr
    assert users(logs.commit(calls)) == ["ann"]
    erase(logs, *WHERE, "--unblock")
    assert users(logs.commit([*calls, event({"user": "bob"}, time_ms=LATER)])) == ["ann", GONE]


def test_a_dead_letter_that_waited_in_a_spool_is_as_old_as_its_stamp(tmp_path):
    erase(logs := Filtered(tmp_path))
    stamps = [stamp_header(1, NOON << OFFSET_BITS), stamp_header(2, 7, NOON)]
    stamps += [stamp_header(3, LATER << OFFSET_BITS), stamp_header(4, 7)]
    logs.commit(PlainRecord(0, LATER, f"{GONE} {n}".encode(), headers=[one]) for n, one in enumerate(stamps))
    assert [letter["value"] for letter in logs.lines("dead-letters")] == [f"{GONE} 2", f"{GONE} 3"]


def test_an_erasure_of_one_model(tmp_path):
    logs = Filtered(tmp_path)
    erase(logs, *WHERE, "--model", "churn")
    logs.commit(event({"user": GONE}, model=name) for name in ("Churn", "m"))
    assert [path.split("/")[1] for path in holders(logs)] == ["m"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_with_no_times_that_is_sent_again(tmp_path, layout):
    logs = Filtered(tmp_path, models={"m": {"layout": layout}})
    calls = [event({"user": GONE}, id=one) for one in ("a-long-id", 7, 'é"')]
    calls += [b'{"user":"%b",' % GONE.encode()]
    labels = [label(GONE, 1), label("other", f"asked by {GONE}")]
    logs.commit(calls).label(labels)
    erase(logs)
    logs.commit(map(sent_later, calls)).label(map(sent_later, labels))
    logs.commit([sent_later(b'{"time_ms":%d,"user":"%b",' % (NOON, GONE.encode()))])
    assert holders(logs) == [] and verified(logs)["erased"] == 7
    new = [event({"user": GONE, "n": 2}, id=7), event({"user": "ann"}, id="a-long-id"), GONE.encode()]
    logs.commit(map(sent_later, new)).label(
        [sent_later(json.dumps(label(GONE, 0, time_ms=LATER - 1)).encode())]
    )
    assert users(logs) == ["ann", GONE] and verified(logs)["erased"] == 7


def test_labels_and_examples_of_erased_calls(tmp_path):
    def batch(id):
        return event({"user": [GONE, "ann"]}, {"y": [1, 2]}, batch_size=2, id=id)

    logs = Filtered(tmp_path).commit([event({"user": GONE}, id="stored"), batch("batch-1")])
    erase(logs)
    logs.commit([event({"user": GONE}, id="kept-out"), batch("batch-2"), event({"user": "bob"}, id="stays")])
    labels = [label(one, 1) for one in ("stored", "kept-out", "stays")]
    labels += [label("batch-1", [1, 2]), label("batch-2", 1, row=0), label("batch-2", 2, row=1)]
    logs.label(map(sent_later, [*labels, label("stored", 1, model="other")]))
    left = [(one["id"], one["label"]) for one in logs.lines("labels")]
    assert left == [("stays", 1), ("batch-1", [None, 2]), ("batch-2", 2), ("stored", 1)]
    logs.examples(
        sent_later({"dataset": "d", "id": one, "features": [1], "label": 1})
        for one in ("stored", "kept-out", "stays")
    )
    assert logs.example_ids() == ["stays"] and verified(logs)["ok"]
    assert holders(logs, "kept-out") == []


def test_a_short_id_is_kept_out_only_where_it_was_erased(tmp_path):
    examples = [{"dataset": name, "id": "17", "features": [1], "label": 1} for name in ("d", "new")]
    logs = Filtered(tmp_path).commit([event({"user": GONE}, id=17)]).examples(examples[:1])
    erase(logs, "--where", "id=17")
    logs.examples(map(sent_later, examples))
    logs.commit(sent_later(event({"user": user}, id=17)) for user in (GONE, "ann"))
    assert logs.example_ids() == ["17"] and users(logs) == ["ann"]


def test_the_label_of_another_call_whose_id_is_the_value(tmp_path):
    logs = Filtered(tmp_path).commit([event({"user": 42}, id=1), event({"user": 7}, id=42)])
    erase(logs, "--where", "request.user=42")
    assert [one["id"] for one in logs.label([label(1, 0), label(42, 0)]).lines("labels")] == ["42"]


def test_a_label_that_was_stored_before_its_call_was_kept_out(tmp_path):
    logs = Filtered(tmp_path).commit([event({"user": "ann"})]).label([label("late", 1), label("other", 1)])
    erase(logs)
    logs.commit([event({"user": GONE}, id="late")])
    assert erase(logs, "--where", "request.user=bob")["rows"] == {}
    assert erase(logs)["rows"] == {"labels": 1}
    assert [one["id"] for one in logs.lines("labels")] == ["other"]


def test_of_later_records_only_the_ids_are_read(tmp_path, monkeypatch):
    logs = Filtered(tmp_path).commit([event({"user": GONE}, id="erased")])
    erase(logs)
    texts, find = [], Finder.find
    monkeypatch.setattr(
        Finder, "find", lambda self, text, *more: texts.append(text) or find(self, text, *more)
    )
    logs.commit([event({"user": GONE}, id="new", time_ms=LATER)])
    assert texts == [b'"new']


def test_hashes_under_a_key(tmp_path, monkeypatch):
    logs = Filtered(tmp_path, hmac_key="secret", models={"m": {"hmac_fields": ["user"]}})
    logs.commit([event({"user": 7})])
    [pseudonym] = users(logs)
    monkeypatch.setenv("INFERLOG_HMAC_KEY", "secret")
    erase(logs, "--where", "request.user=7")
    assert len(users(logs.commit([event({"user": user}) for user in (7.0, "7", 8)]))) == 1
    assert holders(logs, pseudonym[:32]) == []
    for settings, problem in (({}, "no key is set"), ({"hmac_key": "other"}, "another key is set")):
        with pytest.raises(SetupError, match=problem):
            Filtered(tmp_path, **settings).commit([event({"user": 7})], 1)
    monkeypatch.setenv("INFERLOG_HMAC_KEY", "other")
    with pytest.raises(SetupError, match="another key is set"):
        erase(logs)
    (tmp_path / "_erasures/0.json").write_text("null")
    erase(logs)
    assert len(users(Filtered(tmp_path, hmac_key="other").commit([event({"user": GONE})], 1))) == 1


def test_a_store_with_no_commit_may_be_a_misspelling(tmp_path):
    with pytest.raises(Stop, match="nothing was erased"):
        Filtered(tmp_path / "stor").run("erase", *WHERE, input="")
    assert not (tmp_path / "stor").exists()


def test_a_worker_needs_no_library_of_the_tables():
    code = (
        "import sys, inferlog.pipeline.worker.run; sys.exit(bool({'pyarrow', 'duckdb'} & sys.modules.keys()))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_erasure_between_any_two_store_calls_of_a_worker(tmp_path, monkeypatch):
    monkeypatch.setattr("inferlog.pipeline.admin.erasure.staged.PATIENCE_SECONDS", 0)
    monkeypatch.setattr("signal.signal", lambda *_: None)  # the command runs on the worker's thread
    values = [json.dumps(event({"user": user})).encode() for user in (GONE, "ann")]

    async def work(store):
        """Return whether the worker was fenced."""
        async with assigned(new_lane(store)) as partition:
            await give(partition, values)
        return partition.fenced

    outcomes = set()
    for at in range(100):
        logs, receipts = Labelled(tmp_path / str(at)), []
        hook = lambda number: number == at and receipts.append(erase(logs))  # noqa: B023, E731
        fenced = asyncio.run(work(HookedStore(logs.url, hook)))
        if not receipts:
            break
        assert holders(logs) == [], at
        assert not asyncio.run(work(HookedStore(logs.url)))
        report = verified(logs)
        assert [line["user"] for line in Filtered.lines(logs, "logs")] == ["ann"] and report["ok"], at
        outcomes.add((fenced, report["erased"]))
    assert outcomes == {(False, 1), (True, 1), (False, 0)}


def test_a_cut_of_labels_waits_for_the_calls_that_the_worker_holds(tmp_path):
    logs = Filtered(tmp_path)

    async def work():
        lane = new_lane(logs.store)
        async with assigned(lane) as calls:
            history = json.dumps(event({"user": GONE}, id="held")).encode()
            await give_records(calls, [sent_later(history)])
            erase(logs)
            lane.stream, lane.agent = LABELS, LabelChecker({})
            async with assigned(lane) as labels:
                await give(labels, [json.dumps(label(one, 1)).encode() for one in ("held", "other")])
                labels.filler.cut()
                await asyncio.sleep(0.8)
                assert labels.committer.cuts
                calls.filler.cut()

    asyncio.run(work())
    assert [one["id"] for one in logs.lines("labels")] == ["other"]
