"""Stores with days of calls."""

import json
import random

from tests.pipeline.evaluation.labelled import Labelled
from tests.pipeline.tables.stores import DAY, event

MONDAY = 1_767_571_200_000  # 2026-01-05


class Weeks(Labelled):
    def __init__(self, url, **settings):
        super().__init__(url, **{"models": {"*": {"layout": "envelope"}}} | settings)

    def fill(self, days, make, calls=300, length=DAY):
        """`make(day, random)` gives the members of an event. `calls` can be a list, by day."""
        rng, events = random.Random(1), []
        for day in range(days):
            count = calls if isinstance(calls, int) else calls[day]
            for n in range(count):
                own = {"id": f"{day}-{n}", "time_ms": MONDAY + day * length + n * length // count}
                events.append(event({"x": 1}) | own | make(day, rng))
        self.events = events
        return self.commit(events)

    def report(self, *arguments):
        result = self.run("report", "m", "--json", *arguments)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    def found(self, *arguments):
        return [(one["kind"], one["date"], one["column"]) for one in self.report(*arguments)["findings"]]

    def sentences(self, *arguments):
        return [one["sentence"] for one in self.report(*arguments)["findings"]]
