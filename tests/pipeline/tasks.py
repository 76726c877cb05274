"""A store whose jobs can be cut into many tasks, and what the commands make of it."""

import json
import random
import re

from inferlog.pipeline.query import shares, tasks
from inferlog.pipeline.tables import loading
from inferlog.pipeline.training.sets import rows
from tests.pipeline.evaluation.labelled import label
from tests.pipeline.report.weeks import MONDAY, Weeks
from tests.pipeline.tables.stores import DAY, event

DAYS, CALLS = 6, 150


def cut_small(monkeypatch):
    monkeypatch.setattr(loading, "_TASK_LINES", 100)
    monkeypatch.setattr(tasks, "_TASK_ROWS", 2 * CALLS)
    monkeypatch.setattr(shares, "_PIECE_ROWS", 700)
    monkeypatch.setattr(shares, "_LEAST_TASK_ROWS", 1)
    monkeypatch.setattr(rows, "_SORTED_ROWS", 300)


def fill(url, **settings):
    """A column comes late, another widens, a day is sent twice, and one team's answers go wrong."""
    logs, rng, labels = Weeks(url, **settings), random.Random(1), []
    for day in range(DAYS):
        events = []
        for n in range(CALLS):
            team, score = rng.choice("ab"), rng.randrange(100) / 128
            request = {"team": team, "size": n + 0.5 * (day > 3), "odd": "text" if day == 2 else n}
            own = {"id": f"{day}-{n}", "time_ms": MONDAY + day * DAY + n * 60_000}
            own |= {"http_status": 500} if n % 50 == 49 else {}
            events.append(event(request | ({"late": True} if day > 1 else {}), {"score": score}, **own))
            truth = (score >= 0.5) != (team == "b" and day > 3)
            labels += [label(own["id"], int(truth), time_ms=own["time_ms"] + 1000)] * (n % 10 > 0)
        for _ in range(2 if day == 1 else 1):
            logs.commit(events, day % 2)
    return logs.label([*labels, label("0-1", 1, time_ms=MONDAY + DAY), label("nobody", 0)])


def output(logs, *arguments):
    result = logs.run(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def results(logs, *flags, before=lambda: None):
    """Sync, report and make a set. Return all that came of it, without what differs from run to run."""
    found = {}
    for name, arguments in {
        "table sync": [],
        "report": ["m", "--json"],
        "dataset": ["m", "--name", "set", "--where", "request.size > 2"],
    }.items():
        before()
        found[name] = output(logs, name, *arguments, *flags).replace(logs.url, "")
    found["table sync"] = re.sub(r" in version \d+", "", found["table sync"])
    found["dataset"] = json.loads(logs.store.read("manifests/m/set/provenance.json"))
    for split in found["dataset"]["splits"].values():
        del split["prefix"]
    del found["dataset"]["created"], found["dataset"]["table_version"]
    found["rows"] = logs.sql("SELECT to_json(m) FROM m ORDER BY id", sync=False)
    return found
