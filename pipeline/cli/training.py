"""Commands for people who train: manifest, dataset, and idx encode, send and export."""

import functools
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from inferlog.agents.logs.settings import settings_of
from inferlog.pipeline.cli.failures import EXPECTED
from inferlog.pipeline.cli.options import (
    Again,
    BrokerAddress,
    Config,
    SelectionFlags,
    ShardOutput,
    Since,
    StoreUrl,
    Until,
    Where,
    check_name,
    size_option,
    split_commas,
    time_option,
    time_range,
    with_flag_groups,
)
from inferlog.pipeline.cli.tables import NoSync, Scheduler, opened_workspace
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.observe.progress import console, progress
from inferlog.pipeline.settings import load_settings
from inferlog.pipeline.store.store import StorageSettings, open_store
from inferlog.pipeline.store.user_files import check_apart, open_output
from inferlog.schemas.files.idx import IdxType
from inferlog.schemas.tensor import ValueType

if TYPE_CHECKING:
    from inferlog.pipeline.training.idx_files import IdxExamples

idx = typer.Typer(
    help="IDX files, the format of MNIST: to a shard, to Kafka, and back.", no_args_is_help=True
)
_SHARD_BYTES = 150 * 10**6
_IDX_PANEL = "IDX input"


def _row_shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise typer.BadParameter("expected sizes such as 28,28", param_hint="--shape") from None


def manifest(
    store: StoreUrl,
    dataset: Annotated[str, typer.Argument(metavar="DATASET")],
    name: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", callback=check_name, help="The snapshot's name.", show_default="the current time"
        ),
    ] = None,
    since: Since = None,
    until: Until = None,
    shard_size: Annotated[
        int | None,
        typer.Option(
            parser=size_option,
            metavar="SIZE",
            help="Copy the records into shards of this size, such as 150MB.",
        ),
    ] = None,
    allow_empty_rows: Annotated[
        bool, typer.Option("--allow-empty-rows", help="Accept all-zero sparse rows, which crash XGBoost.")
    ] = False,
    config: Config = None,
) -> None:
    """Check a dataset, freeze a snapshot, and print its SageMaker channels. Times refer to commits."""
    from inferlog.pipeline.training.snapshot import Snapshot

    storage, times = load_settings(config).storage, time_range(since, until)
    name = name or datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")
    with progress("done") as bar:
        snapshot = Snapshot(open_store(store, storage), storage, dataset, name, bar)
        frozen = snapshot.freeze(times, shard_size, allow_empty_rows)
    snapshot.announce(frozen)
    print(json.dumps(snapshot.channels(frozen), indent=2))


@dataclass
class IdxInput:
    """A pair of IDX files, and how they become examples."""

    features: Annotated[str, typer.Argument(metavar="FEATURES", help="An IDX file, which may be compressed.")]
    labels: Annotated[
        str | None, typer.Argument(metavar="LABELS", help="An IDX file with as many examples.")
    ] = None
    sparse: Annotated[
        bool, typer.Option("--sparse", help="Keep only the non-zero values.", rich_help_panel=_IDX_PANEL)
    ] = False
    label_column: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="Use only this column of the labels, counted from 0.",
            rich_help_panel=_IDX_PANEL,
        ),
    ] = None
    value_type: Annotated[
        ValueType | None,
        typer.Option(
            help="The type to store values in.",
            show_default="one that loses nothing",
            rich_help_panel=_IDX_PANEL,
        ),
    ] = None

    @contextmanager
    def examples(self, storage: StorageSettings) -> Iterator["IdxExamples"]:
        from inferlog.pipeline.training.idx_files import IdxExamples, open_pair

        if self.labels is None and self.label_column is not None:
            raise typer.BadParameter("--label-column needs LABELS")
        if self.features == self.labels == "-":
            raise typer.BadParameter("only one of FEATURES and LABELS can be standard input")
        with progress("bytes") as bar:
            advance = functools.partial(bar.advance, bar.add_task("Checking", total=None))
            with open_pair(self.features, self.labels, self.label_column, storage, advance) as pair:
                bar.stop()
                if pair.labels and pair.features.header.width == 1 < pair.labels.header.width:
                    console.print(
                        f"Warning: an example has one feature and {pair.labels.header.width} labels. "
                        "Are the files swapped? FEATURES comes first."
                    )
                yield IdxExamples(pair, self.sparse, self.value_type)


@idx.command()
@with_flag_groups
def encode(output: ShardOutput, files: IdxInput, config: Config = None) -> None:
    """Convert IDX files, the format of MNIST, to one shard."""
    storage = load_settings(config).storage
    check_apart([output], [files.features, files.labels], storage)
    with (
        files.examples(storage) as examples,
        nullcontext(sys.stdout.buffer) if output == "-" else open_output(output, storage) as shard,
        progress("examples") as bar,
    ):
        task = bar.add_task("Encoding", total=examples.count)
        for count, records in examples.records():
            shard.write(records)
            bar.advance(task, count)
    console.print(f"Wrote {counted(examples.count, 'example')} to {output}.")


@idx.command()
@with_flag_groups
def send(
    dataset: Annotated[str, typer.Option(metavar="NAME", callback=check_name, help="The dataset's name.")],
    split: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", callback=check_name, help="The examples' split.", show_default="from the settings"
        ),
    ] = None,
    *,
    files: IdxInput,
    again: Again = False,
    broker: BrokerAddress = None,
    config: Config = None,
) -> None:
    """Check IDX files, and then send their examples to Kafka."""
    from inferlog.pipeline.kafka.send import Message, send_all, stamped

    settings = load_settings(config, broker=broker)
    topic = settings.training.topics[0]
    with files.examples(settings.storage) as examples, progress("examples") as bar:
        rules = settings.datasets.get(dataset) or settings.datasets.get("*")
        values = bar.track(examples.messages(dataset, split, rules), examples.count, description="Sending")
        # One key is one partition, so the shards keep the file's order.
        key = examples.pair.origin.features.sha256[:12].encode()
        messages: Iterator[Message] = (Message(f"example {n}", value, key) for n, value in enumerate(values))
        if not again:
            messages = stamped(settings, topic, messages, examples.pair.origin, files, dataset, split)
        sent = send_all(settings, topic, messages)
    print(f"Sent {counted(sent, 'example')} to {topic}.")


@idx.command()
def export(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Shards, folders or manifests.")],
    output: Annotated[
        str,
        typer.Option(
            "--output",
            "-o",
            metavar="FEATURES",
            help="The file of features. A .gz or .xz suffix compresses it.",
        ),
    ],
    labels: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write the labels to this file.")
    ] = None,
    idx_type: Annotated[IdxType | None, typer.Option("--type", help="The features' type.")] = None,
    label_type: Annotated[IdxType | None, typer.Option(help="The labels' type.")] = None,
    shape: Annotated[
        str | None, typer.Option(metavar="N,N", help="The shape of one example's features.")
    ] = None,
    config: Config = None,
) -> None:
    """Convert shards to IDX files, by default with the types and shapes they were imported with."""
    from inferlog.pipeline.training.idx_files import Output, export_idx
    from inferlog.pipeline.training.shards import find_shards, shard_blocks

    if output == labels or "-" in (output, labels):
        raise typer.BadParameter("--output and --labels must be two different files")
    storage = load_settings(config).storage
    features = Output(output, idx_type, None if shape is None else _row_shape(shape))
    shards = [shard for source in sources for shard in find_shards(source, storage)]
    check_apart([output, labels], [*sources, *(shard.url for shard in shards)], storage)
    blocks = shard_blocks(shards, storage)
    with progress("examples") as bar:
        advance = functools.partial(bar.advance, bar.add_task("Exporting", total=None))
        count = export_idx(blocks, features, Output(labels, label_type) if labels else None, storage, advance)
    console.print(f"Wrote {counted(count, 'example')} to {output}.")


@with_flag_groups
def dataset(
    store: StoreUrl,
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    selection_flags: SelectionFlags,
    name: Annotated[str, typer.Option(metavar="NAME", callback=check_name, help="The set's name.")],
    features: Annotated[
        str | None,
        typer.Option(
            metavar="FIELDS",
            help="The fields to use, such as age,zip:category,outputs.risk.",
            show_default="the whole request",
        ),
    ] = None,
    features_from: Annotated[
        str | None, typer.Option(metavar="FILE", help="Encode features as in an earlier set's features.json.")
    ] = None,
    split: Annotated[
        str,
        typer.Option(
            metavar="HOW",
            help="Split by time, or by a field with key:FIELD:80/20. A third share makes a test split.",
        ),
    ] = "time:80/20",
    split_batches: Annotated[
        bool, typer.Option("--split-batches", help="Allow one batch's rows to go to different splits.")
    ] = False,
    as_of: Annotated[
        int | None,
        typer.Option(
            parser=time_option, metavar="TIME", help="Ignore later calls and labels, to reproduce a set."
        ),
    ] = None,
    form: Annotated[
        Literal["recordio", "parquet", "chat"],
        typer.Option(
            "--format",
            metavar="FORMAT",
            help="Write recordio, parquet, or chat (OpenAI's fine-tuning format).",
        ),
    ] = "recordio",
    where: Where = None,
    no_labels: Annotated[bool, typer.Option("--no-labels", help="Use all calls, without labels.")] = False,
    label_type: Annotated[
        Literal["number", "classes"] | None,
        typer.Option(help="How labels are read.", show_default="classes if any is text"),
    ] = None,
    value_type: Annotated[
        Literal["float32", "float64"] | None,
        typer.Option(help="The type to store values in.", show_default="float32"),
    ] = None,
    shard_size: Annotated[
        int | None,
        typer.Option(
            parser=size_option,
            metavar="SIZE",
            help="The approximate size of each file.",
            show_default="150MB",
        ),
    ] = None,
    no_sync: NoSync = False,
    scheduler: Scheduler = None,
    config: Config = None,
) -> None:
    """Make a training set from a model's calls and labels, and print its location."""
    settings = load_settings(config)
    selection = replace(selection_flags.selection(model, settings), where=where, as_of=as_of)
    import duckdb

    from inferlog.pipeline.report.overlap import overlapping_incidents
    from inferlog.pipeline.training.sets.build import build
    from inferlog.pipeline.training.sets.features import read_features
    from inferlog.pipeline.training.sets.rows import Recipe, Splitting
    from inferlog.pipeline.training.snapshot import Snapshot

    if shard_size and form == "chat":
        raise typer.BadParameter("a split of chats is one file", param_hint="--shard-size")
    recipe = Recipe(
        form=form,
        splitting=Splitting.parse(split),
        shard_bytes=shard_size or _SHARD_BYTES,
        rows_from=settings_of(settings.models, model).rows_from,
        fields=tuple(split_commas(features)),
        features=read_features(features_from, settings.storage) if features_from else None,
        label_type=label_type,
        value_type=value_type,
        no_labels=no_labels,
        split_batches=split_batches,
    )
    if as_of is not None and as_of > time.time() * 1000:
        console.print("Warning: --as-of is in the future, so the same command can give another set later.")
    with opened_workspace(store, config, no_sync, scheduler) as workspace, progress("rows") as bar:
        workspace.tables.models([model])
        snapshot = Snapshot(workspace.tables.store, settings.storage, model, name, bar)
        made, rows = build(workspace, selection, recipe, snapshot)
        try:
            for line in overlapping_incidents(selection, rows):
                console.print(line)
        except (*EXPECTED, duckdb.Error) as error:  # the set is complete, and must be announced
            console.print(f"Warning: the set's rows were not checked for incidents: {type(error).__name__}.")
    snapshot.announce(made)
    if form == "chat":
        print(*(one.prefix + one.shards[0].name for one in made.splits.values()), sep="\n")
        return
    if form == "parquet":
        # SageMaker's XGBoost takes the first column for the label, and needs numbers in all the others.
        if made.weighted:
            console.print("Calls were sampled. The weights are in the column weight.")
        console.print("For a SageMaker channel, use --format recordio; its XGBoost can't read these files.")
        print(*(one.prefix for one in made.splits.values()), sep="\n")
        return
    if made.weighted:
        console.print(
            "Calls were sampled. The weights are in read_batches, as Batch.weights; "
            "SageMaker's algorithms ignore them."
        )
    print(json.dumps(snapshot.channels(made), indent=2))
