import json
import os
import subprocess

import pytest

from benchmarks.peers import PEER_ENVIRONMENT, delta_jars, peer_python
from tests.pipeline.tables.stores import DAY, NOON, Logs, event

READ = """
import sys
from pyspark.sql import SparkSession

spark = SparkSession.builder.master("local[1]").config(map={
    "spark.jars": sys.argv[2],
    "spark.ui.enabled": "false",
    "spark.driver.host": "127.0.0.1",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.databricks.delta.snapshotPartitions": "1",
}).getOrCreate()
calls = spark.read.format("delta").load(sys.argv[1]).where("time >= '2026-01-31 12:00:00'").orderBy("time")
print(calls.selectExpr("to_json(array_agg(struct(date, request)))").first()[0])
"""


@pytest.mark.slow
@pytest.mark.timeout(1200)  # the first run installs Spark
def test_spark_reads_a_table_that_has_grown_widened_and_been_erased_from(tmp_path):
    logs = Logs(tmp_path / "store")
    for day, request in enumerate([{"n": 1}, {"n": 2.5}, {"n": 3, "zip code": "01234", "items": [{"k": 1}]}]):
        logs.commit([event(one, time_ms=NOON + day * DAY) for one in (request, {"n": 9})]).sql("SELECT 1")
    logs.run("erase", "--where", "request.n=9", "--yes")
    command = [peer_python("delta"), "-c", READ, f"{logs.url}/tables/m", ",".join(map(str, delta_jars()))]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | PEER_ENVIRONMENT, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [
        {"date": "2026-01-31", "request": {"n": 1.0}},
        {"date": "2026-02-01", "request": {"n": 2.5}},
        {"date": "2026-02-02", "request": {"n": 3.0, "zip_code": "01234", "items": [{"k": 1}]}},
    ]
