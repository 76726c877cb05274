"""The ratios that inferlog is meant to reach."""

from typing import Literal, NamedTuple

from benchmarks.results import Results
from benchmarks.workloads import WORKLOADS


class Outcome(NamedTuple):
    ours: float
    theirs: float
    met: bool
    sound: bool


class Target(NamedTuple):
    workload: str
    other: str
    bound: float
    subject: str = "inferlog"
    figure: Literal["rate", "peak_rss"] = "rate"

    def outcome(self, results: Results) -> Outcome | None:
        series = results.latest(self.workload, self.subject, self.other)
        if series is None:
            return None
        cases = series.cases[self.subject], series.cases[self.other]
        ours, theirs = (getattr(case, self.figure) for case in cases)
        met = ours / theirs >= self.bound if self.figure == "rate" else ours / theirs <= self.bound
        return Outcome(ours, theirs, met, all(case.is_sound for case in cases))


# What `--quick` holds the worker to.
FLOOR = Target("single", "faust", 10)
TARGETS = (
    Target("single", "faust", 15),
    Target("single", "ceiling", 0.4),
    *(Target(name, "quix", 2) for name, workload in WORKLOADS.items() if workload.agent == "logs"),
    Target("single", "spark", 1),
    Target("single", "spark", 0.25, figure="peak_rss"),
    Target("sampled", "ceiling", 0.6),
    Target("packed784", "sdk", 8),
    *(Target(name, "sdk", 2) for name in ("list784", "dense32", "sparse")),
    Target("single", "inferlog", 0.8, "s3"),
    Target("single", "inferlog", 0.9, "partitions"),
    Target("single", "inferlog", 0.9, "workers"),
)
