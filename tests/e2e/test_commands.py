"""The commands as a user meets them: what they print, and how they fail."""

import os
import re
import socket
import subprocess

import pytest

from inferlog.pipeline.local.broker import free_port
from tests.e2e.harness import COMMAND, event, example, wait_until


def run(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)


def test_the_broker_says_what_to_do_without_java_or_its_port(tmp_path):
    done = run("broker", "--data", tmp_path, env=os.environ | {"PATH": str(tmp_path)})
    assert done.returncode == 2 and "Install a JRE 17" in done.stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run("broker", "--data", tmp_path, "--port", taken.getsockname()[1])
    assert done.returncode == 2 and "choose another with --port" in done.stderr


def test_version():
    assert re.fullmatch(r"inferlog [0-9.]+\n", run("--version").stdout)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"logs": {"max_ag": 5}}, "logs.max_ag: no such setting"),
        ({"broker": f"127.0.0.1:{free_port()}"}, "can't use the Kafka broker at 127.0.0.1"),
        ({"logs": {"topics": ["absent"]}}, "the topic absent does not exist"),
        ({"store": "/dev/null/store"}, "can't write file:///dev/null/store"),
        ({"store": "nonsense://x"}, "can't open a nonsense:// URL"),
    ],
    ids=["setting", "broker", "topic", "store", "protocol"],
)
def test_a_worker_that_cannot_start_says_why_in_one_line(rig, settings, message):
    rig.settings |= settings
    (line,) = rig.drain(status=2).stderr.splitlines()
    assert message in line


def test_a_missing_bucket(rig, s3):
    rig.use_s3(s3)
    rig.store = "s3://absent/store"
    (line,) = rig.drain(status=2).stderr.splitlines()
    assert "can't write s3://absent/store" in line


def test_send_streams_from_a_pipe_and_sigterm_commits(rig):
    worker = rig.worker()
    command = [*COMMAND, "send", "events", "-", "--config", rig.config()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as sender:
        sender.stdin.write(event(0) + b"\n")
        wait_until(lambda: worker.metric("records_read_total") == 1)
        assert sender.communicate(event(1))[0].startswith(b"Sent 2 events")
    wait_until(lambda: worker.metric("records_read_total") == 2)
    assert rig.numbers() == [] and worker.stop() == 0 and rig.numbers() == [0, 1]


def test_send_names_the_line_that_is_too_large_and_sends_the_others(rig):
    rig.settings["training"]["topics"] = [small := rig.examples + "-small"]
    rig.create_topic(small, configs={"max.message.bytes": "1000000"})
    lines = [example(0), example(1, features=[0.25] * 200_000), example(2)]
    done = rig.cli("send", "examples", "-", stdin=b"\n".join(lines).decode(), status=1)
    assert "sent 2 records, but not line 2" in done.stderr
    rig.drain()
    assert sorted(record.uid for record in rig.records()) == ["x0", "x2"]
    rig.admin(lambda admin: admin.delete_topics([small]))
