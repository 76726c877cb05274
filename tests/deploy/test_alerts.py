"""Each alert fires on its trouble, and not on a healthy worker's series."""

import re
from pathlib import Path

import pytest
import yaml
from prometheus_client import generate_latest

from inferlog.client.spool import SpoolSettings
from inferlog.pipeline.capture.source import CaptureSource
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.settings import Settings

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "deploy" / "prometheus" / "alerts.yml"
NAMES = [rule["alert"] for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]]
# An hour, a sample a minute. One fencing, a few rebalances and a short run of errors are normal.
HEALTHY = {
    'up{job="inferlog"}': "1+0x60",
    "inferlog_ready": "1+0x57 0 0 0",
    'inferlog_store_errors_total{agent="logs"}': "0+0x56 5+0x3",
    'inferlog_oldest_uncommitted_seconds{topic="t"}': "300+0x60",
    'inferlog_stalled_seconds{topic="t",partition="0"}': "0+0x57 20 80 140",
    'inferlog_expired_offsets_total{topic="t"}': "0+0x60",
    'inferlog_records_read_total{agent="logs",name="ctr"}': "0+1000x60",
    'inferlog_records_rejected_total{agent="logs",name="ctr",reason="no_data"}': "0+2x60",
    'inferlog_fencings_total{agent="logs"}': "0+0x50 1+0x9",
    'inferlog_rebalances_total{agent="logs"}': "1+0x50 2+1x9",
    "inferlog_notice_errors_total": "0+0x56 5+0x3",
    'inferlog_lost_total{agent="logs",name="ctr"}': "0+0x60",
    'inferlog_capture_dropped_total{reason="queue_full"}': "9+0x60",
    "inferlog_capture_queued_bytes": "0+100000x60",
    "inferlog_capture_spool_failing": "0+0x60",
}
TROUBLE = [
    ("InferlogNoWorker", "inferlog_ready", "1+0x30"),
    ("InferlogWorkerDown", "up", "1+0x50 0+0x9"),
    ("InferlogWorkerUnready", "inferlog_ready", "1+0x50 0+0x9"),
    ("InferlogStoreErrors", "inferlog_store_errors_total", "0+0x40 1+20x19"),
    ("InferlogFallingBehind", "inferlog_oldest_uncommitted_seconds", "0+30x60"),
    ("InferlogPartitionStalled", "inferlog_stalled_seconds", "0+0x50 60+60x9"),
    ("InferlogRecordsExpired", "inferlog_expired_offsets_total", "0+0x50 7+0x9"),
    ("InferlogRecordsExpired", "inferlog_expired_offsets_total", "_x50 7+0x10"),
    ("InferlogCallsLost", "inferlog_lost_total", "0+0x50 7+0x9"),
    ("InferlogCallsLost", "inferlog_lost_total", "_x50 7+0x10"),
    ("InferlogSenderDropping", "inferlog_capture_dropped_total", "0+0x58 4 8"),
    ("InferlogSpoolAtRisk", "inferlog_capture_queued_bytes", "0+10000000x60"),
    ("InferlogSpoolAtRisk", "inferlog_capture_spool_failing", "0+0x50 1+0x9"),
    ("InferlogManyRejects", "inferlog_records_rejected_total", "0+20x60"),
    ("InferlogRepeatedFencing", "inferlog_fencings_total", "0+1x60"),
    ("InferlogRepeatedRebalances", "inferlog_rebalances_total", "0+1x60"),
    ("InferlogNoticesFailing", "inferlog_notice_errors_total", "0+2x60"),
]


def scenario(alert=None, metric=None, values=None):
    series = {name: values if name.partition("{")[0] == metric else usual for name, usual in HEALTHY.items()}
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "60m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    inputs = [{"series": name, "values": samples} for name, samples in series.items()]
    return {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}


@pytest.mark.tools
def test_the_configuration_is_valid(tool):
    assert f"{len(NAMES)} rules found" in tool(
        "promtool", "check", "config", "deploy/prometheus/prometheus.yml"
    )


@pytest.mark.tools
def test_each_trouble_fires_its_alert_and_no_other(tool, tmp_path):
    assert {alert for alert, *_ in TROUBLE} == set(NAMES)
    scenarios = [scenario(), *(scenario(*trouble) for trouble in TROUBLE)]
    (path := tmp_path / "scenarios.yml").write_text(
        yaml.dump({"rule_files": [str(ALERTS)], "tests": scenarios})
    )
    assert "SUCCESS" in tool("promtool", "test", "rules", path)


def test_the_rules_use_metrics_that_exist():
    registry = Metrics().registry
    registry.register(CaptureSource(Settings(), "gzip", 2**20, SpoolSettings(None)))
    exposed = re.findall(r"^# TYPE (\w+)", generate_latest(registry).decode(), re.M)
    assert set(re.findall(r"inferlog_\w+", ALERTS.read_text())) <= set(exposed)


def test_the_docs_say_what_to_do_for_each():
    assert re.findall(r"^\| `(Inferlog\w+)`", (ROOT / "docs" / "operations.md").read_text(), re.M) == NAMES
