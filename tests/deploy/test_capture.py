"""The sidecar and the collector, with the commands and environments that their files give them."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import yaml

from inferlog.pipeline.local.broker import free_port
from tests.deploy.test_stack import DEPLOY, ENTRYPOINT, Stack
from tests.e2e.capture import halves_on, is_open
from tests.e2e.harness import wait_until

pytestmark = pytest.mark.tools
OVERLAY = (
    "resources: [../kubernetes, model.yaml]\ncomponents: [../kubernetes/collector, ../kubernetes/sidecar]"
)
ANNOTATIONS = {"inferlog/upstream": "http://127.0.0.1:8500", "inferlog/broker": "kafka:29092"}
MODEL = {
    "apiVersion": "apps/v1",
    "kind": "Deployment",
    "metadata": {"name": "churn", "labels": {"inferlog/proxy": "true"}},
    "spec": {
        "selector": {"matchLabels": {"app": "churn"}},
        "template": {
            "metadata": {"labels": {"app": "churn"}, "annotations": ANNOTATIONS},
            "spec": {"containers": [{"name": "server", "image": "churn:1"}]},
        },
    },
}


@pytest.fixture(scope="module")
def objects(tool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deploy")
    shutil.copytree(DEPLOY / "kubernetes", folder / "kubernetes")
    (overlay := folder / "overlay").mkdir()
    (overlay / "model.yaml").write_text(json.dumps(MODEL))
    (overlay / "kustomization.yaml").write_text(OVERLAY)
    built = yaml.safe_load_all(tool("kustomize", "build", overlay))
    return {(item["kind"], item["metadata"]["name"]): item for item in built}


def pod(objects, name):
    return objects["Deployment", name]["spec"]["template"]


def test_the_components_fit_kubernetes_and_the_base(objects):
    for (_, name), item in objects.items():
        if name in ("churn", "inferlog-collector"):
            assert kubernetes_validate.validate(item, "1.32", strict=True)
    collector = pod(objects, "inferlog-collector")
    [container] = collector["spec"]["containers"]
    assert ("ConfigMap", container["envFrom"][0]["configMapRef"]["name"]) in objects
    assert objects["Service", "inferlog-collector"]["spec"]["selector"] == collector["metadata"]["labels"]
    [sidecar] = pod(objects, "churn")["spec"]["initContainers"]
    assert (
        sidecar["image"]
        == container["image"]
        == pod(objects, "inferlog-logs")["spec"]["containers"][0]["image"]
    )
    for one, template in ((sidecar, pod(objects, "churn")), (container, collector)):
        [mount], [volume] = one["volumeMounts"], template["spec"]["volumes"]
        assert mount["name"] == volume["name"] and one["args"][-1].endswith(mount["mountPath"])
    assert "initContainers" not in pod(objects, "inferlog-logs")["spec"]


def from_kubernetes(container):
    """As the kubelet fills in variables and arguments."""
    annotations = {f"metadata.annotations['{name}']": value for name, value in ANNOTATIONS.items()}
    environment = {"INFERLOG_BROKER": "kafka:29092"} | {
        item["name"]: item.get("value") or annotations.get(item["valueFrom"]["fieldRef"]["fieldPath"], "")
        for item in container["env"]
    }
    arguments = container["args"]
    for name, value in environment.items():
        arguments = [argument.replace(f"$({name})", value) for argument in arguments]
    return [*ENTRYPOINT, *arguments], environment, container["ports"][0]["containerPort"]


def from_compose(service):
    command = [*(service["entrypoint"] or ENTRYPOINT), *(service["command"] or ())]
    return command, service.get("environment", {}), service.get("ports", [{"target": 8500}])[0]["target"]


@pytest.mark.parametrize("kind", ["compose", pytest.param("kubernetes", marks=pytest.mark.slow)])
def test_calls_reach_kafka_through_both_sources(kind, services, objects, rig, tmp_path):
    sources = [from_compose(services["proxy"]), from_compose(services["collector"])]
    if kind == "kubernetes":
        sources = [
            from_kubernetes(pod(objects, "churn")["spec"]["initContainers"][0]),
            from_kubernetes(pod(objects, "inferlog-collector")["spec"]["containers"][0]),
        ]
    parts = [*sources, from_compose(services["model"])]
    ports = [free_port() for _ in parts]
    places = {str(part[2]): str(port) for part, port in zip(parts, ports, strict=True)}
    places |= {"kafka:29092": rig.address, "0.0.0.0": "127.0.0.1", "/deploy/": f"{DEPLOY}/"}
    places["/var/spool/inferlog"] = str(tmp_path / "spool")
    own = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath])}
    own["INFERLOG_LOGS__TOPICS"] = json.dumps([rig.events])

    def start(command, environment, _):
        mine = places | {"9464": str(free_port())}

        def local(text):
            return re.sub("|".join(map(re.escape, mine)), lambda found: mine[found[0]], text)

        return stack.spawn(list(map(local, command)), {k: local(v) for k, v in environment.items()} | own)

    with Stack(services, tmp_path, rig.address, "") as stack:
        running = [start(*part) for part in parts]
        wait_until(lambda: all(map(is_open, ports)))
        reply = httpx.post(f"http://127.0.0.1:{ports[0]}/v1/models/sum:predict", json={"instances": [[1, 2]]})
        assert reply.json() == {"predictions": [3]}
        event = {"ce-id": "1", "ce-type": "a.request", "ce-inferenceservicename": "logged"}
        assert httpx.post(f"http://127.0.0.1:{ports[1]}", headers=event, content=b"{}").is_success
        for process in running:
            process.terminate()
        assert [process.wait(30) for process in running] == [0, 0, 0]
    assert list((tmp_path / "spool").iterdir())
    assert sorted(half.model for half in halves_on(rig)) == ["logged", "sum", "sum"]
