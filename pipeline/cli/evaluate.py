"""The command evaluate, which compares predictions with labels."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from inferlog.pipeline.cli.options import (
    AsJson,
    Config,
    OutputFlags,
    SelectionFlags,
    StoreUrl,
    split_commas,
    with_flag_groups,
)
from inferlog.pipeline.cli.tables import NoSync, opened_workspace
from inferlog.pipeline.settings import load_settings
from inferlog.schemas.limits import MAX_ROWS

if TYPE_CHECKING:
    from inferlog.pipeline.evaluation.rule import Rule

Places = Annotated[
    int | None,
    typer.Option(
        "--k",
        "-k",
        min=1,
        max=MAX_ROWS,
        help="How many top places of a ranking count.",
        show_default="all; 10 for recall",
    ),
]


@with_flag_groups
def evaluate(
    store: StoreUrl,
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    selection_flags: SelectionFlags,
    output_flags: OutputFlags,
    by: Annotated[
        str | None,
        typer.Option(metavar="COLUMNS", help="Group by these columns, such as model_version,date."),
    ] = None,
    k: Places = None,
    as_json: AsJson = False,
    no_sync: NoSync = False,
    config: Config = None,
) -> None:
    """Compute a model's accuracy and other metrics from its labels."""
    output_flags.check_ranking(k)
    selection = selection_flags.selection(model, load_settings(config))
    from inferlog.pipeline.evaluation.metrics import group_keys, measure
    from inferlog.pipeline.evaluation.ranking import RECALL_K
    from inferlog.pipeline.evaluation.rule import find_rule
    from inferlog.pipeline.query.join import AMBIGUOUS

    with opened_workspace(store, config, no_sync) as workspace:
        rows = selection.run(workspace)
        keys = group_keys(rows.schema, split_commas(by))
        rule = find_rule(rows, output_flags.hints())
        groups, unanswered = measure(rows, rule, keys, k)
    assert rows.join
    if as_json:
        read_as = {"task": rule.task, "positive": rule.positive, "threshold": rule.threshold}
        read_as |= {"k": k or RECALL_K} if rule.task == "ranking" else {}
        read_as |= {"item": str(rows.join.item)} if rows.join.item else {}
        counts = asdict(rows.join.counts) | {"no_prediction": unanswered}
        result = {"model": model, "output": str(rule.output), **read_as, **counts, "groups": groups}
        print(msgspec.json.encode(result).decode())
        return
    print(_how_read(rule, k or RECALL_K, k is not None), end="\n\n")
    Console(width=10_000).print(_table(groups, list(keys)))
    print("", *rows.join.counts.sentences(), sep="\n")
    if rows.join.item:
        print(f"The labels' items are compared with {rows.join.item}.")
    if unanswered:
        fate = "count as not returned" if rule.task == "ranking" else "are in no figure"
        print(f"{unanswered:,} of the matched rows have no usable {rule.output}, and {fate}.")
    if rows.join.counts.ambiguous:
        print(AMBIGUOUS)


def _how_read(rule: "Rule", k: int, cuts_all: bool) -> str:
    text = f"{rule.output}, read as {rule.task}"
    if rule.task == "ranking":
        which = "NDCG, MRR and recall are" if cuts_all else "Recall is"
        return f"{text}. {which} of the first {k}. Calls with no relevant row are only in roc_auc."
    if rule.threshold is not None:
        return f"{text}: {rule.threshold:g} or more means {rule.positive!r}."
    if rule.task == "numbers":
        return f"{text}."
    which = "means over the classes" if rule.positive is None else f"those of {rule.positive!r}"
    return f"{text}. Precision and recall are {which}."


def _table(groups: list[dict[str, Any]], keys: list[str]) -> Table:
    def cell(name: str, value: Any) -> Text:
        if value is None:
            return Text("-")
        if name in keys:
            return Text(text if (text := str(value)).isprintable() else ascii(text))
        if type(value) is int:
            return Text(f"{value:,}")
        return Text(f"{value:,.4f}" if 0.001 <= value < 1e15 else f"{value:.3g}")

    names = list(groups[0]) if groups else []
    columns = (Column(Text(name), justify="left" if name in keys else "right") for name in names)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for group in groups:
        table.add_row(*(cell(name, group[name]) for name in names))
    return table
