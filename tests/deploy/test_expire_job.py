import re
import shutil
import time

import kubernetes_validate
import pytest
import yaml
from typer.testing import CliRunner

from inferlog.pipeline.cli.main import app
from tests.pipeline.tables.stores import DAY, NOON, Logs, event

pytestmark = pytest.mark.tools


def test_the_job_keeps_the_days_that_the_documented_overlay_sets(tool, pytestconfig, tmp_path, monkeypatch):
    shutil.copytree(pytestconfig.rootpath / "deploy/kubernetes", tmp_path / "kubernetes")
    page = (pytestconfig.rootpath / "docs/retention.md").read_text()
    [overlay] = re.findall(r"```yaml\n(.*?)```", page, re.S)
    (tmp_path / "kustomization.yaml").write_text(overlay)
    built = {one["metadata"]["name"]: one for one in yaml.safe_load_all(tool("kustomize", "build", tmp_path))}
    assert kubernetes_validate.validate(built["inferlog-expire"], "1.32", strict=True)
    pod = built["inferlog-expire"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    environment = built[container["envFrom"][0]["configMapRef"]["name"]]["data"]
    settings = built[pod["volumes"][0]["configMap"]["name"]]["data"]["inferlog.toml"]
    (tmp_path / "inferlog.toml").write_text(settings)

    logs = Logs(tmp_path / "store").commit([event({"n": n}, time_ms=NOON + n * DAY) for n in range(3)])
    logs.run("table sync")
    monkeypatch.setattr(time, "time", lambda: (NOON + 90 * DAY) / 1000)

    def run(values):
        """Kubernetes leaves a variable that is not set as it is written."""
        values = values | {"INFERLOG_STORE": logs.url}
        given = (
            re.sub(r"\$\((\w+)\)", lambda at: values.get(at[1], at[0]), one) for one in container["args"]
        )
        result = CliRunner().invoke(app, [one.replace("/etc/inferlog", str(tmp_path)) for one in given])
        return result.exit_code, len(logs.store.files("logs"))

    assert [run({}), run(environment)] == [(2, 3), (0, 2)]
    assert logs.sql("SELECT request.n FROM m ORDER BY 1") == [(1,), (2,)]
