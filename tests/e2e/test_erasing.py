"""An erasure, with workers that are behind."""

import json

from tests.e2e.harness import event, example

WHERE = ("--where", "request.n=1", "--yes")


def test_a_backlog_and_a_file_that_is_sent_again(rig, monkeypatch):
    rig.create_topic(rig.labels)
    calls = [event(number, id=f"call-{number}") for number in range(3)]

    def send():
        rig.send(rig.events, calls)
        labels = ({"model": "ctr", "id": f"call-{number}", "label": 1} for number in range(3))
        rig.send(rig.labels, [json.dumps(label).encode() for label in labels])
        rig.send(rig.examples, [example(number, id=f"call-{number}") for number in range(3)])

    send()
    with monkeypatch.context() as patch:
        patch.setenv("INFERLOG_HMAC_KEY", "secret")
        rig.cli("erase", rig.store, *WHERE)
    assert "INFERLOG_HMAC_KEY" in rig.drain(status=2).stderr
    rig.settings["hmac_key_file"] = str(key := rig.folder / "key")
    key.write_text("secret")
    rig.drain()
    send()
    rig.send(rig.events, [event(1, id="a-later-call")])
    rig.drain()
    ids = [line["event_id"] for line in rig.lines()] + [line["id"] for line in rig.lines("labels")]
    assert {*ids, *(record.uid for record in rig.records())} == {"call-0", "call-2", "a-later-call"}
    assert json.loads(rig.cli("verify", rig.store, "--deep", "--json").stdout)["erased"] == 6
