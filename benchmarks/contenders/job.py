"""What the harness asks of a contender, and how the contender says that the measurement begins."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Literal, NamedTuple, Self

CLOCK_MARK = "clock "
# What is to be made of the messages. The first three are of events, the next two of halves of calls.
Work = Literal["mly", "envelope", "redacted", "paired", "scrubbed", "shards"]
OF_HALVES = ("paired", "scrubbed")


class Job(NamedTuple):
    broker: str
    topic: str
    group: str
    store: str
    records: int  # all that the topic holds
    sample_pct: float
    work: Work

    @classmethod
    def given(cls) -> Self:
        return cls(*json.loads(sys.argv[1]))


def start_clock(*children: int) -> None:
    """What this process and these children have spent so far, on loading their code, is not charged."""
    stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2] for pid in (os.getpid(), *children)]
    ticks = sum(int(field) for stat in stats for field in stat.split()[11:15])
    os.write(
        1, f"\n{CLOCK_MARK}{ticks / os.sysconf('SC_CLK_TCK')} {time.monotonic()} {os.getpid()}\n".encode()
    )
