"""version-3-lasting/ has what outlasts a command or a process. It is never changed or made again.

For store/, a client sent four calls and dropped one. Then `user-1` was erased, and the day of call 0 expired.
spool/ is what another client left while Kafka was away: calls 4 and 5, and two more that it had to drop.
"""

import json
import shutil
from pathlib import Path

from inferlog.agents.record import PlainRecord
from inferlog_client import Client
from inferlog_client.spool import SpoolSettings
from tests.client.topic import ids
from tests.e2e.harness import event
from tests.pipeline.sink.running import numbers
from tests.pipeline.sink.test_pairing import run
from tests.pipeline.tables.stores import Logs

STORED = Path(__file__).parent / "version-3-lasting"
TIME_MS = 1_769_900_000_000


def test_the_store_still_knows_its_senders_its_losses_its_erasure_and_what_expired(tmp_path):
    root = shutil.copytree(STORED / "store", tmp_path / "store")
    resent = PlainRecord(
        5, TIME_MS, event(3), None, [("inferlog-stamp", b"a33acb36e0200aaf3459e87b1ec001e6")]
    )
    erased = PlainRecord(6, TIME_MS, event(9, request={"n": 9, "user": "user-1"}))
    run(root, [resent, erased, PlainRecord(7, TIME_MS, event(4))], logs={"topics": ["events"]})
    report = json.loads(Logs(root).run("verify", "--deep", "--json").stdout)
    assert numbers(root) == [2, 3, 4] and [problem["kind"] for problem in report["problems"]] == ["lost"]
    assert (report["lost"], report["repeated"], report["erased"]) == (1, 1, 1)


def test_a_spool_is_sent_by_a_later_release(rig, tmp_path):
    shutil.copytree(STORED / "spool", SpoolSettings(str(tmp_path)).folder([rig.address], rig.events))
    assert Client(rig.address, events_topic=rig.events, spool=tmp_path).close(60)
    assert ids(rig) == ["call-4", "call-5"]
    rig.drain("--agent", "logs")
    assert json.loads(rig.cli("status", rig.store, "--json").stdout)["lost"] == 2
