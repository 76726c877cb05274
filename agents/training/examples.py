"""The training agent: each example of a batch becomes a record or a dead letter."""

from collections.abc import Mapping, Sequence

from inferlog.agents.contract import (
    SLICE_BYTES,
    KafkaRecord,
    Route,
    Run,
    Sink,
    check_name,
    explain,
)
from inferlog.agents.training.dataset import Dataset
from inferlog.agents.training.settings import DatasetSettings
from inferlog.schemas.errors import Rejected
from inferlog.schemas.messages.example import Addressed, decode_as
from inferlog.schemas.messages.wrapping import unwrapped


class ExampleEncoder:
    def __init__(self, datasets: Mapping[str, DatasetSettings], redacts_letters: bool = False) -> None:
        self._redacts_letters = redacts_letters
        self._datasets = {name: Dataset(settings) for name, settings in datasets.items()}
        self._default = self._datasets.get("*") or Dataset(DatasetSettings())

    def process(self, records: Sequence[KafkaRecord], sink: Sink) -> int:
        runs: dict[tuple[str, str], Run] = {}
        seen: dict[str, Dataset] = {}
        dataset = self._default
        done = output = 0
        clock, deadline = sink.clock, sink.deadline
        for record in records:
            if done and (output > SLICE_BYTES or clock() > deadline):
                break
            done += 1
            name = ""
            try:
                if not (value := record.value):
                    raise Rejected("no_data", "the record has no value")
                if value[:2] != b'{"':
                    value = unwrapped(value)
                # One pass is enough for an example with the same field names as the one before it.
                example = dataset.decode(value)
                named = (example or decode_as(Addressed, value)).dataset
                if named not in seen:
                    check_name(named, "dataset's name")
                    seen[named] = self._datasets.get(named, self._default)
                name, dataset = named, seen[named]
                if example is None or type(example) is not dataset.example_type:
                    example = decode_as(dataset.example_type, value)
                key = name, dataset.split(example)
                encoded = dataset.encode(example)
            except Exception as error:  # no record may stop the worker
                sink.reject([record], name, *explain(error, "bad_example"), self._redacts_letters)
                output += len(record.value or b"")
                continue
            run = runs.get(key)
            if run is None:
                run = runs[key] = Run(record.offset)
            run.parts.append(encoded)
            output += len(encoded)
            run.times.append(record.timestamp)
        for (name, split), run in runs.items():
            sink.write(Route("training", name, split=split), run)
        return done
