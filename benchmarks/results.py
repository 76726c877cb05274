"""What is measured, and the JSON file that holds it."""

import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

import msgspec
import psutil

from inferlog.pipeline.local.jars import KAFKA_VERSION

RESULTS = Path(__file__).with_name("results.json")
MAX_START_SHARE = 0.1


class Run(msgspec.Struct):
    records: int
    cpu_seconds: float
    wall_seconds: float
    peak_rss: int
    bytes_written: int
    balance: float = 1  # the idlest worker's CPU time over the busiest one's

    @property
    def rate(self) -> float:
        return self.records / self.cpu_seconds


class Case(msgspec.Struct):
    """One contender on one workload."""

    start_cpu_seconds: float
    runs: list[Run]

    def median(self, figure: Callable[[Run], float]) -> float:
        return median(map(figure, self.runs))

    @property
    def rate(self) -> float:
        return self.median(lambda run: run.rate)

    @property
    def wall_rate(self) -> float:
        return self.median(lambda run: run.records / run.wall_seconds)

    @property
    def peak_rss(self) -> float:
        return self.median(lambda run: run.peak_rss)

    @property
    def start_share(self) -> float:
        """In the shortest run."""
        return self.start_cpu_seconds / min(run.cpu_seconds for run in self.runs)

    @property
    def is_sound(self) -> bool:
        shared = all(run.balance > 1 / 3 for run in self.runs)
        return len(self.runs) >= 3 and self.start_share < MAX_START_SHARE and shared


class Series(msgspec.Struct):
    """Contenders that took turns on one workload. A ratio never spans two series."""

    workload: str
    time: str
    message_bytes: int
    scale: float
    cases: dict[str, Case]


class Strain(msgspec.Struct):
    """One scenario of the memory benchmark."""

    name: str
    title: str
    backlog_bytes: int
    run: Run


class Results(msgspec.Struct):
    machine: str
    series: list[Series] = []
    memory: dict[str, Strain] = {}
    profiles: dict[str, dict[str, float]] = {}  # by workload, then function
    extras: dict[str, str] = {}  # Markdown, by benchmark

    def add(self, new: Series) -> None:
        """An older series keeps the contenders that the new one lacks, and its own inferlog beside them."""
        replaced, kept = new.cases.keys() - {"inferlog"}, []
        for old in self.series:
            if old.workload != new.workload:
                kept.append(old)
            elif old.cases.keys() - new.cases.keys():
                cases = {name: case for name, case in old.cases.items() if name not in replaced}
                kept.append(msgspec.structs.replace(old, cases=cases))
        self.series = [*kept, new]

    def latest(self, workload: str, *contenders: str) -> Series | None:
        matching = [s for s in self.series if s.workload == workload and s.cases.keys() >= set(contenders)]
        return matching[-1] if matching else None


def load_results(path: Path) -> Results:
    return msgspec.json.decode(path.read_bytes(), type=Results)


@contextmanager
def saving(path: Path) -> Iterator[Results]:
    """Yields what the file holds, unless that was measured on another machine, and writes it back."""
    earlier = load_results(path) if path.exists() else None
    results = earlier if earlier and earlier.machine == _machine() else Results(_machine())
    yield results
    path.write_bytes(msgspec.json.format(msgspec.json.encode(results), indent=1) + b"\n")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(psutil.Process().cpu_affinity())} cores ({model[1] if model else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}, "
        f"and Kafka {KAFKA_VERSION} on the same cores"
    )
