"""`inferlog send events --format data-capture`: calls that SageMaker has written to a file."""

from collections.abc import Iterable, Iterator

from inferlog.agents.intake.data_capture import halves
from inferlog.client.halves import partition_of
from inferlog.pipeline.kafka.send import Message, send_all
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.observe.progress import console
from inferlog.pipeline.settings import Settings
from inferlog.schemas.errors import DataError
from inferlog.schemas.messages.half import MAX_BODY_BYTES

_SHOWN = 10


def send_data_capture(
    settings: Settings, lines: Iterable[tuple[int, bytes]], model: str, sample_pct: float | None
) -> None:
    """Send each line's call to the events topic. An unreadable line is named, and the others are sent."""
    topic, unread = settings.logs.topics[0], 0

    def messages() -> Iterator[Message]:
        nonlocal unread
        for number, line in lines:
            try:
                for key, value, headers in halves(line, model, MAX_BODY_BYTES, sample_pct or 100):
                    partition = partition_of(key, settings.logs.pair_partitions)
                    yield Message(f"line {number}", value, key, partition, headers=headers)
            except DataError as error:
                if (unread := unread + 1) <= _SHOWN:
                    console.print(f"line {number}: {error}")

    print(f"Sent {counted(send_all(settings, topic, messages()) // 2, 'call')} to {topic}.")
    if sample_pct is None:
        console.print(
            "These count as all of the endpoint's calls. If it captures only a share, which is 20% by "
            "default in SageMaker's SDK, totals will be too low: give that share with --sample-pct."
        )
    if unread:
        raise DataError(f"{counted(unread, 'line was', 'lines were')} unreadable, and not sent")
