"""Commands on files: send, shape, encode, cat and journal."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Annotated, Literal

import msgspec
import typer

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.cli.options import (
    Again,
    BrokerAddress,
    Config,
    InputFile,
    LabelFileFlags,
    ShardOutput,
    check_name,
    with_flag_groups,
)
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.local.offline import run_offline
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.observe.progress import console
from inferlog.pipeline.settings import load_settings
from inferlog.pipeline.store.store import open_store
from inferlog.pipeline.store.user_files import check_apart, checksum, open_output, read_lines
from inferlog.pipeline.streams import STREAMS
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal import tfrecord
from inferlog.schemas.journal.commit import as_dict, decode_segment

DatasetName = Annotated[
    str | None,
    typer.Option("--dataset", metavar="NAME", callback=check_name, help="For examples that name no dataset."),
]


@with_flag_groups
def send(
    kind: Annotated[
        Literal["events", "examples", "labels"], typer.Argument(metavar="events|examples|labels")
    ],
    file: InputFile,
    file_flags: LabelFileFlags,
    dataset: DatasetName = None,
    form: Annotated[
        Literal["jsonl", "data-capture"],
        typer.Option("--format", metavar="FORMAT", help="jsonl, or data-capture for SageMaker's files."),
    ] = "jsonl",
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", callback=check_name, help="For labels and data-capture that name none."),
    ] = None,
    sample_pct: Annotated[
        float | None,
        typer.Option(metavar="PCT", help="For data-capture: the share of calls that the endpoint captures."),
    ] = None,
    again: Again = False,
    broker: BrokerAddress = None,
    config: Config = None,
) -> None:
    """Send a file to Kafka: JSONL line by line, a shard's records, or labels in CSV, JSONL or Parquet."""
    from inferlog.pipeline.capture.files import send_data_capture
    from inferlog.pipeline.evaluation.send import send_labels
    from inferlog.pipeline.kafka.send import Message, send_all, stamped
    from inferlog.pipeline.training.shards import read_examples

    if sample_pct is not None and not (form == "data-capture" and 0 < sample_pct <= 100):
        raise typer.BadParameter(
            "it goes with --format data-capture, and is above 0 and at most 100", param_hint="--sample-pct"
        )
    settings = load_settings(config, broker=broker)
    labels = file_flags.open(file if kind == "labels" else None, settings, model)
    if labels and form == "jsonl" and not dataset:
        sent = send_labels(settings, labels)
        return print(f"Sent {counted(sent, 'label')} to {settings.labels.topics[0]}.", *labels.notes())
    if form == "data-capture":
        if kind != "events" or model is None or dataset:
            raise typer.BadParameter("data-capture goes with events and --model", param_hint="--format")
        return send_data_capture(settings, read_lines(file, settings.storage), model, sample_pct)
    if model is not None and not labels:
        raise typer.BadParameter("only labels and --format data-capture take one", param_hint="--model")
    topic = settings.of(next(s.name for s in STREAMS.values() if s.messages == kind)).topics[0]
    if kind == "examples":
        values = read_examples(file, settings.storage, dataset, settings.datasets)
    elif dataset is None:
        values = ((f"line {number}", line) for number, line in read_lines(file, settings.storage))
    else:
        raise typer.BadParameter("only examples have a dataset", param_hint="--dataset")
    messages: Iterator[Message] = (Message(label, value) for label, value in values)
    if not again and (content := checksum(file, settings.storage)):
        messages = stamped(settings, topic, messages, content, dataset)
    sent = send_all(settings, topic, messages)
    print(f"Sent {counted(sent, kind.removesuffix('s'))} to {topic}.")


def shape(file: InputFile, config: Config = None) -> None:
    """Print the log lines for a file of events. Needs no broker."""
    from inferlog.agents.logs.shaping import LogShaper

    settings = load_settings(config)
    agent = LogShaper(settings.models, settings.read_hmac_key())
    rejected = run_offline(agent, read_lines(file, settings.storage), sys.stdout.buffer, console.print)
    agent.models.warn_of_idle_rules()
    if rejected:
        raise typer.Exit(1)


def encode(file: InputFile, output: ShardOutput, dataset: DatasetName = None, config: Config = None) -> None:
    """Write a file of examples as one shard, leaving out those that are rejected. Needs no broker."""
    from inferlog.agents.training.examples import ExampleEncoder
    from inferlog.pipeline.training.shards import in_dataset

    settings = load_settings(config)
    check_apart([output], [file], settings.storage)
    count, unnamed = 0, False

    def lines() -> Iterator[tuple[int, bytes]]:
        nonlocal count, unnamed
        for number, line in in_dataset(read_lines(file, settings.storage), dataset):
            count, unnamed = count + 1, b'"dataset"' not in line
            yield number, line

    with nullcontext(sys.stdout.buffer) if output == "-" else open_output(output, settings.storage) as shard:
        rejected = run_offline(ExampleEncoder(settings.datasets), lines(), shard, console.print)
        if rejected == count:
            raise DataError(
                f"{f'all {count} rejected' if count else 'no examples'}, so {output} was left alone"
                + ("; --dataset names the dataset of lines that have none" if unnamed else "")
            )
    if rejected:
        raise DataError(f"{rejected} rejected; the other examples were written")


def cat(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders, URLs, or -.")],
    config: Config = None,
) -> None:
    """Print logs, dead letters, journal segments and shards as JSONL."""
    from inferlog.pipeline.admin.cat import print_path

    storage = load_settings(config).storage
    for path in paths:
        print_path(path, storage, sys.stdout.buffer)


def journal(
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="A folder of journal_N files, or a whole store.")
    ],
    as_hex: Annotated[bool, typer.Option("--hex", help="Print each payload, whatever its message.")] = False,
    config: Config = None,
) -> None:
    """Print a journal's commits as JSONL."""
    catalog = Catalog(open_store(folder, load_settings(config).storage))
    found = catalog.journals() or [catalog.journal_in("")]
    if not any(one.numbers() for one in found):
        raise SetupError(f"{folder} holds no journal_N files, and is no store with a _journal folder")
    for one in found:
        for url, segment in one.segments():
            if as_hex:
                for payload in tfrecord.read_frames(segment, url):
                    print(payload.hex())
            else:
                for commit in decode_segment(segment, url):
                    print(msgspec.json.encode(as_dict(commit)).decode())
