"""The ratios that are shown, and what inferlog is meant to reach in them."""

from statistics import median
from typing import NamedTuple

from benchmarks.results import Results


class Outcome(NamedTuple):
    pairs: list[float]  # a ratio for each turn in which both ran
    met: bool | None
    sound: bool


class Target(NamedTuple):
    """Both cases are named "workload/contender"."""

    subject: str
    other: str
    bound: float | None = None
    of_memory: bool = False  # the bound is then an upper one, on peak RSS

    def outcome(self, results: Results) -> Outcome | None:
        if not (cases := results.latest(self.subject, self.other)):
            return None
        ours, theirs = (
            [run.peak_rss if self.of_memory else case.rate(run) for run in case.runs] for case in cases
        )
        pairs = [one / other for one, other in zip(ours, theirs, strict=False)]
        met = None
        if self.bound:
            met = median(pairs) <= self.bound if self.of_memory else median(pairs) >= self.bound
        return Outcome(pairs, met, all(case.is_sound for case in cases))


def _against(workload: str, other: str, bound: float | None = None) -> Target:
    """A contender on the same workload, or a whole name."""
    return Target(f"{workload}/inferlog", other if "/" in other else f"{workload}/{other}", bound)


_PLAIN = "single/inferlog"
TARGETS = (
    _against("single", "faust", 15),
    _against("single", "ceiling", 0.4),
    _against("single", "quix", 2),
    _against("single", "iceberg", 1),
    _against("single", "file", 1),
    _against("single", "spark", 1),
    Target(_PLAIN, "single/spark", 0.25, of_memory=True),
    _against("single", "earlier", 1.25),
    Target("single/s3", _PLAIN, 0.8),
    Target("single/partitions", _PLAIN, 0.9),
    Target("single/workers", _PLAIN, 0.9),
    _against("envelope", _PLAIN, 0.7),
    _against("redacted", _PLAIN, 0.5),
    _against("redacted", "envelope/inferlog"),
    _against("redacted", "quix", 3.2),
    _against("sampled", "ceiling", 0.6),
    _against("sampled", "quix", 2),
    _against("paired", _PLAIN, 1 / 3),
    _against("paired", "quix"),
    _against("tensors", _PLAIN, 1 / 3),
    _against("tensors", "quix", 3),
    _against("batch", "quix", 2),
    _against("batch-redacted", "batch/inferlog", 1 / 3),
    _against("batch-redacted", "batch-envelope/inferlog"),
    _against("batch-redacted", "quix", 3),
    _against("chat", "quix", 2),
    _against("streamed", "quix", 2),
    _against("models", "quix", 2),
    _against("wide", _PLAIN, 1 / 3),
    _against("wide", "quix"),
    _against("wide-shared", "quix", 2),
    _against("packed784", "sdk", 8),
    *(_against(name, "sdk", 2) for name in ("list784", "dense32", "sparse")),
)
