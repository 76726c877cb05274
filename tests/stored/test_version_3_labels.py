"""version-3-labels/ was written by the commands. It is never changed or made again.

The model `m` got 60 calls on each of four days, and its `plan` changed on the last. Calls 0 to 5 have labels.
Calls 10 and 70 share the id `customer`, whose label names the time of call 10. There is a label table and an
index of ids. `user-1` was erased, and its call was sent again. An example was sent twice. Of two dead letters
one held a password, and the other was replayed. `report --notify` posted the change of `plan`.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from tests.pipeline.admin.erasure.test_erase import erase, holders
from tests.pipeline.report.test_alerts import hook  # noqa: F401
from tests.pipeline.tables.stores import Logs

STORED = Path(__file__).parent / "version-3-labels"


@pytest.fixture
def logs(tmp_path):
    return Logs(shutil.copytree(STORED, tmp_path / "store"))


def printed(logs, *arguments):
    return json.loads(logs.run(*arguments, "--json").stdout)


def test_its_label_table_is_read_as_it_is_and_erased_from(logs):
    report = printed(logs, "verify", "--deep")
    assert (report["problems"], report["tables"], report["repeated"], report["erased"]) == ([], 2, 1, 1)
    for flags in ([], ["--until", "2026-02-01"]):  # with a time range, the join uses the index of ids
        result = printed(logs, "evaluate", "m", "--no-sync", *flags)
        assert (result["matched"], result["ambiguous"], result["groups"][0]["accuracy"]) == (6, 0, 1)
    assert erase(logs, "--where", "id=call-0")["rows"] == {"logs": 1, "labels": 1}
    assert printed(logs, "evaluate", "m")["matched"] == 5 and not holders(logs, "call-0")
    assert printed(logs, "verify", "--deep")["problems"] == []


def test_what_was_posted_or_replayed_is_not_sent_again(logs, hook):  # noqa: F811
    (folder,) = Path(logs.url, "_notified").iterdir()
    folder.rename(folder.with_name(hashlib.sha256(hook.url.encode()).hexdigest()[:16]))  # the port is new
    assert printed(logs, "report", "m", "--until", "2026-02-04", "--notify", hook.url)["incidents"]
    assert hook.posts == []
    assert "would be sent" not in logs.run("replay", "--reason", "no_data", "--dry-run").stdout
