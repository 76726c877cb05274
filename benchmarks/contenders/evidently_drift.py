"""The peer of benchmarks.drift: Evidently's drift report of the second half of the days against the first.

It reads the same Parquet files, and only their features. Evidently needs a pandas before 3.
"""

import sys
from pathlib import Path

import pyarrow.parquet
from evidently import DataDefinition, Dataset, Report
from evidently.presets import DataDriftPreset

from benchmarks.contenders.job import start_clock


def dataset(parts: tuple[Path, ...]) -> Dataset:
    tables = [pyarrow.parquet.ParquetFile(part).read(["request"]) for part in parts]
    frame = pyarrow.concat_tables(tables).flatten().to_pandas()
    numbers = list(frame.select_dtypes("number"))
    others = [name for name in frame if name not in numbers]
    return Dataset.from_pandas(frame, DataDefinition(numerical_columns=numbers, categorical_columns=others))


def main(page: Path, *parts: Path) -> None:
    start_clock()
    half = len(parts) // 2
    Report([DataDriftPreset()]).run(dataset(parts[half:]), dataset(parts[:half])).save_html(str(page))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
