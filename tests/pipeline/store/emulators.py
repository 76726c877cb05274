"""Azure Blob Storage and Google Cloud Storage on loopback. The options leave no credential to look for."""

import os
import socket
import subprocess
from base64 import b64encode
from contextlib import contextmanager

import fsspec

from inferlog.pipeline.local.broker import free_port
from tests.e2e.harness import wait_until
from tests.servers import program


@contextmanager
def _serving(name, arguments, port, folder, **environment):
    def is_up():
        assert server.poll() is None, f"{name} did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program(name), *arguments], cwd=folder, env=os.environ | environment) as server:
        try:
            wait_until(is_up)
            yield
        finally:
            server.kill()


@contextmanager
def azurite(folder):
    """A store's URL, and its `storage.options`."""
    port, key = free_port(), b64encode(b"inferlog-dummy").decode()
    flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    flags += ["--blobHost", "127.0.0.1", "--blobPort", str(port)]
    login = f"AccountName=account;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/account"
    options = {"connection_string": f"DefaultEndpointsProtocol=http;{login}", "account_key": key}
    with _serving("azurite-blob", flags, port, folder, AZURITE_ACCOUNTS=f"account:{key}"):
        fsspec.filesystem("abfs", **options).mkdir("box")
        yield "abfss://box@account.dfs.core.windows.net/store", options


@contextmanager
def fake_gcs(folder):
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    flags = ["-backend=memory", "-scheme=http", "-host=127.0.0.1", f"-port={port}", "-log-level=error"]
    flags += [f"-external-url={endpoint}", f"-public-host=127.0.0.1:{port}"]
    options = {"token": "anon", "endpoint_url": endpoint, "project": "inferlog"}
    with _serving("fake-gcs-server", flags, port, folder, NO_GCE_CHECK="true"):
        fsspec.filesystem("gs", **options).mkdir("box")
        yield "gs://box/store", options
