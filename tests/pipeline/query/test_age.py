"""A question about the last days costs about the same, however old the store is."""

import random
import time
from unittest import mock

import pytest

from inferlog.agents.record import PlainRecord
from inferlog.pipeline.report.volume_checks import HISTORY_MS
from inferlog.pipeline.tables.draft import day_of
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
    late = f"{random.Random(age * 5 + 10).getrandbits(64):016x}"
    labels = (label(id, int(chance.random() < 0.5)) for id in [*ids, late])
    with mock.patch("time.time", lambda: start / 1000 + 1):
        logs.commit([call(id, chance.random(), {"x": chance.random()}, time_ms=start) for id in ids])
        logs.label([PlainRecord(0, start, encode(one)) for one in labels])
    return ids


def aged_store(folder, server, ages, count):
    """Return a synced store in a bucket, and the ids of today's calls. It is made on disk, to save time."""
    local = Labelled(folder)
    for age in reversed(ages):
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


def requests_of(logs, proxy, command, arguments):
    """Return the requests of a command, by every client that it has."""
    proxy.requests.clear()
    result = logs.run(command, *arguments, env={"INFERLOG_STORAGE__ENDPOINT_URL": proxy.endpoint})
    assert result.exit_code == 0 or "worse" in result.stdout, result.output
    assert any("/_delta_log/" in request for request in proxy.requests)
    return list(proxy.requests)


def assert_costs_stay(minio, folder, step, count, behind):
    """Compare stores of 15 and 150 days with calls on every `step`th, both synced and a commit behind."""
    costs = []
    with FlakyProxy(minio.port) as proxy:
        for days in (15, 150):
            logs, ids = aged_store(folder / str(days), minio, range(0, days, step), 10)
            costs.append(own := {})
            for command, arguments in (lines := commands(folder, ids)).items():
                own[command] = count(command, requests_of(logs, proxy, command, arguments))
            for command in behind:
                add_day(logs, 0, 10, command)
                own[f"{command}, behind"] = count(command, requests_of(logs, proxy, command, lines[command]))
    young, old = costs
    print({name: (young[name], old[name]) for name in young})
    assert {name: (young[name], old[name]) for name in young if old[name] > 1.5 * young[name]} == {}


@pytest.mark.tools
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_ten_times_the_history_takes_at_most_half_as_many_requests_more(minio, tmp_path):
    behind = ["compare", "show", "evaluate", "report"]
    assert_costs_stay(minio, tmp_path, 1, lambda command, requests: len(requests), behind)


@pytest.mark.tools
def test_so_it_does_with_calls_on_few_days_but_for_a_reports_look_at_earlier_pauses(minio, tmp_path):
    """With so few files in its range, the 100 days before it can be over a third of a report's requests."""
    earlier = [f"/tables/m/date%3D{day_of(NOW - age * DAY)}/" for age in range(15, 16 + HISTORY_MS // DAY)]

    def count(command, requests):
        return sum(command != "report" or not any(day in one for day in earlier) for one in requests)

    assert_costs_stay(minio, tmp_path, 5, count, ["compare", "show"])
