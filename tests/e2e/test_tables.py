"""Tables and erasure as processes, beside a worker."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random
from threading import Event

import botocore.session
import pytest

from tests.e2e.harness import COMMAND, event, response, wait_until
from tests.e2e.harness import request as asked
from tests.pipeline.admin.erasure.test_erase import GONE, holders
from tests.pipeline.tables.stores import Logs


def numbers(rig, *options):
    done = rig.cli("query", rig.store, "SELECT request.n FROM ctr ORDER BY 1", "--format", "csv", *options)
    return list(map(int, done.stdout.split()[1:])), done.stderr


@pytest.mark.parametrize("where", ["disk", pytest.param("minio", marks=pytest.mark.slow)])
def test_an_erasure_beside_a_worker_and_two_syncs_that_are_killed(rig, where, request):
    if where == "minio":
        rig.use_s3(request.getfixturevalue("minio"))
    rig.settings["logs"] |= {"max_age": 0.3}
    rig.settings["models"] = {"*": {"layout": "envelope"}}
    rig.send(rig.events, [event(n, request={"n": n, "user": GONE}) for n in range(-20, 0)] + [GONE.encode()])
    body = json.dumps({"instances": [{"user": GONE}, {"user": "bob"}]}).encode()
    answers = [response(0, body=b'{"predictions": [1, 2]}'), response(1, body=b"\x1f\x8b damaged gzip")]
    rig.send_halves([asked(0, body=body), asked(1, body=body), *answers, asked(2)], partition=0)
    worker, over, syncs = rig.worker(), Event(), []

    def follow():
        command = ["table", "sync", rig.store, "--follow", "--interval", "0.1", "--config", rig.config()]
        syncs.append(subprocess.Popen([*COMMAND, *command], stdout=subprocess.PIPE))
        return syncs[-1]

    def traffic():
        sent = 0
        while not over.wait(1):
            rig.send(rig.events, [event(n, request={"n": n, "user": "ann"}) for n in range(sent, sent + 10)])
            sent += 10
        return sent

    with ThreadPoolExecutor() as pool:
        sending, rng = pool.submit(traffic), Random(0)
        try:
            wait_until(lambda: len(rig.dead_letters()) == 3 and rig.paths("logs/captured"))
            wait_until(lambda: len(rig.paths("logs")) > 2)
            for _ in range(1 if where == "disk" else 3):
                pair = [follow(), follow()]
                before = len(rig.paths("tables"))
                wait_until(lambda before=before: len(rig.paths("tables")) > before + 3)
                for process in pair:
                    time.sleep(rng.random() / 4)
                    process.kill()
            last = follow()
            assert b" added, " in last.stdout.readline()
            receipt = rig.cli("erase", rig.store, "--where", f"request.user={GONE}", "--yes", "--json").stdout
            last.terminate()
            assert last.wait(60) == 0
        finally:
            over.set()
            for process in syncs:
                process.kill()
                process.communicate()
    assert worker.stop() == 0
    rig.drain()

    assert json.loads(receipt)["rows"] == {"logs": 21, "dead-letters": 3}
    assert json.loads(receipt)["uncommitted_records"] >= 1  # the request that waits
    assert holders(Logs(rig.store, storage=rig.settings.get("storage", {}))) == []
    [row] = json.loads(rig.cli("show", rig.store, "c0", "--json").stdout)["rows"]
    assert (row["row"], row["request"], row["outputs"]) == (1, {"user": "bob"}, {"predictions": 2})
    assert numbers(rig)[0] == list(range(sending.result()))
    assert json.loads(rig.cli("verify", rig.store, "--deep", "--json").stdout)["tables"] == 2


@pytest.mark.tools
def test_a_reader_that_may_not_write_is_told_how_far_the_table_is_behind(rig, minio):
    rig.use_s3(minio)
    logs = Logs(rig.store, storage=rig.settings["storage"]).commit([event(0)])
    logs.sql("SELECT 1", "ctr")
    logs.commit([event(1), event(2)])
    allowed = {"Effect": "Allow", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": "arn:aws:s3:::*"}
    sts = botocore.session.Session().create_client("sts", endpoint_url=minio.endpoint)
    keys = sts.assume_role(
        RoleArn="arn:minio:iam:::role/reader",
        RoleSessionName="reader",
        Policy=json.dumps({"Version": "2012-10-17", "Statement": [allowed]}),
    )["Credentials"]
    options = {"key": keys["AccessKeyId"], "secret": keys["SecretAccessKey"], "token": keys["SessionToken"]}
    rig.settings["storage"]["options"] = options

    found, message = numbers(rig)
    assert found == [0] and "is 2 log lines behind" in message
