import json
import re
import struct
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.kafka.connection import client_options, run_loop, why_unreadable
from inferlog.pipeline.kafka.offsets import read_offset_ranges
from inferlog.pipeline.kafka.send import Message, send_all
from inferlog.pipeline.local.broker import free_port
from inferlog.pipeline.settings import Settings
from tests.e2e.harness import Rig, event, example
from tests.e2e.secure_broker import PASSWORD, WAYS

OPERATIONS = Path(__file__).parents[2] / "docs" / "operations.md"


@pytest.fixture
def rig(secure_broker, tmp_path):
    with Rig(secure_broker.address, tmp_path, partitions=1) as ready:
        yield ready


def settings_for(secure_broker, way, **changes):
    address, kafka = secure_broker.settings(way)
    return Settings(broker=address, kafka=kafka | changes)


def log_in(rig, secure_broker, way, user="admin", **changes):
    rig.settings["broker"], kafka = secure_broker.settings(way, user)
    rig.settings["kafka"] = kafka | changes


def documented_rights(rig, who):
    """The rows of the ACL table in docs/operations.md, with this test's names."""
    names = {
        "inference-events": rig.events,
        "training-examples": rig.examples,
        "inference-labels": rig.labels,
        "inferlog-labels": rig.settings["group"] + "-labels",
        "inferlog-logs": rig.settings["group"] + "-logs",
        "inferlog-training": rig.settings["group"] + "-training",
        "notices.topic": rig.events + "-notices",
    }
    rows = re.findall(
        r"^\| (.+) \| (Read|Write|Describe) \| (topic|group) \| (.+) \|$", OPERATIONS.read_text(), re.M
    )
    return [
        (operation, kind, names[name])
        for commands, operation, kind, listed in rows
        if f"`{who}" in commands
        for name in re.findall(r"`(.+?)`", listed)
    ]


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_connect_writes_and_reads(rig, secure_broker, way):
    settings = settings_for(secure_broker, way)
    assert send_all(settings, rig.events, [Message("one", event(1)), Message("two", event(2))]) == 2
    assert list(read_offset_ranges(settings, [rig.events]).values()) == [range(2)]


@pytest.mark.parametrize(
    ("way", "changes", "advice"),
    [
        ("plain", {"password": "wrong-planted"}, "refused the login"),
        ("scram-256", {"password": "wrong-planted"}, "refused the login"),
        ("scram-512", {"username": "stranger"}, "refused the login"),
        ("scram-without-tls", {"sasl_mechanism": "PLAIN"}, "doesn't take that SASL mechanism"),
        ("tls", {"sasl_mechanism": "PLAIN", "username": "a", "password": PASSWORD}, "that SASL mechanism"),
        ("tls", {"ca_file": None, "tls": True}, "certificate is not trusted"),
        ("tls", {"ca_file": None}, "wants TLS"),
        ("scram-without-tls", {"tls": True}, "wants TLS"),
        ("mutual-tls", {"cert_file": None, "key_file": None}, "a client certificate"),
        ("plain", {"sasl_mechanism": None, "username": None, "password": None}, "or a login"),
    ],
)
def test_a_wrong_setting_is_named_without_a_secret(secure_broker, way, changes, advice):
    with pytest.raises(SetupError, match=advice) as caught:
        read_offset_ranges(settings_for(secure_broker, way, **changes), [])
    assert "planted" not in str(caught.value)


def test_no_broker_at_the_address():
    with pytest.raises(SetupError, match="Check the address"):
        read_offset_ranges(Settings(broker=f"127.0.0.1:{free_port()}"), [])


def test_a_certificate_for_another_name_is_refused(secure_broker):
    settings = settings_for(secure_broker, "tls")
    settings.broker = settings.broker.replace("127.0.0.1", "localhost")
    with pytest.raises(SetupError, match=r"not trusted.*localhost"):
        read_offset_ranges(settings, [])


def test_an_encrypted_key_needs_its_password(rig, secure_broker, tmp_path):
    key = serialization.load_pem_private_key(secure_broker.key_file.read_bytes(), None)
    locked, encryption = tmp_path / "locked.key", serialization.BestAvailableEncryption(b"planted")
    locked.write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    )
    with pytest.raises(SetupError, match=r"needs kafka\.key_password"):
        client_options(settings_for(secure_broker, "mutual-tls", key_file=locked))
    settings = settings_for(secure_broker, "mutual-tls", key_file=locked, key_password="planted")
    assert len(read_offset_ranges(settings, [rig.events])) == 1


@pytest.mark.parametrize("mistake", ["password", "ca_file"])
@pytest.mark.parametrize("command", [("worker", "--drain"), ("send", "events", "-")], ids=lambda c: c[0])
def test_a_command_fails_with_one_line(rig, secure_broker, command, mistake):
    wrong = {"password": "wrong-planted", "ca_file": str(secure_broker.wrong_ca_file)}
    log_in(rig, secure_broker, "scram-512", **{mistake: wrong[mistake]})
    done = rig.cli(*command, status=2, stdin="{}")
    (line,) = done.stderr.splitlines()
    assert f"kafka.{mistake}" in line and "planted" not in line + done.stdout


def test_every_command_works_with_the_documented_rights_alone(rig, secure_broker, tmp_path):
    rig.create_topic(notices := rig.events + "-notices")
    for user, who in (("worker", "worker"), ("sender", "send"), ("auditor", "status")):
        secure_broker.allow(user, documented_rights(rig, who))
    (idx := tmp_path / "two-rows.idx").write_bytes(struct.pack(">4BII4B", 0, 0, 8, 2, 2, 2, 1, 2, 3, 4))

    log_in(rig, secure_broker, "plain", "sender")
    rig.cli("send", "events", "-", stdin=event(1).decode() + "\n{}\n")
    rig.cli("idx", "send", idx, "--dataset", "digits")

    log_in(rig, secure_broker, "scram-512", "worker")
    rig.settings["notices"] = {"topic": notices}
    assert PASSWORD not in rig.drain().stderr
    assert (len(rig.lines()), len(rig.records()), len(rig.dead_letters())) == (1, 2, 1)
    assert list(read_offset_ranges(Settings(broker=rig.address), [notices]).values()) == [range(2)]
    offsets = rig.admin(lambda admin: admin.list_consumer_group_offsets(rig.settings["group"] + "-logs"))
    assert [committed.offset for committed in offsets.values()] == [2]

    log_in(rig, secure_broker, "scram-256", "sender")
    rig.cli("replay", rig.store)

    log_in(rig, secure_broker, "scram-256", "auditor")
    status = json.loads(rig.cli("status", rig.store, "--json", "--broker", rig.settings["broker"]).stdout)
    assert {lag["topic"]: lag["behind"] for lag in status["lag"]} == {rig.events: 1, rig.examples: 0}
    assert rig.events in rig.cli("verify", rig.store, "--broker", rig.settings["broker"]).stdout


def test_a_worker_names_each_right_that_it_lacks(rig, secure_broker):
    rig.send(rig.events, [event(1)])
    log_in(rig, secure_broker, "plain", "nobody")
    group = rig.settings["group"] + "-logs"
    assert f"{rig.events} is not open to this user" in rig.drain("--agent", "logs", status=2).stderr
    secure_broker.allow("nobody", [("Read", "topic", rig.events)])
    assert f"the group {group} is not open to this user" in rig.drain("--agent", "logs", status=2).stderr
    assert rig.paths("logs") == []


def test_a_worker_runs_on_while_it_lacks_a_right_for_labels(rig, secure_broker):
    rig.create_topic(rig.labels)
    group = rig.settings["group"] + "-labels"

    def cause():
        log_in(rig, secure_broker, "plain", "nobody")
        return run_loop(why_unreadable(Settings(**rig.settings), "labels"))

    assert "is not open to this user" in cause()
    secure_broker.allow("nobody", [("Describe", "topic", rig.labels)])
    assert cause() == f"the group {group} is not open to this user"
    secure_broker.allow("nobody", [("Read", "group", group)])
    assert cause() == f"this user may not read {rig.labels}"
    secure_broker.allow("nobody", [("Read", "topic", rig.labels)])
    assert cause() is None


def test_a_worker_with_a_client_certificate(rig, secure_broker):
    rig.send(rig.examples, map(example, range(3)))
    log_in(rig, secure_broker, "mutual-tls")
    rig.drain()
    assert [record.uid for record in rig.records()] == ["x0", "x1", "x2"]
