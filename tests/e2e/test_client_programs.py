"""The client in processes of its own, and what docs/client.md shows, run as it is written."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from inferlog.pipeline.local.broker import free_port
from tests.client.proxy import Proxy
from tests.client.topic import ids, messages
from tests.e2e.harness import wait_until

ROOT = Path(__file__).parents[2]


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == status, done.stderr
    return done


def shown(rig, word, page="docs/client.md"):
    """The page's first block of code with the word, aimed at this test's broker and topics."""
    blocks = re.findall(r"^```\w+\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    code = next(block for block in blocks if word in block)
    code = code.replace(
        ':9092")', ':9092", events_topic="inference-events", examples_topic="training-examples")'
    )
    code = code.replace("inference-events", rig.events).replace("training-examples", rig.examples)
    return code.replace("127.0.0.1:9092", rig.address)


def test_each_process_of_a_forking_server_sends_its_own_messages_once(rig):
    done = run(sys.executable, ROOT / "tests/client/forking_server.py", rig.address, rig.events)
    events = messages(rig)
    names = ("preloaded", "connected", "queued", "forked", "process", "after")
    expected = sorted(f"{name}-{number}" for name in names for number in range(50))
    assert sorted(event["request"]["name"] for event in events) == expected
    assert len({event["id"] for event in events}) == len(expected) and not done.stderr


POOL = """
import multiprocessing, sys
from inferlog_client import Client
client = Client(sys.argv[1], events_topic=sys.argv[2])
def work(number):
    client.log_inference("m", {}, {}, id=number)
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(work, range(1000))
    pool.close()
    pool.join()
"""


def test_a_pool_that_is_closed_and_joined_sends_everything(rig):
    run(sys.executable, "-c", POOL, rig.address, rig.events)
    assert sorted(ids(rig)) == list(range(1000))


def test_a_crash_still_flushes(rig):
    done = run(sys.executable, "-c", shown(rig, "timed", "client/README.md") + "1 / 0", status=1)
    assert done.stderr.endswith("division by zero\n") and len(ids(rig)) == 1
    assert ids(rig) == ids(rig, rig.examples)


def test_an_exit_with_kafka_down_says_what_is_left_and_nothing_else(broker):
    with Proxy(broker.address) as down:
        client = f"inferlog_client.Client({down.address!r}, exit_timeout=0.1)"
        done = run(sys.executable, "-c", f"import inferlog_client; {client}.log_example('d', [1])")
    *others, last = done.stderr.splitlines()
    assert last.startswith("1 message(s) for training-examples stay in the spool")
    assert all(line.startswith("can't send") for line in others)


@pytest.mark.tools
def test_the_wheel_works_alone(rig, tmp_path):
    uv, python = (sys.executable, "-m", "uv", "--quiet"), tmp_path / "venv/bin/python"
    source = shutil.copytree(ROOT / "client", tmp_path / "source")
    # The worker holds aiokafka back, so this is where the client meets the newest one that it allows.
    pins = re.sub(r"(?m)^aiokafka==.*", "aiokafka==0.15.0", (ROOT / "constraints.txt").read_text())
    (tmp_path / "pins.txt").write_text(pins)
    run(*uv, "build", "--python", sys.executable, source)
    run(*uv, "venv", "--python", sys.executable, tmp_path / "venv")
    [wheel] = source.glob("dist/*.whl")
    run(*uv, "pip", "install", "--python", python, "-c", tmp_path / "pins.txt", wheel)
    installed = {
        path.name.partition("-")[0] for path in tmp_path.glob("venv/lib/*/site-packages/*.dist-info")
    }
    aiokafkas_own = {"async_timeout", "packaging", "typing_extensions"}
    assert installed - aiokafkas_own == {"inferlog_client", "aiokafka", "orjson", "numpy"}
    done = run(python, "-I", "-c", shown(rig, "timed"), cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("3\n", "")
    assert [event.get("batch_size") for event in messages(rig)] in ([None, 2], [2, None])


def is_up(http):
    try:
        return http.get("/logging").is_success
    except httpx.TransportError:
        return False


@pytest.mark.tools
def test_the_example_server_and_kcat_reach_the_store(rig):
    port, calls = free_port(), re.findall(r"localhost:8000(\S+) --json '(.*)'", shown(rig, "curl"))
    topics = {"INFERLOG_BROKER": rig.address, "EVENTS_TOPIC": rig.events, "EXAMPLES_TOPIC": rig.examples}
    command = [sys.executable, "-m", "uvicorn", "examples.model_server:app", "--port", str(port)]
    with (
        subprocess.Popen(command, cwd=ROOT, env=os.environ | topics) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
    ):
        try:
            run("bash", "-ec", shown(rig, "kcat"))
            wait_until(lambda: is_up(http))
            single, batch = (http.post(path, json=json.loads(body)).json() for path, body in calls[:2])
            http.post(calls[2][0], json=json.loads(calls[2][1]) | {"id": single["id"]}).raise_for_status()
        finally:
            # At once, so that only the server's shutdown can have sent the last message.
            server.terminate()
    rig.drain()

    lines = {line["event_id"]: line for line in rig.lines()}
    assert len(rig.lines()) == 3 and not rig.dead_letters()
    first, second = lines[single["id"]], lines[batch["id"]]
    assert (first["user"], first["features"], first["model_version"]) == ("u1", [1, 2, 3], "1")
    assert [first["score"]] == pytest.approx(single["scores"]) and first["eval_duration"] > 0
    assert (second["user"], second["batch_size"]) == (["u2", "u3"], 2)
    assert second["score"] == pytest.approx(batch["scores"])
    assert (lines["k1"]["user"], lines["k1"]["score"]) == ("u4", 0.5)
    rows = {
        record.uid: [
            *record.features["values"].float32_tensor.values,
            *record.label["values"].float32_tensor.values,
        ]
        for record in rig.records("training/clicks")
    }
    assert rows == {single["id"]: [1, 2, 3, 1], "k1": [1, 2, 3, 1]}
