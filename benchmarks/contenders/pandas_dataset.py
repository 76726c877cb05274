"""The peer of benchmarks.datasets: pandas joins and encodes, and the SageMaker SDK writes.

It reads the same Parquet files and labels, and writes no ids, weights or checksums.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet
from sagemaker.amazon.common import write_numpy_to_dense_tensor

from benchmarks.contenders.job import start_clock


def main(store: Path, output: Path, *parts: Path) -> None:
    start_clock()
    tables = [pyarrow.parquet.ParquetFile(part).read(["id", "time", "request"]) for part in parts]
    calls = pyarrow.concat_tables(tables).flatten().to_pandas()
    files = sorted((store / "labels").rglob("*.jsonl.gz"))
    labels = pd.concat(pd.read_json(file, lines=True, engine="pyarrow") for file in files)
    labels = labels.sort_values(["time_ms", "offset"]).drop_duplicates("id", keep="last")
    rows = calls.merge(labels[["id", "label"]], on="id").sort_values(["time", "id"])
    cut, names = round(len(rows) * 0.8), sorted(name for name in rows if name.startswith("request."))
    classes = sorted(rows["label"][:cut].unique())
    columns = []
    for name in names:
        if pd.api.types.is_string_dtype(rows[name]):
            known = sorted(rows[name][:cut].dropna().unique())
            columns.append(pd.get_dummies(pd.Categorical(rows[name], known)).to_numpy(np.float32))
        else:
            columns.append(rows[[name]].to_numpy(np.float32, na_value=np.nan))
    features = np.hstack(columns)
    targets = pd.Categorical(rows["label"], classes).codes.astype(np.float32)
    for side, some in (("train", slice(cut)), ("validation", slice(cut, None))):
        with (output / f"{side}.pbr").open("wb", 2**20) as shard:
            write_numpy_to_dense_tensor(shard, features[some], targets[some])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
