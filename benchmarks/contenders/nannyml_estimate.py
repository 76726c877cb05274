"""The peer of benchmarks.estimates: NannyML's CBPE, fitted on the labelled rows, for each other day."""

import json
import sys

import nannyml
import pandas


def estimates(path: str) -> list[float]:
    rows = pandas.read_parquet(path)
    rows["predicted"] = (rows["score"] >= 0.5).astype(int)
    estimator = nannyml.CBPE(
        y_pred_proba="score",
        y_pred="predicted",
        y_true="label",
        timestamp_column_name="time",
        metrics=["accuracy"],
        chunk_period="D",
        problem_type="classification_binary",
    )
    estimator.fit(rows[rows["is_labelled"]].reset_index(drop=True))
    result = estimator.estimate(rows[~rows["is_labelled"]].drop(columns="label").reset_index(drop=True))
    return [round(float(one), 5) for one in result.filter(period="analysis").to_df()["accuracy", "value"]]


if __name__ == "__main__":
    print(json.dumps([estimates(path) for path in sys.argv[1:]]))
