"""A join that reads only what a time range needs gives each row the label that a join of everything gives."""

import random
from dataclasses import replace
from datetime import date

import numpy as np
import pytest

from inferlog.agents.record import PlainRecord
from inferlog.pipeline.query.join import Join
from inferlog.pipeline.query.labels import LabelSource, NoLabelsYet
from inferlog.pipeline.query.reach import reach_of
from inferlog.pipeline.query.selection import Selection
from inferlog.pipeline.query.sql import ALL_TIMES
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.tables import id_index
from inferlog.pipeline.tables.id_index import IdIndex, hashes_of
from inferlog.pipeline.tables.parts import read_part
from inferlog.schemas.calls.body import encode
from tests.pipeline.evaluation.labelled import Labelled, call, label
from tests.pipeline.tables.stores import DAY, NOON

DAYS = 12


def arriving(day, message):
    return PlainRecord(0, NOON + day * DAY, encode(message))


def add_tangle(logs, chance):
    """Commit calls and labels whose ids, answers' ids and times cross in every way."""

    def time():
        return NOON + chance.randrange(DAYS) * DAY + chance.randrange(2)

    calls = []
    for _ in range(150):
        more = chance.choice(
            [{}] * 4
            + [{"http_status": 500}, {"response_id": f"r{chance.randrange(40)}"}]
            + [{"response_id": str(chance.randrange(200))}]
        )
        one = call(chance.randrange(200), request={"x": chance.randrange(2)}, time_ms=time(), **more)
        is_batch = chance.random() < 0.1
        calls.append(
            one | {"request": {"x": [1, 2]}, "outputs": {"y": [3, 4]}, "batch_size": 2} if is_batch else one
        )
    labels = []
    for number in range(200):
        own = chance.choice(calls)
        id = chance.choice([own["id"], own["id"], own.get("response_id", f"unknown {number}")])
        more = chance.choice([{}, {}, {"time_ms": time()}, {"call_time_ms": own["time_ms"]}, {"row": 1}])
        value = chance.choice([number, number, None, [number, -number]])
        labels.append(arriving(chance.randrange(DAYS), label(id, value, **more)))
    return logs.commit(calls).label(labels)


def outcome(workspace, times, read_times):
    table, source = workspace.table_of("m"), LabelSource()
    reach = reach_of(workspace, table, source.load(workspace, "m", None, print), read_times, "true")
    labels = source.for_join(workspace, reach.labels)
    join = Join(workspace, reach.calls, table, times, labels, source, reach.is_elsewhere)
    return workspace.rows(f"SELECT file, line, row, label FROM {join.view} ORDER BY ALL"), join.counts


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))])
def test_rows_get_the_labels_that_a_join_of_everything_gives(tmp_path, seed):
    chance = random.Random(seed)
    logs = add_tangle(Labelled(tmp_path, models={"m": {"layout": "envelope"}}), chance)
    if is_private := bool(seed % 2):  # with some parts that the index has, and some that it lacks
        logs.run("table sync")
        logs.commit([call(n, request={"x": 0}, time_ms=NOON + DAY) for n in range(9)])
        logs.label([arriving(2, label(n, "new")) for n in range(9)])
    with Workspace(logs.tables(), read_only=is_private) as workspace:
        for _ in range(2):
            start = NOON + chance.randrange(3, DAYS - 1) * DAY + chance.randrange(2)
            times = range(start, start + 2 * DAY)
            (rows, counts), (all_rows, all_counts) = (
                outcome(workspace, times, one) for one in (times, ALL_TIMES)
            )
            assert rows == all_rows and counts.matched and counts.replaced == all_counts.replaced
            assert counts.labels < all_counts.labels and counts.unknown_ids <= all_counts.unknown_ids


@pytest.fixture
def logs(tmp_path):
    """A call on each of nine days, whose label comes two days later."""
    logs = Labelled(tmp_path).commit([call(f"c{day}", time_ms=NOON + day * DAY) for day in range(9)])
    return logs.label([arriving(day + 2, label(f"c{day}", day % 2)) for day in range(9)])


def test_labels_of_earlier_calls_are_told_from_unknown_ids_without_reading_those_calls(logs, tmp_path):
    logs.label([arriving(8, label("stranger", 1))]).run("table sync")
    for path in tmp_path.glob("tables/*/date=2026-02-0[1-6]/*"):
        path.unlink()
    found = logs.evaluate("--since", "2026-02-07")
    assert [found[name] for name in ("matched", "labels", "outside_range", "unknown_ids")] == [2, 5, 2, 1]


def test_a_range_after_the_last_label_has_none_yet(logs):
    logs.commit([call("new", time_ms=NOON + 20 * DAY)])
    selection = Selection("m", range(NOON + 19 * DAY, ALL_TIMES.stop), labels=LabelSource())
    with Workspace(logs.tables()) as workspace, pytest.raises(NoLabelsYet):
        selection.run(workspace)


def test_a_label_for_a_fields_value_may_be_older_than_the_range(logs):
    logs.label([arriving(0, label(1, "every call has this x"))])
    selection = Selection("m", range(NOON + 8 * DAY, ALL_TIMES.stop), labels=LabelSource(join_on="x"))
    with Workspace(logs.tables()) as workspace:
        assert (
            replace(selection, where="label = 'every call has this x'").run(workspace).join.counts.matched
            == 1
        )


@pytest.mark.parametrize("harm", ["none", "deleted", "cut", "changed", "other hashes"])
def test_the_index_finds_what_the_parts_have_whatever_became_of_its_files(tmp_path, monkeypatch, harm):
    for name, size in {"_GROUP_IDS": 16, "_GROUPS_AT_ONCE": 2, "_TINY_IDS": 20, "_FULL_IDS": 150}.items():
        monkeypatch.setattr(id_index, name, size)
    logs, chance = Labelled(tmp_path), random.Random(0)
    for days in ([0, 1, 2, 3, 4], [5, 6], [5]):
        logs.commit([call(chance.randrange(500), time_ms=NOON + day * DAY) for day in days * 50])
        (tables := logs.tables()).id_index(table := tables.table("m"))
    paths = sorted(tmp_path.glob("tables/m/_ids/*"))
    assert len(paths) > 1 and not IdIndex(table).is_behind(date.max)
    data = paths[0].read_bytes()
    if harm == "deleted":
        paths[0].unlink()
    elif harm == "other hashes":
        monkeypatch.setattr(id_index, "_hash_samples", lambda: [1])
    elif harm != "none":
        paths[0].write_bytes(data[:-9] if harm == "cut" else data[:99] + bytes(9) + data[108:])
    held = {part: hashes_of(next(read_part(table, part))["id"]) for part in table.parts[1:]}
    for count in (1, 5, 300):
        wanted = np.array([*chance.choices(np.concatenate(list(held.values())), k=count), 7])
        found = {part: set(some) for part, some in IdIndex(table).find(wanted, held).items()}
        assert found == {part: shared for part, some in held.items() if (shared := set(some) & set(wanted))}
