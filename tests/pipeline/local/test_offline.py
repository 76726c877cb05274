import io
import json
import time
from datetime import datetime

from inferlog.agents.logs.settings import ModelSettings
from inferlog.agents.logs.shaping import LogShaper
from inferlog.pipeline.local.offline import run_offline
from tests.e2e.harness import event


def shape(lines, models):
    output, messages = io.BytesIO(), []
    assert run_offline(LogShaper(models), lines, output, messages.append) == len(messages)
    return [json.loads(line) for line in output.getvalue().splitlines()], messages


def test_lines_keep_their_order_and_rejects_their_number():
    values = [event(0, "a"), event(1, "b"), event(2, request=""), event(3, "quiet"), event(4, "a")]
    lines, messages = shape(zip((1, 2, 5, 6, 7), values, strict=True), {"quiet": ModelSettings(sample_pct=0)})
    assert [line["n"] for line in lines] == [0, 1, 4]
    assert messages == ["line 5: no_data: the request is empty or missing"]


def test_an_event_without_a_time_gets_the_present():
    before = time.time()
    [line], _ = shape([(1, event(0))], {})
    assert before - 0.001 <= datetime.fromisoformat(line["timestamp"]).timestamp() <= time.time()
