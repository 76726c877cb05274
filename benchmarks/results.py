"""What is measured, and the JSON file that holds it."""

import platform
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import msgspec
import psutil

from inferlog.pipeline.local.broker import KAFKA_VERSION

RESULTS = Path(__file__).with_name("results.json")
_MAX_START_SHARE = 1 / 3


class Run(msgspec.Struct):
    records: int
    cpu_seconds: float
    wall_seconds: float
    peak_rss: int
    bytes_written: int
    balance: float = 1  # the idlest worker's CPU time over the busiest one's


class Case(msgspec.Struct):
    """One contender on one workload. Its nth run is of the series' nth turn."""

    title: str
    message_bytes: int
    start_cpu_seconds: float
    runs: list[Run]

    def rate(self, run: Run) -> float:
        """Without the start, which is an estimate, and so never takes more than half of a run."""
        return run.records / max(run.cpu_seconds - self.start_cpu_seconds, run.cpu_seconds / 2)

    def median(self, figure: Callable[[Run], float] | None = None) -> float:
        return median(map(figure or self.rate, self.runs))

    @property
    def is_sound(self) -> bool:
        start = self.start_cpu_seconds
        return all(start < run.cpu_seconds * _MAX_START_SHARE and run.balance > 1 / 3 for run in self.runs)


class Series(msgspec.Struct):
    """Cases that took turns, each under "workload/contender". A ratio never spans two series."""

    day: str
    cases: dict[str, Case] = {}
    failed: list[str] = []


class Results(msgspec.Struct):
    machine: str
    series: list[Series] = []

    def latest(self, *names: str) -> list[Case]:
        """From the last series that has them all. Empty if none has, or if one of them has failed since."""
        for series in reversed(self.series):
            if any(name in series.failed for name in names):
                break
            if all(name in series.cases for name in names):
                return [series.cases[name] for name in names]
        return []

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")


def load_results(path: Path) -> Results:
    return msgspec.json.decode(path.read_bytes(), type=Results)


def this_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(psutil.Process().cpu_affinity())} cores ({model[1] if model else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}, "
        f"and Kafka {KAFKA_VERSION} on the same cores"
    )


def with_range(ratios: Sequence[float]) -> str:
    """Return the median of the ratios from several pairs of runs, with their range and their number."""
    if len(ratios) == 1:
        return f"{ratios[0]:.2f} (one pair)"
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}, {len(ratios)} pairs)"
