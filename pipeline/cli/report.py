"""The command report, which says what changed."""

from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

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

if TYPE_CHECKING:
    from inferlog.pipeline.report.report import Report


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
