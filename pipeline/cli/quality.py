"""Commands that say how a model is doing: evaluate and report."""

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
    time_option,
    with_flag_groups,
)
from inferlog.pipeline.cli.tables import NoSync, opened_workspace
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.observe.progress import console
from inferlog.pipeline.report.findings import KINDS
from inferlog.pipeline.report.formatting import printable
from inferlog.pipeline.settings import load_settings
from inferlog.pipeline.store.user_files import check_apart, open_output
from inferlog.schemas.calls.times import DAY_MS
from inferlog.schemas.limits import MAX_ROWS

if TYPE_CHECKING:
    from inferlog.pipeline.evaluation.rule import Rule
    from inferlog.pipeline.report.report import Report


@with_flag_groups
def evaluate(
    store: StoreUrl,
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    selection_flags: SelectionFlags,
    output_flags: OutputFlags,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMNS", help="Such as model_version,date or request.plan.")
    ] = None,
    k: Annotated[
        int | None,
        typer.Option(
            "--k",
            "-k",
            min=1,
            max=MAX_ROWS,
            help="The places that count in a ranking; all, and 10 for recall, unless set.",
        ),
    ] = None,
    as_json: AsJson = False,
    no_sync: NoSync = False,
    config: Config = None,
) -> None:
    """Compare a model's predictions with its labels. Times are those of the calls."""
    if k and output_flags.task != "ranking":
        raise typer.BadParameter("--k does nothing without --task ranking")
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


@with_flag_groups
def report(
    store: StoreUrl,
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    selection_flags: SelectionFlags,
    output_flags: OutputFlags,
    page: Annotated[
        str | None,
        typer.Option("-o", metavar="FILE", help="Write an HTML page with charts to this path or URL."),
    ] = None,
    as_json: AsJson = False,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="RANGE", help="Compare with these calls: 2026-01-01..2026-01-15, 30d..7d or one date."
        ),
    ] = None,
    fail_on: Annotated[
        str | None,
        typer.Option(
            metavar="KINDS", help=f"Exit with 1 on such a finding: any, or some of {', '.join(KINDS)}."
        ),
    ] = None,
    fail_since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Fail only on findings that began since then, such as 1d."),
    ] = None,
    no_sync: NoSync = False,
    config: Config = None,
) -> None:
    """Say what changed in a model's calls, the most serious first."""
    settings, failing = load_settings(config), _kinds(fail_on)
    if fail_since is not None and not failing:
        raise typer.BadParameter("--fail-since does nothing without --fail-on")
    if output_flags.task == "ranking":
        raise typer.BadParameter("--task ranking is for evaluate; a report judges the rows' scores")
    recent = 0 if fail_since is None else time_option(fail_since)
    usual = None if baseline is None else _baseline_times(baseline)
    if (output_flags.output or "").lower().endswith(".html"):
        raise typer.BadParameter("--output names one of the model's outputs; the page's file follows -o")
    check_apart([page], [selection_flags.labels], settings.storage)
    selection = selection_flags.selection(model, settings)
    from inferlog.pipeline.report.page import render
    from inferlog.pipeline.report.report import make_report

    with opened_workspace(store, config, no_sync) as workspace:
        made = make_report(workspace, selection, output_flags.hints(), usual)
    for kind, needs, is_there in (
        ("accuracy", "labels", made.accuracy),
        ("latency", "eval_duration_us", any(one.whole for one in made.latency)),
        ("version", "model_version", any(one.weights for one in made.versions)),
    ):
        if kind in split_commas(fail_on and fail_on.lower()) and not is_there:
            made.notes.append(f"--fail-on {kind} does nothing without {needs}.")
    if page:
        with open_output("/dev/stdout" if page == "-" else page, settings.storage) as html:
            html.write(render(made))
        console.print(f"Wrote {page}, with {counted(len(made.findings), 'finding')}.")
    if as_json:
        _print_json(made)
    elif not page:
        _print_text(made)
    else:
        for note in made.notes:
            console.print(note)
    if failed := [one for one in made.findings if one.kind in failing and one.first.times.stop > recent]:
        console.print(f"inferlog: --fail-on matches {counted(len(failed), 'finding')}. {failed[0].sentence}")
        raise typer.Exit(1)


def _kinds(text: str | None) -> set[str]:
    kinds = set(split_commas(text and text.lower()))
    if text is not None and not (kinds and kinds <= {*KINDS, "any", "all"}):
        raise typer.BadParameter(f"--fail-on takes any, or some of {', '.join(KINDS)}")
    return set(KINDS) if kinds & {"any", "all"} else kinds


def _baseline_times(text: str) -> range:
    start, dots, stop = text.replace("/", "..").partition("..")
    try:
        first = time_option(start) if start else 0
        times = range(first, time_option(stop) if dots else first + DAY_MS)
    except typer.BadParameter:
        times = range(0)
    if not times or not (dots or (first % DAY_MS == 0 and start)):
        raise typer.BadParameter(
            "--baseline takes a date, or FROM..UNTIL without the end, as in 2026-01-01..2026-01-15 or 30d..7d"
        )
    return times


def _print_json(made: "Report") -> None:
    result = {
        "model": made.model,
        "by": made.unit,
        "calls": round(sum(made.calls[at].whole for at in made.judged)),
        "rows": made.rows,
        "findings": [one.as_json() for one in made.findings],
        "notes": made.notes,
    }
    print(msgspec.json.encode(result).decode())


def _print_text(made: "Report") -> None:
    print(f"{printable(made.model)}, {made.span(made.judged)}: {counted(made.rows, 'row')}. {made.method}\n")
    print("\n".join(f"{one.kind:<9} {one.sentence}" for one in made.findings) or "No change was found.")
    if made.notes:
        print("", *made.notes, sep="\n")
