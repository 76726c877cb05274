"""A training set or a snapshot that is made while an erasure runs is clean, or its command stops."""

import pytest

from inferlog.agents.training.examples import ExampleEncoder
from inferlog.pipeline.admin.erasure.erasure import Erasure
from inferlog.pipeline.errors import Stop
from inferlog.pipeline.training.snapshot import Snapshot
from tests.pipeline.admin.erasure.test_erase import GONE, erase, holders, verified
from tests.pipeline.evaluation.labelled import Labelled, call, label

COMMANDS = [
    ("dataset", "m", "--name", "v1", "--split", "time:100"),
    ("manifest", "d", "--shard-size", "1MiB"),
]


@pytest.fixture
def logs(tmp_path):
    people = {"the-call": GONE, "another": "ann"}
    logs = Labelled(tmp_path).commit(call(id, request={"user": user}) for id, user in people.items())
    examples = ({"dataset": "d", "id": id, "features": [1], "label": 1} for id in people)
    return logs.label(label(id, 1) for id in people).commit(examples, 0, ExampleEncoder({}), "examples")


@pytest.mark.parametrize("step", ["begin", "rewrite", "end"])
def test_a_set_that_is_made_before_a_step_of_the_erasure(logs, monkeypatch, step):
    original, stopped = getattr(Erasure, step), []

    def after_the_sets(*arguments):
        for command in COMMANDS:
            try:
                assert logs.run(*command).exit_code == 0
            except Stop:
                stopped.append(command)
        return original(*arguments)

    monkeypatch.setattr(Erasure, step, after_the_sets)
    rows = erase(logs)["rows"]
    assert (stopped, rows.get("manifests")) == (([], 2) if step == "begin" else (COMMANDS, None))
    assert holders(logs) == holders(logs, "the-call") == [] and verified(logs)["ok"]


def test_a_snapshot_is_given_up_if_an_erasure_overtakes_it(logs, monkeypatch):
    repack = Snapshot._repack
    monkeypatch.setattr(Snapshot, "_repack", lambda *given: repack(*given) or erase(logs))
    with pytest.raises(Stop, match="an erasure ran meanwhile"):
        logs.run(*COMMANDS[1])
    assert logs.store.files("manifests") == {}
