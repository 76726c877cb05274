"""Reads the examples in a file for `send` and `encode`."""

from collections.abc import Iterable, Iterator, Mapping

import msgspec

from inferlog.agents.training.settings import DatasetSettings
from inferlog.pipeline.store.input import lines_of, open_input, without_secrets
from inferlog.pipeline.store.settings import StorageSettings
from inferlog.pipeline.training.shard_examples import shard_examples
from inferlog.schemas.files import recordio
from inferlog.schemas.files.kinds import Kind, kind_of


def read_examples(
    url: str, storage: StorageSettings, dataset: str | None, datasets: Mapping[str, DatasetSettings]
) -> Iterator[tuple[str, bytes]]:
    """Yield each example of a JSONL file or a shard as JSON, after a name for errors, such as "line 3"."""
    name = without_secrets(url)
    with open_input(url, storage) as stream:
        if kind_of(stream.peek()) is not Kind.SHARD:
            lines = in_dataset(lines_of(stream, name), dataset)
            yield from ((f"line {number}", line) for number, line in lines)
            return
        default = datasets.get("*") or DatasetSettings()
        for number, example in enumerate(shard_examples(name, recordio.read_blocks(stream, name)), 1):
            example["dataset"] = dataset or example["dataset"]
            rules = datasets.get(example["dataset"], default)
            fields = {"features": rules.features_field, "label": rules.label_field}
            yield f"record {number}", msgspec.json.encode({fields.get(k, k): v for k, v in example.items()})


def in_dataset(lines: Iterable[tuple[int, bytes]], dataset: str | None) -> Iterator[tuple[int, bytes]]:
    """Yield the lines with `dataset` as their first member. A line's own comes later, and so wins."""
    member = b'{"dataset":' + msgspec.json.encode(dataset)
    for number, line in lines:
        if dataset is not None and (text := line.lstrip()).startswith(b"{"):
            line = member + (b"" if text[1:].lstrip().startswith(b"}") else b",") + text[1:]
        yield number, line
