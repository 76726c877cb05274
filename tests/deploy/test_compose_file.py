import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text()


@pytest.mark.tools
def test_images_are_pinned(services):
    images = [service["image"] for service in services.values() if "build" not in service]
    for image in images + re.findall(r"^FROM (\S+)", DOCKERFILE, re.M):
        assert re.search(r":v?\d+\.\d+", image), image
    version = services["seaweedfs"]["image"].rpartition(":")[2]
    assert tuple(map(int, version.split("."))) >= (4, 18)


@pytest.mark.tools
def test_ports_are_published_on_loopback_only(services):
    assert {port.get("host_ip") for s in services.values() for port in s.get("ports", ())} == {"127.0.0.1"}


@pytest.mark.tools
def test_every_server_has_a_health_check_and_traffic_is_optional(services, tool):
    usual = set(tool("docker-compose", "config", "--services").split())
    assert services.keys() - usual == {"events", "examples", "proxy", "model", "collector"}
    assert {name for name in usual if "healthcheck" not in services[name]} == {"prepare"}


@pytest.mark.tools
def test_nothing_keeps_workers_from_scaling(services):
    assert not {"ports", "container_name", "volumes"} & services["worker"].keys()


@pytest.mark.tools
def test_every_mounted_file_exists(services):
    mounts = [mount for s in services.values() for mount in s.get("volumes", ()) if mount["type"] == "bind"]
    assert {(Path(mount["source"]).exists(), mount["read_only"]) for mount in mounts} == {(True, True)}


def test_the_build_context_holds_all_that_the_wheel_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {"pyproject.toml", "constraints.txt", project["project"]["readme"]}
    needed.update(project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"])
    assert needed <= set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M))


def test_the_image_does_not_run_as_root():
    assert int(re.findall(r"^USER (.+)", DOCKERFILE, re.M)[-1]) > 0
