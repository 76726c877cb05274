"""`python -m benchmarks.memory`: the worker's peak RSS under strain, with its default budget."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, NamedTuple

import typer

from benchmarks.lineup import INFERLOG
from benchmarks.results import Run
from benchmarks.stall import Stall
from benchmarks.topics import Pool, Topic
from benchmarks.trial import run_once
from benchmarks.usage import Failed
from benchmarks.workloads import WORKLOADS, Workload
from benchmarks.workspace import Workspace, workspace
from inferlog.pipeline.settings import Settings

_STALL_SECONDS = 20
RSS_LIMIT = Settings().memory + 250 * 2**20


class Scenario(NamedTuple):
    workload: Workload
    backlogs: list[float]  # GB; one topic grows from each to the next
    title: str
    stalled: bool = False


SCENARIOS = {
    "backlog": Scenario(WORKLOADS["single"], [0.5, 5], "single calls"),
    "stalled-logs": Scenario(WORKLOADS["single"], [1], "single calls, S3 stalled", True),
    "stalled-shards": Scenario(WORKLOADS["packed784"], [1], "784 values, S3 stalled", True),
    "wide": Scenario(WORKLOADS["wide"], [0.3], "1,000 models on 64 partitions"),
}


def strains(scenario: Scenario, place: Workspace, scale: float) -> Iterator[tuple[int, Run]]:
    """Each backlog's bytes, and the run that drained it."""
    pool = Pool(scenario.workload)
    with Topic(place.broker, pool, scenario.workload.partitions) as topic:
        for gigabytes in scenario.backlogs:
            topic.grow_to(int(gigabytes * scale * 1e9 / pool.message_bytes))
            if scenario.stalled:
                assert place.s3 is not None
                stall = Stall(place.s3, topic.records // 20, _STALL_SECONDS)
                watched = replace(INFERLOG, on_s3=True, settings=(f"http_port = {stall.port}",))
                run = run_once(watched, topic, place.scratch, place.s3, stall.step)
                if not stall.held_back:
                    raise Failed(
                        f"{scenario.title}: the backlog was too small for the stall to stop the worker"
                    )
            else:
                run = run_once(INFERLOG, topic, place.scratch)
            yield topic.records * pool.message_bytes, run


def main(
    scenario: Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(SCENARIOS)}.")] = None,
    scale: Annotated[float, typer.Option(min=0.001, help="Multiplies every backlog.")] = 1,
) -> None:
    """Drain large backlogs, and exit with 1 if peak RSS passes the budget plus 250 MiB."""
    if unknown := {*(scenario or ())} - SCENARIOS.keys():
        raise typer.BadParameter(f"no such scenario: {', '.join(sorted(unknown))}")
    chosen, peak = [SCENARIOS[name] for name in scenario or SCENARIOS], 0
    print("| scenario | backlog, GB | wall s | CPU s | peak RSS, MiB |", "| --- " * 5 + "|", sep="\n")
    with workspace(any(one.stalled for one in chosen)) as place:
        for one in chosen:
            for size, run in strains(one, place, scale):
                times = f"{run.wall_seconds:.1f} | {run.cpu_seconds:.1f}"
                print(
                    f"| {one.title} | {size / 1e9:.2f} | {times} | {run.peak_rss / 2**20:.0f} |", flush=True
                )
                peak = max(peak, run.peak_rss)
    print(f"\nThe target, under {RSS_LIMIT // 2**20} MiB, is {'met' if peak < RSS_LIMIT else 'missed'}.")
    raise typer.Exit(peak >= RSS_LIMIT)


if __name__ == "__main__":
    typer.run(main)
