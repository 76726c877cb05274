"""Page by page, a model has the rows and the labels that one selection of everything has."""

import random
from dataclasses import replace

import pytest

from inferlog.pipeline.query import paging
from inferlog.pipeline.query.labels import LabelSource
from inferlog.pipeline.query.paging import Pager, order
from inferlog.pipeline.query.selection import Selection, label_equals, with_label_json
from inferlog.pipeline.query.workspace import Workspace
from tests.pipeline.evaluation.labelled import Labelled, call, label
from tests.pipeline.query.test_reach import add_tangle
from tests.pipeline.tables.stores import DAY, NOON

COLUMNS = "file, line, row, label::VARCHAR"


def paged(pager, size, after=None, newer=False):
    rows = []
    while True:
        page = pager.page(size, after, newer)
        own = pager.workspace.rows(f"SELECT {COLUMNS} FROM {page.view}")
        rows = own + rows if newer else rows + own
        if not page.has_more:
            return rows, page
        after = page.positions[0 if newer else -1]


def selected(pager, where=None):
    view = Selection("m", pager.times, where, pager.labels).run(pager.workspace).view
    return pager.workspace.rows(f"SELECT {COLUMNS} FROM {view} ORDER BY {order()}")


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_tangled_ids_and_labels(tmp_path, seed, monkeypatch):
    logs = add_tangle(Labelled(tmp_path, models={"m": {"layout": "envelope"}}), random.Random(seed))
    with Workspace(logs.tables()) as workspace:
        pager = Pager(workspace, "m", LabelSource(), range(NOON + DAY, NOON + 11 * DAY + 1))
        rows, last = paged(pager, 37)
        assert rows == selected(pager) and pager.count() == len(rows) > 100
        assert paged(pager, 70, last.positions[-1], newer=True)[0] == rows[:-1]

        monkeypatch.setattr(paging, "_FIRST_LABELLED", 1)
        monkeypatch.setattr(paging, "_GROWTH", 2)
        monkeypatch.setattr(paging, "_FEW_LABELS", 150)
        labelled = replace(pager, label_where="label_json NOTNULL", needed_label="true")
        expected = [row for row in rows if row[3]]
        assert paged(labelled, 20)[0] == expected and labelled.count() == len(expected) > 20
        # A negative label is the second item of a list, which a batch's second row gets.
        for value in (min(row[3] for row in expected), next(row[3] for row in expected if row[3].isdigit())):
            one = replace(
                pager, label_where=with_label_json(label_equals(value)), needed_label=label_equals(value)
            )
            assert paged(one, 20)[0] == [row for row in rows if row[3] == value]


@pytest.mark.parametrize(
    "source", [LabelSource(join_on="order"), LabelSource(missing=0), LabelSource(member="a")]
)
def test_the_options_for_labels(tmp_path, source):
    calls = [call(n, request={"order": n % 7}, time_ms=NOON + n * DAY // 4) for n in range(20)]
    labels = [label(n, {"a": n % 2} if source.member else n % 2) for n in range(5)]
    with Workspace(Labelled(tmp_path).commit(calls).label(labels).tables()) as workspace:
        pager = Pager(workspace, "m", source)
        assert paged(pager, 8)[0] == selected(pager)
        zeros = replace(pager, label_where=with_label_json(label_equals("0")), needed_label=label_equals("0"))
        assert paged(zeros, 50)[0] == selected(pager, "label=0") != []


def test_the_first_page_opens_only_the_last_days_files(tmp_path):
    logs = Labelled(tmp_path).commit([call(n, time_ms=NOON + n // 5 * DAY) for n in range(50)])
    with Workspace(logs.tables()) as workspace:
        for part in (table := workspace.table_of("m")).parts[:-1]:
            logs.store.delete(f"{table.folder}/{part.path}")
        assert [one.id for one in Pager(workspace, "m", LabelSource()).page(2).positions] == ["49", "48"]
