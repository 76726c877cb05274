from importlib.metadata import version

import kubernetes_validate
import pytest
import yaml
from pydantic import ByteSize, TypeAdapter

from inferlog.pipeline.settings import load_settings

pytestmark = pytest.mark.tools
KUBERNETES = "1.32"


@pytest.fixture(scope="module")
def objects(tool):
    built = yaml.safe_load_all(tool("kustomize", "build", "deploy/kubernetes"))
    return {(item["kind"], item["metadata"]["name"]): item for item in built}


def test_the_manifests_fit_the_schemas_of_kubernetes(objects):
    builtin = [item for (kind, _), item in objects.items() if kind != "ScaledObject"]
    assert {kubernetes_validate.validate(item, KUBERNETES, strict=True) for item in builtin} == {KUBERNETES}


def test_the_schema_check_finds_a_misspelled_field(objects):
    budget = objects["PodDisruptionBudget", "inferlog-logs"] | {"spec": {"maxUnavaliable": 1}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(budget, KUBERNETES, strict=True)


@pytest.mark.parametrize("agent", ["logs", "training", "labels"])
def test_a_pod_fits_the_settings_that_it_is_given(objects, agent, tmp_path, monkeypatch):
    name = f"inferlog-{agent}"
    template = objects["Deployment", name]["spec"]["template"]
    pod, labels = template["spec"], template["metadata"]["labels"]
    (container,) = pod["containers"]
    environment = objects["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"]
    from_labels = {f"metadata.labels['{key}']": value for key, value in labels.items()}
    own = {item["name"]: from_labels[item["valueFrom"]["fieldRef"]["fieldPath"]] for item in container["env"]}
    for variable, value in (environment | own).items():
        monkeypatch.setenv(variable, value)
    ((file, text),) = objects["ConfigMap", pod["volumes"][0]["configMap"]["name"]]["data"].items()
    assert container["args"] == ["worker", "--config", f"{container['volumeMounts'][0]['mountPath']}/{file}"]
    (tmp_path / file).write_text(text)
    settings = load_settings(tmp_path / file)

    assert list(settings.agents) == [agent]
    assert container["image"] == f"inferlog:{version('inferlog')}"
    assert (settings.http_host, settings.http_port) == ("0.0.0.0", container["ports"][0]["containerPort"])
    assert container["livenessProbe"]["httpGet"]["path"] == "/healthz"
    assert container["readinessProbe"]["httpGet"]["path"] == "/readyz"
    assert pod["terminationGracePeriodSeconds"] >= settings.shutdown_timeout + 15
    limit = TypeAdapter(ByteSize).validate_python(container["resources"]["limits"]["memory"] + "B")
    assert limit >= 2 * settings.memory + 256 * 2**20

    assert objects["PodDisruptionBudget", name]["spec"]["selector"]["matchLabels"] == labels
    scaling = objects["ScaledObject", name]["spec"]
    (trigger,) = scaling["triggers"]
    assert scaling["scaleTargetRef"] == {"name": name}
    assert trigger["metadata"]["consumerGroup"] == settings.group_of(agent)
    assert environment[trigger["metadata"]["bootstrapServersFromEnv"]] == settings.broker
