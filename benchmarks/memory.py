"""`python -m benchmarks.memory`: the worker's peak RSS under strain, with its default budget."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from benchmarks.lineup import INFERLOG
from benchmarks.results import RESULTS, Results, Strain, saving
from benchmarks.stall import Stall
from benchmarks.tables import RSS_LIMIT, memory_table
from benchmarks.topics import Pool, Topic
from benchmarks.trial import run_once
from benchmarks.usage import Failed
from benchmarks.workloads import WORKLOADS, Workload
from benchmarks.workspace import Workspace, workspace
from inferlog.pipeline.observe.progress import console

_STALL_SECONDS = 20


class Scenario(NamedTuple):
    workload: Workload
    backlogs: dict[str, float]  # GB, by the name of the result; one topic grows from each to the next
    title: str
    stalled: bool = False


SCENARIOS = {
    "backlog": Scenario(WORKLOADS["single"], {"tenth": 0.5, "backlog": 5}, "single calls"),
    "stalled-logs": Scenario(WORKLOADS["single"], {"stalled-logs": 1}, "single calls, S3 stalled", True),
    "stalled-shards": Scenario(WORKLOADS["packed784"], {"stalled-shards": 1}, "784 values, S3 stalled", True),
    "wide": Scenario(WORKLOADS["wide"], {"wide": 0.3}, "1,000 models on 64 partitions"),
}


def strains(scenario: Scenario, place: Workspace, scale: float) -> list[Strain]:
    pool, found = Pool(scenario.workload), []
    with Topic(place.broker, pool, scenario.workload.partitions) as topic:
        for name, gigabytes in scenario.backlogs.items():
            console.print(f"{scenario.title}, {gigabytes * scale:g} GB")
            topic.grow_to(int(gigabytes * scale * 1e9 / pool.message_bytes))
            if scenario.stalled:
                assert place.s3 is not None
                stall = Stall(place.s3, topic.records // 20, _STALL_SECONDS)
                watched = replace(INFERLOG, on_s3=True, settings=(f"http_port = {stall.port}",))
                run = run_once(watched, topic, place.scratch, place.s3, stall.step)
                if not stall.held_back:
                    raise Failed(
                        f"{name}: the backlog was too small for the stalled store to stop the worker"
                    )
            else:
                run = run_once(INFERLOG, topic, place.scratch)
            found.append(Strain(name, scenario.title, topic.records * pool.message_bytes, run))
    return found


def main(
    scenario: Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(SCENARIOS)}.")] = None,
    scale: Annotated[float, typer.Option(min=0.001, help="Multiplies every backlog.")] = 1,
    results: Annotated[
        Path | None, typer.Option(help="The file to add to; benchmarks/results.json for runs of full size.")
    ] = None,
) -> None:
    """Drain large backlogs, and exit with 1 if peak RSS passes the budget plus 250 MiB."""
    if unknown := {*(scenario or ())} - SCENARIOS.keys():
        raise typer.BadParameter(f"no such scenario: {', '.join(sorted(unknown))}")
    chosen = [SCENARIOS[name] for name in scenario or SCENARIOS]
    results = results or (RESULTS if scale >= 1 else None)
    measured = Results("")
    with workspace(any(one.stalled for one in chosen)) as place:
        for one in chosen:
            found = {strain.name: strain for strain in strains(one, place, scale)}
            measured.memory |= found
            if results:
                with saving(results) as saved:
                    saved.memory |= found
    print(memory_table(measured))
    raise typer.Exit(any(strain.run.peak_rss >= RSS_LIMIT for strain in measured.memory.values()))


if __name__ == "__main__":
    typer.run(main)
