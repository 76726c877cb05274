import re
import shutil

import kubernetes_validate
import pytest
import yaml
from distributed.cli import dask_scheduler, dask_worker

pytestmark = pytest.mark.tools


def test_the_documented_overlay_connects_the_sync_and_the_workers(tool, pytestconfig, tmp_path):
    shutil.copytree(pytestconfig.rootpath / "deploy/kubernetes", tmp_path / "kubernetes")
    page = (pytestconfig.rootpath / "docs/deployment.md").read_text()
    [overlay] = (one for one in re.findall(r"```yaml\n(.*?)```", page, re.S) if "/dask" in one)
    (tmp_path / "own").mkdir()
    (tmp_path / "own/kustomization.yaml").write_text(overlay)
    objects = yaml.safe_load_all(tool("kustomize", "build", tmp_path / "own"))
    built = {(one["kind"], one["metadata"]["name"].removeprefix("inferlog-")): one for one in objects}
    assert all(
        kubernetes_validate.validate(one, "1.32", strict=True)
        for key, one in built.items()
        if "dask" in key[1]
    )
    pods = [
        built["Deployment", name]["spec"]["template"] for name in ("dask-scheduler", "dask-workers", "tables")
    ]
    scheduler, worker, sync = (pod["spec"]["containers"][0] for pod in pods)

    listening = dask_scheduler.main.make_context("scheduler", list(scheduler["args"])).params
    working = dask_worker.main.make_context("worker", list(worker["args"])).params
    service = built["Service", "dask"]["spec"]
    assert int(listening["port"]) == scheduler["ports"][0]["containerPort"]
    assert service["selector"] == pods[0]["metadata"]["labels"]
    assert working["scheduler"] == f"tcp://inferlog-dask:{service['ports'][0]['port']}"
    assert f"--scheduler={working['scheduler']}" in sync["args"]
    assert scheduler["image"] == worker["image"] == sync["image"]
    [allowed] = built["NetworkPolicy", "dask"]["spec"]["ingress"][0]["from"][0]["podSelector"][
        "matchExpressions"
    ]
    assert all(pod["metadata"]["labels"][allowed["key"]] in allowed["values"] for pod in pods)
