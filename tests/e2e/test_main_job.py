"""Each record ends in exactly one place."""

import json

import pytest

from tests.e2e.harness import event, example, wait_until

STORES = ["disk", pytest.param("s3", marks=pytest.mark.slow), pytest.param("minio", marks=pytest.mark.tools)]


@pytest.mark.parametrize("store", STORES)
def test_each_record_lands_once_across_a_kill(rig, store, request):
    if store != "disk":
        rig.use_s3(request.getfixturevalue(store))
    rig.settings["logs"]["max_records"] = rig.settings["training"]["max_records"] = 400
    rig.settings["models"] = {"quiet": {"sample_pct": 0}}
    rig.settings["kafka"]["session_timeout"] = 3
    models = ["ctr", "a/b", "quiet"]

    def send(numbers):
        rig.send(rig.events, [event(n, models[n % 3], time_ms=n % 2 * 3_600_000) for n in numbers])
        rig.send(rig.events, [b"broken %d" % numbers[0]])
        rig.send(rig.examples, map(example, numbers))

    send(range(1500))
    worker = rig.worker()
    wait_until(lambda: worker.metric("records_read_total") == 3001 and rig.paths("logs"))
    worker.kill()
    assert 0 < len(rig.lines()) < 1000  # the rest was in its buffers
    send(range(1500, 3000))
    rig.drain()

    assert sorted(line["n"] for line in rig.lines()) == [n for n in range(3000) if n % 3 != 2]
    assert sorted(record.uid for record in rig.records()) == sorted(f"x{n}" for n in range(3000))
    assert sorted(letter["value"] for letter in rig.dead_letters()) == ["broken 0", "broken 1500"]
    commits = [json.loads(line) for line in rig.cli("journal", rig.store).stdout.splitlines()]
    assert sum(counts["sampled_out"] for commit in commits for counts in commit["counts"]) == 1000
    assert {path.rpartition("/")[0] for path in rig.paths("logs")} == {
        f"logs/{model}/dt=1970-01-01/hr={hour}" for model in ("ctr", "a%2Fb") for hour in ("00", "01")
    }
    assert rig.paths("_staging") == []
