"""`python -m benchmarks`: inferlog beside its peers, on a Kafka of its own."""

import math
import time
from datetime import date
from typing import Annotated

import typer

from benchmarks.lineup import CONTENDERS, PLAN, Contender, at_commit
from benchmarks.report import PAGE, table, write_report
from benchmarks.results import RESULTS, Results, Series, load_results, this_machine
from benchmarks.series import Bench, Entry, take_turns
from benchmarks.targets import TARGETS, Target
from benchmarks.usage import Failed
from benchmarks.workloads import WORKLOADS
from benchmarks.workspace import workspace
from inferlog.pipeline.observe.progress import console

_CLOSING_SECONDS = 30  # for the last check, the report, and deleting the topics


def entries_for(
    workloads: list[str], contenders: list[str], earlier: Contender | None, scale: float
) -> list[Entry]:
    """Those that are named, or all, and inferlog's runs that they are compared with."""
    wanted = {
        f"{name}/{one}" for name in workloads or PLAN for one in ("inferlog", *(contenders or PLAN[name]))
    }
    wanted |= {one.other for one in TARGETS if one.subject in wanted and one.other.endswith("/inferlog")}
    entries = []
    for name, sizes in PLAN.items():
        if earlier and name in (workloads or ["single"]):
            entries.append(Entry(WORKLOADS[name], earlier, math.ceil(sizes["inferlog"] * 1000 * scale)))
        for one, thousands in sizes.items():
            if f"{name}/{one}" in wanted:
                entries.append(Entry(WORKLOADS[name], CONTENDERS[one], math.ceil(thousands * 1000 * scale)))
    if idle := {*contenders} - {entry.contender.name for entry in entries}:
        raise Failed(f"{', '.join(sorted(idle))} runs on none of these workloads")
    return entries


def main(
    workload: Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(WORKLOADS)}.")] = None,
    contender: Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(CONTENDERS)}.")] = None,
    against: Annotated[
        str | None, typer.Option(help="A commit to run too, on single calls or the named workloads.")
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Turns, at most.")] = 5,
    minutes: Annotated[float, typer.Option(min=1, help="End within this time.")] = 60,
    scale: Annotated[float, typer.Option(min=0.001, help="Multiplies the length of every run.")] = 1,
    save: Annotated[
        bool,
        typer.Option("--save", help="Write results.json, and the table and chart of docs/performance.md."),
    ] = False,
) -> None:
    """Measure inferlog and its peers in turns, and check what each wrote. Exits with 1 if one has failed."""
    deadline = time.monotonic() + minutes * 60 - _CLOSING_SECONDS
    if unknown := {*(workload or ())} - WORKLOADS.keys() | {*(contender or ())} - CONTENDERS.keys():
        raise typer.BadParameter(f"no such workload or contender: {', '.join(sorted(unknown))}")
    if save and scale < 1:
        raise typer.BadParameter("only runs of full size are saved; leave out --scale or --save")
    try:
        entries = entries_for(workload or [], contender or [], at_commit(against) if against else None, scale)
    except Failed as error:
        raise typer.BadParameter(str(error)) from None
    series = Series(date.today().isoformat())
    saved = Results(this_machine(), [series])
    if save and (workload or contender) and (old := load_results(RESULTS)).machine == saved.machine:
        saved.series[:0] = old.series
    try:
        with workspace(any(entry.contender.on_s3 for entry in entries)) as place:
            for _ in take_turns(entries, series, Bench(place, scale).measure, runs, deadline):
                if save:
                    saved.save(RESULTS)
    finally:
        if save and series.cases:
            write_report(saved, PAGE)
        print(_measured(series))
    if missing := [entry.name for entry in entries if entry.name not in series.cases]:
        console.print(f"Failed, or had no time: {', '.join(missing)}")
        raise typer.Exit(1)


def _measured(series: Series) -> str:
    results = Results("", [series])
    earlier = [name for name in series.cases if name.endswith("/earlier") and name != "single/earlier"]
    targets = [*TARGETS, *(Target(name.replace("/earlier", "/inferlog"), name) for name in earlier)]
    return table(results, [target for target in targets if target.outcome(results)])


if __name__ == "__main__":
    typer.run(main)
