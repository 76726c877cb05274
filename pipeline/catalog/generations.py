"""A topic that is deleted and made again reuses its offsets. Its id tells it from the old one."""

from contextlib import suppress

from inferlog.pipeline.catalog.journal import Journal
from inferlog.pipeline.errors import SetupError, Stop
from inferlog.pipeline.store.layout import JOURNALS, Source, source_named, topic_id_path
from inferlog.pipeline.store.store import Store, StoreError


class TopicGone(Stop):
    """Kafka may no longer have what is buffered, so that is committed before the worker ends."""


class TopicReplaced(TopicGone):
    def __init__(self, source: Source, sign: str) -> None:
        super().__init__(
            f"the topic {source.topic} is not the one that the journal describes: {sign}. "
            f'To go on without overwriting anything, set "{source.topic}" = {source.generation + 1} '
            "under [generations] for every worker."
        )


def claim_topic(store: Store, source: Source, topic_id: str) -> None:
    """Tie a generation's journals to one topic id, also for partitions that have no commit yet."""
    if not topic_id:
        return
    _refuse_a_second_reading(store, source, topic_id)
    path = topic_id_path(source.name)
    claim = _claim(store, source) or topic_id
    with suppress(StoreError):
        store.create(path, claim.encode())
    known = _written_claim(store, source)
    if known is None:
        raise StoreError(f"can't create {store.url(path)}")
    if known != topic_id:
        raise TopicReplaced(source, "it was deleted and made again, or this is another cluster")


def _claim(store: Store, source: Source) -> str | None:
    """Return a generation's topic id: from its file, or from a commit if a lifecycle rule took that."""
    if (known := _written_claim(store, source)) is not None:
        return known
    for folder in store.folders(f"{JOURNALS}/{source.name}"):
        journal = Journal(store, folder)
        for number in journal.numbers()[-1:]:
            for commit in journal.commits(number):
                if commit.topic_id:
                    return commit.topic_id
    return None


def _written_claim(store: Store, source: Source) -> str | None:
    known = store.read(topic_id_path(source.name))
    return None if known is None else known.strip().decode(errors="replace")


def _refuse_a_second_reading(store: Store, source: Source, topic_id: str) -> None:
    """Refuse a new generation for a topic that was not recreated, which would store it all twice."""
    same: dict[int, bool] = {}
    for folder in store.folders(JOURNALS):
        other = source_named(folder.rpartition("/")[2], 0)
        if other.name == Source(source.topic, 0, other.generation).name and _claim(store, other) == topic_id:
            same[other.generation] = bool(store.folders(folder))
    in_use = max((number for number in same if same[number]), default=min(same, default=source.generation))
    if in_use != source.generation:
        setting = f'set "{source.topic}" = {in_use}' if in_use > 1 else f'remove "{source.topic}"'
        raise SetupError(
            f"the topic {source.topic} is still the one that generation {in_use} reads, so generation "
            f"{source.generation} would store all its records a second time. Under [generations], {setting}."
        )
