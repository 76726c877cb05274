"""These two stores were written by the commands, and are never changed or made again.

version-2-chats/ is by commit 077af3e. Its model `chat` got each of the example calls twice, as `old-…` and
`new-…`, and `churn` got two plain calls. The tables were synced, and then the logs of `old` were deleted.

version-3-calls/ has those examples as `c-…`, two uploads of which `bob`'s was erased, a ranking with a label
for an item, a CSV body in two layouts, and a call that came in pieces.
"""

import json
import shutil
from pathlib import Path

import pytest

from inferlog.schemas.calls.writing import write_request
from tests.llm.calls import CASES
from tests.pipeline.admin.erasure.test_erase import verified
from tests.pipeline.evaluation.labelled import Labelled
from tests.pipeline.tables.stores import event
from tests.pipeline.test_files import picture, stored
from tests.pipeline.test_parts_agree import table_rows


def copy_of(name, folder):
    return Labelled(shutil.copytree(Path(__file__).parent / name, folder / "store"))


def check_chats(logs, prefix, names=CASES):
    rows = table_rows(logs, "chat")
    for name in names:
        [row], expect = rows[f"{prefix}-{name}"], CASES[name]["expect"]
        assert [one["role"] for one in row["messages"]] == expect["roles"], name
        assert row.get("outputs", {}).get("content") == expect.get("content"), name


def test_the_tables_of_the_last_release_gain_the_new_columns_and_keep_all_rows(tmp_path):
    logs = copy_of("version-2-chats", tmp_path)
    assert logs.sql("SELECT count(*) FROM m", "chat", sync=False) == [(2 * len(CASES),)]
    check_chats(logs, "old", CASES.keys() - {"openai-content-chunks"})  # which was logged as a list of parts
    rows = table_rows(logs, "chat")
    for name in CASES:  # the first is made from the old table, and the second from its log
        [old], [new] = rows[f"old-{name}"], rows[f"new-{name}"]
        assert old | {"id": new["id"], "time": new["time"]} == new
    query = "SELECT DISTINCT response_id, outputs.prompt_tokens FROM m WHERE id LIKE '%-anthropic-stream'"
    assert logs.sql(query, "chat") == [(CASES["anthropic-stream"]["expect"]["response_id"], 310)]
    query = "SELECT id, request.age, response_id, form, messages FROM m ORDER BY 2"
    assert logs.sql(query, "churn") == [("old", 30, None, None, None), ("new", 31, None, None, None)]
    assert {"response_id", "form", "messages"} < set(logs.tables().table("churn").schema.names)
    logs.commit([event({"instances": [{"age": 32}]}, model="churn", id="next")], partition=1)
    assert [json.loads(row[3] or "{}").get("rows") for row in logs.sql(query, "churn")] == [
        None,
        None,
        "records",
    ]
    assert logs.sql("SELECT count(*) FROM m", "chat") == [(2 * len(CASES),)]
    assert [one for one in verified(logs)["problems"] if "/logs/" not in one["path"]] == []


@pytest.mark.parametrize("from_logs", [False, True])
def test_chats_files_forms_and_items_open(tmp_path, from_logs):
    logs = copy_of("version-3-calls", tmp_path)
    if from_logs:
        shutil.rmtree(Path(logs.url, "tables"))
    check_chats(logs, "c")
    [(path,)] = logs.sql("SELECT request.image.path FROM m", "pictures")
    assert stored(logs) == [logs.store.read(path)] == [picture("ann")]
    assert logs.sql("SELECT length(request.text) FROM m", "large") == [(1_200_000,)]
    for model in ("csv", "flat"):
        rows = table_rows(logs, model)["t"]
        written = write_request([row["request"] for row in rows], rows[0]["form"], logs.store.read)
        assert written.data == b"age;plan\n30;gold\n41;free\n"
    judged = logs.run("evaluate", "ranker", "--task", "ranking", "--missing-label", "0", "--json")
    assert json.loads(judged.stdout)["groups"][0]["mrr"] == 1
    assert verified(logs)["ok"]
