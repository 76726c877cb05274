"""How far the store is behind Kafka."""

from collections.abc import Iterable
from dataclasses import dataclass

from inferlog.pipeline.kafka.offsets import read_offset_ranges
from inferlog.pipeline.settings import Settings
from inferlog.schemas.journal.commit_pb2 import Commit


@dataclass
class Lag:
    topic: str
    partition: int
    committed_offset: int | None  # None before the partition's first commit
    end_offset: int
    behind: int  # offsets; negative where the topic was replaced by a shorter one


def partition_lags(settings: Settings, last_commits: Iterable[Commit]) -> list[Lag]:
    """Return the lag of each partition in the journals or the settings, from each journal's last commit."""
    commits = sorted(last_commits, key=lambda commit: commit.committed_ms)
    # Of a recreated topic only the latest generation is still in Kafka.
    topic_ids = {commit.topic: commit.topic_id for commit in commits}
    ends = {(c.topic, c.partition): c.end_offset for c in commits if c.topic_id == topic_ids[c.topic]}
    topics = {*topic_ids, *(topic for agent in settings.agents.values() for topic in agent.topics)}
    return [
        Lag(
            key.topic, key.partition, ends.get(key), offsets.stop, offsets.stop - ends.get(key, offsets.start)
        )
        for key, offsets in sorted(read_offset_ranges(settings, sorted(topics)).items())
    ]
