"""`python -m benchmarks`: inferlog beside its peers, on a Kafka of its own."""

from pathlib import Path
from typing import Annotated

import typer

from benchmarks.lineup import CONTENDERS, PLAN
from benchmarks.results import RESULTS, Results, saving
from benchmarks.series import Bench
from benchmarks.tables import figures_table, targets_table
from benchmarks.targets import FLOOR, TARGETS
from benchmarks.usage import Failed
from benchmarks.workloads import WORKLOADS
from benchmarks.workspace import workspace
from inferlog.pipeline.observe.progress import console


def main(
    workload: Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(WORKLOADS)}.")] = None,
    contender: Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(CONTENDERS)}.")] = None,
    runs: Annotated[int, typer.Option(min=1, help="Runs per contender.")] = 3,
    scale: Annotated[float, typer.Option(min=0.001, help="Multiplies the length of every run.")] = 1,
    quick: Annotated[
        bool, typer.Option("--quick", help="Only single calls against plain Faust; fails below 10 times.")
    ] = False,
    results: Annotated[
        Path | None, typer.Option(help="The file to add to; benchmarks/results.json for runs of full size.")
    ] = None,
) -> None:
    """Measure inferlog and its peers in turns, and check what each wrote."""
    if quick:
        workload, contender = [FLOOR.workload], [FLOOR.other]
    unknown = {*(workload or ())} - WORKLOADS.keys() | {*(contender or ())} - CONTENDERS.keys()
    if unknown:
        raise typer.BadParameter(f"no such workload or contender: {', '.join(sorted(unknown))}")
    chosen = {"inferlog", *(contender or CONTENDERS)}
    plan = {name: [CONTENDERS[one] for one in PLAN[name] if one in chosen] for name in workload or PLAN}
    if results is None and scale >= 1 and runs >= 3 and not quick:
        results = RESULTS
    measured, failed = Results(""), False
    with workspace(any(one.on_s3 for contenders in plan.values() for one in contenders)) as place:
        bench = Bench(*place, runs, scale)
        for name, contenders in plan.items():
            try:
                measured.add(series := bench.series(WORKLOADS[name], contenders))
            except Failed as error:  # the other workloads still count
                console.print(str(error), markup=False)
                failed = True
                continue
            if results:
                with saving(results) as saved:
                    saved.add(series)
    print(figures_table(measured), targets_table(measured, [FLOOR] if quick else TARGETS), sep="\n\n")
    floor = FLOOR.outcome(measured)
    raise typer.Exit(failed or (quick and not (floor and floor.met)))


if __name__ == "__main__":
    typer.run(main)
