"""A question about the last days costs about the same, however old the store is."""

import random
import time
from unittest import mock

import pytest

from inferlog.agents.record import PlainRecord
from inferlog.schemas.calls.body import encode
from tests.e2e.flaky_proxy import FlakyProxy
from tests.pipeline.compare.models import write_csv
from tests.pipeline.evaluation.labelled import Labelled, call, label
from tests.pipeline.tables.stores import DAY

NOW = int(time.time() * 1000)


def add_day(logs, age, count, name=""):
    """Commit calls that are `age` days old, and labels for them and for one much older call."""
    chance, start = random.Random(age), NOW - age * DAY - 600_000
    ids = [f"{chance.getrandbits(64):016x}{name}" for _ in range(count)]
    late = f"{random.Random(age * 5 + 9).getrandbits(64):016x}"
    labels = (label(id, int(chance.random() < 0.5)) for id in [*ids, late])
    with mock.patch("time.time", lambda: start / 1000 + 1):
        logs.commit([call(id, chance.random(), {"x": chance.random()}, time_ms=start) for id in ids])
        logs.label([PlainRecord(0, start, encode(one)) for one in labels])
    return ids


def aged_store(folder, server, days, count):
    """Return a synced store in a bucket, and the ids of today's calls. It is made on disk, to save time."""
    local = Labelled(folder)
    for age in reversed(range(days)):
        ids = add_day(local, age, count)
    assert local.run("table sync").exit_code == 0
    logs = Labelled(server.new_bucket(), storage={"endpoint_url": server.endpoint})
    logs.store.each(lambda item: logs.store.write(*item), local.contents().items())
    logs._offsets = local._offsets
    return logs, ids


def commands(folder, ids):
    predictions = write_csv(folder / "predictions.csv", [("id", "y"), *((id, 0.5) for id in ids)])
    return {
        "compare": ["m", "--since", "3d", "--predictions", str(predictions)],
        "show": [ids[0], "--since", "3d"],
        "evaluate": ["m", "--since", "3d"],
        "report": ["m", "--since", "14d"],
    }


def cost(logs, proxy, command, arguments):
    """Return the number of requests of a command, by every client that it has."""
    proxy.requests.clear()
    result = logs.run(command, *arguments, env={"INFERLOG_STORAGE__ENDPOINT_URL": proxy.endpoint})
    assert result.exit_code == 0 or "worse" in result.stdout, result.output
    assert any("/_delta_log/" in request for request in proxy.requests)
    return len(proxy.requests)


@pytest.mark.tools
def test_ten_times_the_history_takes_at_most_half_as_many_requests_more(minio, tmp_path):
    costs = []
    with FlakyProxy(minio.port) as proxy:
        for days in (16, 160):
            logs, ids = aged_store(tmp_path / str(days), minio, days, 10)
            costs.append(own := {})
            for command, arguments in commands(tmp_path, ids).items():
                own[command] = cost(logs, proxy, command, arguments)
            for command, arguments in commands(tmp_path, ids).items():
                add_day(logs, 0, 10, command)
                own[f"{command}, behind"] = cost(logs, proxy, command, arguments)
    young, old = costs
    assert {name: (young[name], old[name]) for name in young if old[name] > 1.5 * young[name]} == {}
