"""Makes a training set, and reads it back."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import inferlog
from tests.pipeline.evaluation.labelled import Labelled, call, label
from tests.pipeline.tables.stores import NOON


def store(folder, requests, labels=None, layout="envelope", **more):
    """One call a second, each with a label."""
    logs = Labelled(folder, models={"m": {"layout": layout}})
    logs.commit([call(f"c{n}", 0.5, one, time_ms=NOON + n * 1000, **more) for n, one in enumerate(requests)])
    labels = [n % 2 for n in range(len(requests))] if labels is None else labels
    return logs.label([label(f"c{n}", one) for n, one in enumerate(labels)]) if labels else logs


class Made:
    def __init__(self, logs, *flags, name="v1"):
        self.result = logs.run("dataset", "m", "--name", name, *map(str, flags))
        assert self.result.exit_code == 0, self.result.output
        self.folder, self.notes = Path(logs.url, "manifests/m", name), self.result.stderr

    @property
    def provenance(self):
        return json.loads((self.folder / "provenance.json").read_text())

    @property
    def features(self):
        return inferlog.load_features(self.folder / "features.json")

    def split(self, name="train"):
        batches = list(inferlog.read_batches(self.folder / f"{name}.manifest", 7))
        arrays = {
            part: np.concatenate([getattr(batch, part) for batch in batches])
            for part in ("features", "labels", "weights", "ids")
            if getattr(batches[0], part) is not None
        }
        return SimpleNamespace(**arrays)

    def data(self):
        """The bytes of all files that don't name the snapshot."""
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        kept = (path for path in paths if path.suffix != ".manifest" and path.name != "provenance.json")
        return {path.relative_to(self.folder): path.read_bytes() for path in kept}
