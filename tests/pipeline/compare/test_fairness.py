"""Calls that the candidate was trained on, and calls that redaction changed."""

import pytest

from inferlog.pipeline.errors import SetupError
from tests.llm.calls import CASES, response_of
from tests.pipeline.compare.models import Compared, Customers, predictions, serving
from tests.pipeline.training.sets.sets import Made


def test_a_model_that_has_learnt_its_train_split_by_heart_is_found_out(tmp_path):
    people = Customers(600)
    current = people.scores(1)
    logs = people.store(tmp_path / "store", current)
    Made(logs, "--split", "time:50/50", name="v1")
    other = Made(logs, "--split", "time:25/75", "--format", "parquet", name="v2")
    by_heart = predictions(tmp_path, [0.01 + 0.98 * one for one in people.labels[:300]] + current[300:])
    found = logs.compare(*by_heart)
    assert found["verdict"] == "better"
    assert [note.partition(" of these")[0] for note in found["notes"] if note.startswith("Warning")] == [
        "Warning: the train split of the set 'v2' has 150",
        "Warning: the train split of the set 'v1' has 300",
    ]
    found = logs.compare(*by_heart, "--trained-on", "v1", "--trained-on", other.folder)
    assert (found["verdict"], found["left_out"]) == ("same", {"trained_on": 300})
    assert not [
        note for note in logs.compare(*by_heart, "--where", "request.n >= 300")["notes"] if "set" in note
    ]
    with pytest.raises(SetupError, match="'v3' is no training set"):
        logs.compare(*by_heart, "--trained-on", "v3")


def test_the_chats_of_a_train_split_are_not_sent(tmp_path):
    case = next(one for one in CASES.values() if one["status"] == 200 and not one["request"].get("tools"))
    logs = Compared(tmp_path).capture([(case["request"] | {"seed": n}, response_of(case)) for n in range(10)])
    Made(logs, "--format", "chat")
    assert logs.replay(lambda request: response_of(case), "--trained-on", "v1")["calls"] == 2
    assert {request.json["seed"] for request in logs.server.seen} == {8, 9}


def test_requests_that_redaction_changed_are_sent_only_with_against(tmp_path):
    rules = {
        "hmac_fields": ["user"],
        "scrub": ["email"],
        "scrub_patterns": {"order": "#[0-9]+"},
        "drop_outputs": ["z"],
    }
    logs = Compared(tmp_path, models={"m": rules}, hmac_key="k" * 32)
    changed = [{"user": "u1"}, {"text": "a@example.org"}, {"text": "see #12"}, {"api_key": "hunter2hunter2"}]
    logs.capture((request, {"y": 1, "z": 2}) for request in [*changed, {"text": "[sic]"}])
    logs.settings.models["m"].drop_fields = ["age"]
    logs.capture([({"age": 30, "x": 1}, {"y": 1}), ({"x": 2}, {"y": 1})], 5)
    # The command has no settings, so it knows all this from the store.
    found = logs.replay(lambda request: {"y": 1})
    assert found["left_out"] == {"redacted": 6} and [one.json for one in logs.server.seen] == [
        {"text": "[sic]"}
    ]
    with pytest.raises(SetupError, match="2 calls that redaction changed, which only --against can compare"):
        logs.replay(lambda request: {"y": 1}, "--where", "request.x > 0")
    with serving(lambda request: {"y": 1}) as current:
        assert (
            logs.replay(lambda request: {"y": 1}, "--against", current.url)["calls"] == len(current.seen) == 7
        )


def test_an_erased_person_is_not_sent(tmp_path):
    batch = {"instances": [{"user": "ann"}, {"user": "bo"}, {"user": "cy"}]}, {"predictions": [3, 2, 2]}
    logs = (
        Compared(tmp_path).capture([({"instances": [{"user": "ann"}]}, {"predictions": [3]}), batch]).synced()
    )
    assert logs.run("erase", "--where", "request.user=ann", "--yes").exit_code == 0
    found = logs.replay(
        lambda request: {"predictions": [len(one["user"]) for one in request.json["instances"]]}
    )
    assert [request.json for request in logs.server.seen] == [{"instances": [{"user": "bo"}, {"user": "cy"}]}]
    assert (found["rows"], found["agreement"]) == (2, 1)
