"""Dead letters go back to their topic whole, and once."""

import json

from tests.e2e.harness import event, example


def test_replay_after_mending_a_setting(rig):
    rig.settings["datasets"] = {"digits": {"width": 3}}
    rig.send(rig.examples, map(example, range(5)), partition=1, key=b"k")
    rig.send(rig.events, [b"\xff{", None], partition=1, key=b"\xfe", headers=[("trace", b"7")])
    rig.send(rig.events, [event(0, request="{")])
    rig.drain()

    def replay(*flags, status=0):
        return rig.cli("replay", rig.store, *flags, status=status).stdout

    assert replay("--dry-run", "--reason", "bad_example") == f"{rig.examples}, bad_example: 5 would be sent\n"
    assert replay("--until", "2020-01-01") == "No dead letters match.\n"
    assert replay("--reason", "bad_example", "--since", "1h") == f"{rig.examples}, bad_example: 5 sent\n"
    assert "bad_example: 5 skipped: sent before" in replay("--reason", "bad_example", "--reason", "bad_event")
    lag = json.loads(rig.cli("verify", rig.store, "--broker", rig.address, "--json").stdout)["lag"]
    behind = {(entry["topic"], entry["partition"]): entry["behind"] for entry in lag if entry["behind"]}
    assert behind == {(rig.events, 1): 1, (rig.examples, 1): 5}

    del rig.settings["datasets"]
    rig.drain()
    assert [record.uid for record in rig.records()] == [f"x{n}" for n in range(5)]
    first, again = [letter for letter in rig.dead_letters() if letter["reason"] == "bad_event"]
    same = ("key", "value", "partition", "timestamp_ms")
    assert [again[name] for name in same] == [first[name] for name in same]
    assert again["headers"][0] == ["trace", "7"] and again["replayed"]

    outcomes = replay()
    assert "no_end: 1 sent" in outcomes and "no_data: 1 skipped: no value" in outcomes
    assert "bad_event: 1 skipped: rejected again" in outcomes
    assert "bad_event: 1 sent" in replay("--again")

    next(
        rig.folder.glob(f"store/_replays/{rig.examples}/**/*.done")
    ).unlink()  # as if a replay had been killed
    assert "5 not sent: a replay that was cut off" in replay(status=1)
