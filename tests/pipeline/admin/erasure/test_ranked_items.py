"""Erasing a ranker's rows, and the labels that name their items."""

import pytest

from inferlog.pipeline.admin.erasure.labels_and_letters import Labels
from inferlog.pipeline.admin.erasure.search import Search
from inferlog.pipeline.admin.erasure.target import Target
from inferlog.schemas.journal.commit_pb2 import File
from tests.pipeline.admin.erasure.test_erase import GONE, erase, holders
from tests.pipeline.admin.erasure.test_lasting import LAYOUTS, Filtered, sent_later
from tests.pipeline.evaluation.labelled import label
from tests.pipeline.query.test_join import joined
from tests.pipeline.rankers import ranking


def with_seller(id, **more):
    call = ranking(id, {1: 0.1, 2: 0.9, 3: 0.5}, **more)
    call["request"]["items"][1]["seller"] = GONE
    return call


def items(logs):
    return [(line["id"], line["item"]) for line in logs.lines("labels")]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_label_goes_with_the_row_of_its_item_also_if_it_comes_later(tmp_path, layout):
    logs = Filtered(tmp_path, models={"m": {"layout": layout}})
    logs.commit([with_seller("a"), ranking("b", {1: 0.1, 2: 0.9})])
    logs.label([label("a", 1, item=1), label("a", 1, item=2), label("b", 1, item=2)])
    erase(logs, "--where", f"request.seller={GONE}")
    logs.label([sent_later(label("a", 2, item=2)), sent_later(label("a", 3, item=3))])
    assert items(logs) == [("a", "1"), ("b", "2"), ("a", "3")] and not holders(logs)
    assert joined(logs)[0] == {("a", 0): 1, ("a", 2): 3, ("b", 1): 1}
    assert logs.sql("SELECT outputs.rank FROM m WHERE id = 'a' ORDER BY row") == [(3,), (2,)]


def test_all_labels_go_with_a_whole_call_and_an_items_labels_with_the_item(tmp_path):
    logs = Filtered(tmp_path).commit(
        [ranking("a", {1: 0.1, 2: 0.9}, user=GONE), ranking("b", {1: 0.1, 2: 0.9})]
    )
    logs.label([label(id, 1, item=item) for id in ("a", "b", "not logged") for item in (1, 2, 404)])
    erase(logs)
    erase(logs, "--where", "request.item_id=2")
    assert items(logs) == [("b", "1"), ("b", "404"), ("not logged", "1"), ("not logged", "404")]


@pytest.mark.parametrize("path", ["request.seller", "request.items.seller"])
def test_a_path_finds_an_item_whether_or_not_its_call_was_split(tmp_path, path):
    logs = Filtered(tmp_path, models={name: {"layout": name} for name in LAYOUTS})
    for name in LAYOUTS:
        empty = with_seller("c", model=name, top=0)
        logs.commit(
            [
                with_seller("a", model=name),
                with_seller("b", model=name, error="boom") | {"outputs": {}},
                empty,
            ]
        )
    erase(logs, "--where", f"{path}={GONE}")
    assert (
        not holders(logs) and [logs.sql("SELECT count(*) FROM m", name) for name in LAYOUTS] == [[(2,)]] * 3
    )


def test_a_label_with_the_id_of_an_erased_answer_goes():
    search = Search(Target("request.user", [GONE], b""), [], lambda path: None)
    search.add_call("m", {"id": "a", "row": 0, "response_id": "chatcmpl-1"})
    kept, gone = (b'{"model":"m","id":"chatcmpl-%d","label":1}\n' % number for number in (2, 1))
    assert Labels(search).clean(File(path="labels/m/a.jsonl"), gone + kept).data == kept
