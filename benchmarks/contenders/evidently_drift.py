"""The peer of benchmarks.drift: Evidently's report of the second half of the days against the first.

It reads the same Parquet files, and only their features. With a file of labels it joins those too, and adds
its report on a classifier's quality. Evidently needs a pandas before 3.
"""

import sys
from pathlib import Path

import pandas
import pyarrow.parquet
from evidently import BinaryClassification, DataDefinition, Dataset, Report
from evidently.presets import ClassificationPreset, DataDriftPreset

from benchmarks.contenders.job import start_clock


def dataset(parts: tuple[Path, ...], labels: pandas.DataFrame | None) -> Dataset:
    columns = ["request"] if labels is None else ["request", "outputs", "id"]
    tables = [pyarrow.parquet.ParquetFile(part).read(columns) for part in parts]
    frame = pyarrow.concat_tables(tables).flatten().to_pandas()
    task = None
    if labels is not None:
        frame = frame.merge(labels, on="id").drop(columns="id")
        task = [BinaryClassification(target="label", prediction_probas="outputs.score")]
    numbers = [name for name in frame.select_dtypes("number") if name != "label"]
    others = [name for name in frame if name not in numbers]
    definition = DataDefinition(numerical_columns=numbers, categorical_columns=others, classification=task)
    return Dataset.from_pandas(frame, definition)


def main(page: Path, label_file: Path, *parts: Path) -> None:
    start_clock()
    labels = pandas.read_parquet(label_file, columns=["id", "label"]) if label_file.exists() else None
    half, presets = len(parts) // 2, [DataDriftPreset(), *[ClassificationPreset()] * (labels is not None)]
    Report(presets).run(dataset(parts[half:], labels), dataset(parts[:half], labels)).save_html(str(page))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
