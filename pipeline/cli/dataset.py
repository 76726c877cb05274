"""The dataset command."""

import json
import time
from dataclasses import replace
from typing import Annotated, Literal

import typer

from inferlog.agents.logs.settings import settings_of
from inferlog.pipeline.cli.label_options import SelectionFlags
from inferlog.pipeline.cli.options import (
    Config,
    StoreUrl,
    check_name,
    split_commas,
    time_option,
    with_flag_groups,
)
from inferlog.pipeline.cli.tables import NoSync, opened_workspace
from inferlog.pipeline.cli.training import parse_size
from inferlog.pipeline.observe.progress import console, progress
from inferlog.pipeline.settings import load_settings

_SHARD_BYTES = 150 * 10**6


@with_flag_groups
def dataset(
    store: StoreUrl,
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    selection_flags: SelectionFlags,
    name: Annotated[str, typer.Option(metavar="NAME", callback=check_name, help="The snapshot's name.")],
    features: Annotated[
        str | None,
        typer.Option(metavar="FIELDS", help="Such as age,zip:category,outputs.risk; the request unless set."),
    ] = None,
    features_from: Annotated[
        str | None, typer.Option(metavar="FILE", help="Encode as an earlier run's features.json says.")
    ] = None,
    split: Annotated[
        str,
        typer.Option(metavar="HOW", help="time:80/20, or key:FIELD:80/20; a third share is a test split."),
    ] = "time:80/20",
    split_batches: Annotated[
        bool, typer.Option("--split-batches", help="Let a batch's rows go to the splits of their keys.")
    ] = False,
    as_of: Annotated[
        int | None,
        typer.Option(
            parser=time_option, metavar="TIME", help="Ignore later labels and calls, to repeat a run."
        ),
    ] = None,
    form: Annotated[
        Literal["recordio", "parquet", "chat"],
        typer.Option(
            "--format", metavar="FORMAT", help="recordio, parquet, or chat for OpenAI's fine-tuning."
        ),
    ] = "recordio",
    where: Annotated[
        str | None,
        typer.Option(metavar="SQL", help="Only these rows: FIELD=VALUE, or SQL such as label > 3."),
    ] = None,
    no_labels: Annotated[bool, typer.Option("--no-labels", help="Take all calls, and no labels.")] = False,
    label_type: Annotated[
        Literal["number", "classes"] | None, typer.Option(help="Classes if any label is text, unless set.")
    ] = None,
    value_type: Annotated[
        Literal["float32", "float64"] | None, typer.Option(help="float32 unless set.")
    ] = None,
    shard_size: Annotated[
        int | None, typer.Option(parser=parse_size, metavar="SIZE", help="About 150MB unless set.")
    ] = None,
    no_sync: NoSync = False,
    config: Config = None,
) -> None:
    """Make a training set from a model's calls and labels, and print the channels for a training job."""
    settings = load_settings(config)
    selection = replace(selection_flags.selection(model, settings), where=where, as_of=as_of)
    from inferlog.pipeline.training.sets.build import build
    from inferlog.pipeline.training.sets.features import read_features
    from inferlog.pipeline.training.sets.recipe import Recipe, Splitting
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
    with opened_workspace(store, config, no_sync) as workspace, progress("rows") as bar:
        workspace.tables.models([model])
        snapshot = Snapshot(workspace.tables.store, settings.storage, model, name, bar)
        made = build(workspace, selection, recipe, snapshot)
    snapshot.announce(made)
    if form == "chat":
        print(*(one.prefix + one.shards[0].name for one in made.splits.values()), sep="\n")
        return
    if made.weighted:
        where_kept = "the column weight" if form == "parquet" else "read_batches, as Batch.weights"
        console.print(
            f"Calls were sampled. The weights are in {where_kept}; SageMaker's algorithms ignore them."
        )
    print(json.dumps(snapshot.channels(made), indent=2))
