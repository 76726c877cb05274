import json
import re
import shutil
import time

import kubernetes_validate
import pytest
import yaml
from typer.testing import CliRunner

from inferlog.pipeline.cli.main import app
from tests.pipeline.report.weeks import MONDAY, Weeks
from tests.pipeline.tables.stores import DAY

pytestmark = pytest.mark.tools


def test_the_job_fails_on_the_morning_after_a_change(tool, pytestconfig, tmp_path, monkeypatch):
    shutil.copytree(pytestconfig.rootpath / "deploy/kubernetes", tmp_path / "kubernetes")
    (tmp_path / "kustomization.yaml").write_text("resources: [kubernetes]\ncomponents: [kubernetes/report]")
    built = {one["metadata"]["name"]: one for one in yaml.safe_load_all(tool("kustomize", "build", tmp_path))}
    assert kubernetes_validate.validate(built["inferlog-report"], "1.32", strict=True)
    pod = built["inferlog-report"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert container["envFrom"][0]["configMapRef"]["name"] in built
    settings = built[pod["volumes"][0]["configMap"]["name"]]["data"]["inferlog.toml"]
    (tmp_path / "inferlog.toml").write_text(settings)

    weeks = Weeks(tmp_path / "store").fill(4, lambda day, _: {"request": {"x": None if day > 1 else 1}}, 100)
    values = {"INFERLOG_STORE": weeks.url, "REPORT_MODEL": "m", "REPORT_PAGE": str(tmp_path / "m.html")}
    arguments = [re.sub(r"\$\((\w+)\)", lambda found: values[found[1]], one) for one in container["args"]]
    arguments = [one.replace("/etc/inferlog", str(tmp_path)) for one in arguments]

    def on_morning(day):
        monkeypatch.setattr(time, "time", lambda: (MONDAY + day * DAY) / 1000 + 1805)
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return result.exit_code, sorted(one["kind"] for one in json.loads(result.stdout)["findings"])

    assert [on_morning(day) for day in (3, 4, 5)] == [
        (1, ["nulls"]),
        (0, ["nulls"]),
        (1, ["nulls", "volume"]),
    ]
    assert "no calls" in (tmp_path / "m.html").read_text()
