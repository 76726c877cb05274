"""Stores with calls and labels."""

import json

from inferlog.agents.labels.labels import LabelChecker
from tests.pipeline.tables.stores import Logs, event


def call(id, y=0.5, request=None, **more):
    return event({"x": 1} if request is None else request, {"y": y}, id=id, **more)


def label(id, value, **more):
    return {"model": "m", "id": id, "label": value} | more


class Labelled(Logs):
    def label(self, labels, partition=0):
        return self.commit(labels, partition, LabelChecker({}), "labels")

    def evaluate(self, *arguments):
        result = self.run("evaluate", "m", "--json", *arguments)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)


def pairs(folder, predictions, labels, **settings):
    """A store with one call and one label for each pair."""
    logs = Labelled(folder, **settings).commit([call(n, y) for n, y in enumerate(predictions)])
    return logs.label([label(n, value) for n, value in enumerate(labels)])
