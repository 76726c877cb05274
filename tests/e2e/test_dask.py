"""`--scheduler`, with a real Dask scheduler and workers, and a store on MinIO."""

import json
import os
import signal
import threading
import time

import pytest

from inferlog.pipeline import cluster
from inferlog.pipeline.local.broker import free_port
from tests.pipeline.tasks import CALLS, DAYS, cut_small, fill, output, results
from tests.servers import Dask

pytestmark = pytest.mark.tools


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with Dask(tmp_path_factory.mktemp("dask")) as running:
        yield running


def kill_a_busy_worker(dask):
    """Freeze one of two workers, and kill it as soon as it has been given a task."""
    dask.scale(2)
    victim = dask.workers[0]
    (address,) = (address for address, pid in dask.client.run(os.getpid).items() if pid == victim.pid)
    victim.send_signal(signal.SIGSTOP)

    def kill():
        while not dask.client.processing([address])[address]:
            time.sleep(0.02)
        dask.kill(victim)

    threading.Thread(target=kill, daemon=True).start()


def test_the_results_are_those_of_one_process_though_workers_are_killed(dask, minio, tmp_path, monkeypatch):
    expected = results(fill(tmp_path / "store"))
    assert len(expected["rows"]) == DAYS * CALLS
    assert json.loads(expected["report"])["findings"][0]["segment"]["request.team"] == "b"
    cut_small(monkeypatch)
    logs = fill(minio.new_bucket(), storage={"endpoint_url": minio.endpoint})
    monkeypatch.setenv("INFERLOG_STORAGE__ENDPOINT_URL", minio.endpoint)
    assert results(logs, "--scheduler", dask.address, before=lambda: kill_a_busy_worker(dask)) == expected
    assert dask.log.read_text().count("Remove worker") == 3
    assert json.loads(output(logs, "verify", "--deep", "--json"))["ok"]

    # What only the command's own process has goes with the tasks.
    (labels := tmp_path / "labels.csv").write_text(
        "id,label\n" + "".join(f"0-{n},{n % 2}\n" for n in range(40))
    )
    arguments = ["m", "--name", "own", "--labels", str(labels), "--as-of", "2026-01-08"]
    output(logs, "dataset", *arguments, "--scheduler", dask.address)
    assert json.loads(logs.store.read("manifests/m/own/provenance.json"))["labels"]["matched"] == 40


def test_a_worker_that_sees_another_store_loses_no_rows(dask, tmp_path, monkeypatch):
    dask.scale(1)
    monkeypatch.chdir(tmp_path)
    logs = fill("/proc/self/cwd/store")  # which is another folder in each process
    result = logs.run("table sync", "--scheduler", dask.address)
    assert (result.exit_code, "all need the same store" in " ".join(result.stderr.split())) == (2, True)
    assert f"{DAYS * CALLS} rows added" in output(logs, "table sync")


def test_an_error_of_a_task_reaches_the_user_and_stays_out_of_the_log(dask, tmp_path):
    dask.scale(1)
    logs = fill(tmp_path)
    path = min(logs.store.files("logs"))
    logs.store.write(path, b"damaged")
    result = logs.run("table sync", "--scheduler", dask.address)
    assert (result.exit_code, "is not what was committed" in " ".join(result.stderr.split())) == (1, True)
    assert path not in dask.log.read_text()


def test_a_scheduler_that_is_not_there(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.2)
    with pytest.raises(cluster.SetupError, match="can't reach a Dask scheduler"):
        fill(tmp_path).run("table sync", "--scheduler", f"tcp://127.0.0.1:{free_port()}")
