import os
import signal
import sys
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from inferlog.pipeline.local.broker import Broker, free_port
from tests.e2e.harness import Rig
from tests.servers import AWS_ENVIRONMENT, Minio, Moto, Seaweed

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("INFERLOG_", "AWS_"))]:
    del os.environ[name]
os.environ.update(AWS_ENVIRONMENT)
# The tests start hundreds of short processes. Python would compile its modules again in each, and Java
# would spend longer optimising Kafka than running it.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ["JDK_JAVA_OPTIONS"] = "-XX:TieredStopAtLevel=1"
# NumPy would start threads in each, which spin while they wait for work.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# A shell's background job ignores Ctrl-C, and would hand that down to the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


def new_broker(data):
    return Broker(data, free_port(), properties={"log.cleaner.backoff.ms": "500"})


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    """The processes of a parallel run share one broker."""
    if "TEST_BROKER" not in os.environ:
        config.add_cleanup((stack := ExitStack()).close)
        data = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["TEST_BROKER"] = stack.enter_context(new_broker(data)).address


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process runs all of a file, or all that needs the secure broker, so that each is set up once."""
    secure = {item.path for item in items if "secure_broker" in item.fixturenames}
    for item in items:
        item.add_marker(pytest.mark.xdist_group("secure" if item.path in secure else item.path.stem))


@pytest.fixture(autouse=True)
def own_spool(tmp_path_factory, monkeypatch):
    """Otherwise one test's sender would adopt what another's has left."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state" / uuid.uuid4().hex))


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """TEST_BROKER names a running `inferlog broker`, which saves starting one for each short run."""
    if address := os.environ.get("TEST_BROKER"):
        yield SimpleNamespace(address=address)
    else:
        with new_broker(tmp_path_factory.mktemp("kafka")) as running:
            yield running


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with Moto(tmp_path_factory.mktemp("moto")) as server:
        yield server


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with Seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture
def rig(broker, tmp_path):
    with Rig(broker.address, tmp_path) as ready:
        yield ready
