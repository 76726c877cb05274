"""`inferlog collect` and `send --format data-capture`, from what real servers wrote to log lines."""

import json

import httpx

from tests.e2e.capture import capture_source, captured, value_of
from tests.e2e.harness import wait_until


def test_the_events_of_kserves_logger_become_lines(rig, tmp_path):
    cases = captured("kserve-logger")
    (token := tmp_path / "token").write_text("t0ken\n")
    with capture_source(rig, "collect", "--token-file", token) as collector, httpx.Client() as web:
        assert web.post(collector.url).status_code == 401
        for case in cases:
            for message in case["messages"]:
                # The case's name, as a header that the logger was told to pass on.
                headers = dict(message["headers"]) | {"Ce-Annotations": json.dumps({"case": case["case"]})}
                headers["Authorization"] = "Bearer t0ken"
                assert web.post(collector.url, headers=headers, content=value_of(message)).status_code == 200
        assert collector.stop() == 0
    rig.settings["logs"] |= {"pair_timeout": 2, "max_age": 0.5}
    worker = rig.worker("--agent", "logs")
    wait_until(lambda: len(rig.paths("logs")) and len(rig.lines()) >= sum(c["expect"]["rows"] for c in cases))
    assert worker.stop() == 0 and not rig.dead_letters()
    rig.cli("verify", rig.store)
    lines = rig.lines()
    for case in cases:
        expect, found = case["expect"], [line for line in lines if line["tags"]["case"] == case["case"]]
        assert [line["model"] for line in found] == [expect["model"]] * expect["rows"], case["case"]
        if len(case["messages"]) == 1:
            assert {line["error"] for line in found} in ({"no response"}, {"no request"})
        elif "body_model" not in expect:
            for side, member in (("inputs", "request"), ("outputs", "outputs")):
                for name, values in expect[side].items():
                    assert [line[member][name] for line in found] == values, case["case"]
        else:
            assert found[0]["outputs"]["completion_tokens"] == expect["usage"]["completion_tokens"]


def test_a_file_of_data_capture_becomes_lines_and_a_broken_line_is_named(rig):
    sides = {
        "endpointInput": {"observedContentType": "text/csv", "encoding": "CSV", "data": "gold,30"},
        "endpointOutput": {"observedContentType": "text/csv", "encoding": "CSV", "data": "0.25\n"},
    }
    about = {"eventId": "e1", "inferenceId": "order-7", "inferenceTime": "2020-01-31T23:59:59Z"}
    text = "{}\r\n" + json.dumps({"captureData": sides, "eventMetadata": about})
    done = rig.cli(
        "send", "events", "-", "--format", "data-capture", "--model", "churn", stdin=text, status=1
    )
    assert "line 1: not SageMaker Data Capture" in done.stderr and "Sent 1 call" in done.stdout
    assert "--sample-pct" in done.stderr
    rig.drain("--agent", "logs")
    [line] = rig.lines()
    assert (line["model"], line["id"], line["time"]) == ("churn", "order-7", "2020-01-31T23:59:59.000Z")
    assert (line["request"], line["outputs"]) == ({"input": ["gold", 30]}, {"output": 0.25})
    assert "sample_pct" not in line

    send = "send", "events", "-", "--format", "data-capture", "--model", "churn", "--sample-pct"
    text = json.dumps({"captureData": sides, "eventMetadata": about | {"eventId": "e2", "inferenceId": "8"}})
    assert "above 0" in rig.cli(*send, "0", stdin=text, status=2).stderr
    assert "--sample-pct" not in rig.cli(*send, "20", stdin=text).stderr
    rig.drain("--agent", "logs")
    assert {line["id"]: line.get("sample_pct") for line in rig.lines()} == {"order-7": None, "8": 20}
