"""What the page of all models says about records that were lost or rejected."""

import time
from collections.abc import Iterator

from inferlog.pipeline.admin.status import Status
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.report.lost_calls import missing_events
from inferlog.pipeline.streams import LABELS, LOGS
from inferlog.pipeline.ui.reader import Reading
from inferlog.schemas.calls.times import DAY_MS, MAX_TIME_MS


def event_losses(tables: Tables, models: list[str], times: range) -> Iterator[tuple[str, str]]:
    """Yield each model that has lost or rejected events in the range, with words for them."""
    for model in (*models, ""):
        missing = [one for _, one in missing_events(tables, model, times)]
        lost, rejected = sum(one.lost for one in missing), sum(sum(one.rejected.values()) for one in missing)
        if words := _loss_words("event", lost, rejected):
            yield model, words


def other_losses(reading: Reading) -> list[str]:
    """Return the other losses of the last day. To read all commits would take too long on a bucket."""
    status = Status(reading.reader.store, range(round(time.time() * 1000) - DAY_MS, MAX_TIME_MS))
    status.refresh()
    found = [
        f"{totals.name or 'No known name'}: {words}"
        for totals in status.totals.values()
        if totals.agent != LOGS.name
        and (words := _loss_words(_noun(totals.agent), totals.lost, totals.rejected.total()))
    ]
    if status.expired_offsets:
        found.append(f"Kafka deleted {counted(status.expired_offsets, 'offset')} before they were read")
    return found + ["Some commits were deleted from the journal"] * bool(status.journal_gaps)


def _noun(agent: str) -> str:
    return "label" if agent == LABELS.name else "training example"


def _loss_words(noun: str, lost: float, rejected: float) -> str:
    counts = ((lost, "lost"), (rejected, "rejected"))
    return ", ".join(f"{counted(max(round(count), 1), noun)} {what}" for count, what in counts if count)
