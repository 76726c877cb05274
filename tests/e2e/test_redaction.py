"""A planted secret reaches no object and no log, and a redacted dead letter can still be replayed."""

import base64
import gzip
import hmac
import json

from tests.e2e.harness import event

SECRET, KEY = "s3cr3t-4111111111111111", "the-hmac-key"
REQUEST = {"user": {"email": SECRET}, "items": [{"card": SECRET, "sku": 1}]}


def test_a_planted_secret_is_nowhere(rig, s3, monkeypatch):
    rig.use_s3(s3)
    rules = {"hmac_fields": ["user.email"], "drop_fields": ["items.card"], "drop_outputs": ["echo"]}
    rig.settings["models"] = {"ctr": rules}
    assert "INFERLOG_HMAC_KEY" in rig.drain(status=2).stderr
    monkeypatch.setenv("INFERLOG_HMAC_KEY", KEY)
    good = event(0, request=REQUEST, outputs={"echo": SECRET, "y": 1})
    # Fine in the rows layout, so that a change of settings and a replay can bring it in.
    uneven = event(1, request=REQUEST, outputs={"echo": SECRET, "y": [[1], [2]]})
    broken = [
        good[:-5],
        SECRET.encode(),
        b"\xff" + good,
        event(2, request=json.dumps(REQUEST)[:-1]),
        event(3, request=REQUEST, time_ms=SECRET),
        event(4, request=REQUEST, outputs={"y": {"dtype": SECRET, "shape": [], "base64": ""}}),
        event(5, model=SECRET * 10, request=REQUEST),
    ]
    values = [good, uneven, event(6, model="open"), *broken]
    rig.send(rig.events, values, partition=0, key=SECRET.encode(), headers=[(SECRET, SECRET.encode())])
    runs = [rig.drain()]
    assert [(letter["offset"], letter["redacted"]) for letter in rig.dead_letters()] == [
        (offset, True) for offset in (1, *range(3, 10))
    ]

    rig.settings["models"] = {"ctr": rules | {"layout": "rows"}}
    runs += [rig.cli("replay", rig.store), rig.drain(), rig.cli("status", rig.store)]
    runs.append(rig.cli("shape", "-", stdin=b"\n".join(values).decode("latin-1"), status=1))

    pseudonym = hmac.new(KEY.encode(), SECRET.encode(), "sha256").hexdigest()
    assert [(line["event_id"], line["user"], line["y"]) for line in rig.lines("logs/ctr")] == [
        ("e0", {"email": pseudonym}, 1),
        ("e1", {"email": pseudonym}, [1, 2]),
    ]
    assert len(rig.dead_letters()) == 1 + 2 * len(broken)
    assert {path.split("/")[0] for path in rig.paths()} >= {"logs", "dead-letters", "_journal"}
    seen = [(done.stdout + done.stderr).encode() for done in runs]
    for path in rig.paths():
        seen += [path.encode(), gzip.decompress(rig.read(path)) if path.endswith(".gz") else rig.read(path)]
    # In base64 a text has three spellings, by where it starts.
    encoded = [base64.b64encode(SECRET.encode()[skip:])[:20] for skip in range(3)]
    for needle in (SECRET.encode(), KEY.encode(), *encoded):
        assert not [text for text in seen if needle in text]


def test_a_rule_that_never_matches_is_counted_and_warned_of(rig):
    rig.settings["models"] = {"ctr": {"drop_fields": ["n", "emial"]}}
    rig.send(rig.events, map(event, range(3)))
    warnings = [line for line in rig.drain().stderr.splitlines() if "never matched in 3 calls" in line]
    assert len(warnings) == 1 and "emial" in warnings[0]
    [model] = json.loads(rig.cli("status", rig.store, "--json").stdout)["models"]
    assert sorted(model["redacted"].values()) == [0, 3]


def test_an_event_on_the_wrong_topic_leaves_no_value_and_a_label_is_scrubbed(rig):
    rig.settings["models"] = {"ctr": {"drop_fields": ["user"], "scrub": ["email"]}}
    rig.send(rig.examples, [event(0, request=REQUEST), event(1, request=REQUEST, dataset="d")])
    rig.create_topic(rig.labels)
    rig.send(rig.labels, [json.dumps({"model": "ctr", "id": "e0", "label": "ask jo@example.org"}).encode()])
    rig.drain()
    assert [(letter["value"], letter["redacted"]) for letter in rig.dead_letters()] == [(None, True)] * 2
    assert [line["label"] for line in rig.lines("labels")] == ["ask [email]"]


def test_with_no_setting_a_credential_is_nowhere_and_its_dead_letter_can_be_replayed(rig):
    request = {"parameters": {"headers": {"authorization": f"Bearer {SECRET}"}}}
    uneven = {"y": [[1], [2]]}
    values = [event(0, request=request), event(1, request=request, outputs=uneven), event(2, outputs=uneven)]
    rig.send(rig.events, values, partition=0)
    rig.drain()
    assert [letter["value"] is None for letter in rig.dead_letters()] == [True, False]
    rig.settings["models"] = {"ctr": {"layout": "rows"}}
    rig.cli("replay", rig.store)
    rig.drain()
    assert [line.get("parameters") for line in rig.lines()] == [
        *[{"headers": {"authorization": "[secret]"}}] * 2,
        None,
    ]
    [model] = json.loads(rig.cli("status", rig.store, "--json").stdout)["models"]
    assert model["redacted"] == {"secret": 2}
