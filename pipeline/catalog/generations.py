"""A topic that is deleted and made again reuses its offsets. Its id tells it from the old one."""

from contextlib import suppress

from inferlog.pipeline.errors import Stop
from inferlog.pipeline.store.layout import Source, topic_id_path
from inferlog.pipeline.store.store import Store, StoreError


class TopicReplaced(Stop):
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
    path = topic_id_path(source.name)
    with suppress(StoreError):
        store.create(path, topic_id.encode())
    known = store.read(path)
    if known is None:
        raise StoreError(f"can't create {store.url(path)}")
    if known.strip() != topic_id.encode():
        raise TopicReplaced(source, "it was deleted and made again, or this is another cluster")
