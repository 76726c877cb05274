"""Where things lie in a store."""

import functools
import hashlib
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import quote

from inferlog.agents.contract import Route
from inferlog.pipeline.streams import DEAD_LETTERS, LOGS, STREAMS

DATA_FOLDERS = (*STREAMS, DEAD_LETTERS)
JOURNALS = "_journal"
STAGING = "_staging"
DEFAULT_LOG_FOLDER = "{model}/dt={date}/hr={hour}"
_TIME_FIELDS = {"date": "%Y-%m-%d", "year": "%Y", "month": "%m", "day": "%d", "hour": "%H"}
_MAX_SEGMENT = 240  # file systems and MinIO stop at 255 bytes, and a template may add some


@functools.lru_cache(maxsize=8192)
def encode_name(name: str) -> str:
    """A user's name as one path segment that no reader takes for hidden."""
    text = re.sub(r"^[._]|~", lambda match: f"%{ord(match[0]):02X}", quote(name, safe=""))
    if len(text) > _MAX_SEGMENT:
        text = f"{text[:200].rpartition('%')[0]}~{hashlib.sha256(name.encode()).hexdigest()[:32]}"
    return text


def check_log_folder(template: str) -> str:
    fields = ["model", *_TIME_FIELDS]
    filled = re.sub(r"\{(" + "|".join(fields) + r")\}", "x", template)
    if not all(re.fullmatch(r"[A-Za-z0-9][\w=.-]*", part, re.ASCII) for part in filled.split("/")):
        raise ValueError(
            "expected folders below logs/, made of letters, digits, = . _ - and the fields "
            + " ".join(f"{{{field}}}" for field in fields)
        )
    return template


@functools.lru_cache(maxsize=8192)
def folder_of(route: Route, log_folder: str) -> str:
    name = encode_name(route.name)
    if route.split:
        return f"{route.kind}/{name}/{encode_name(route.split)}"
    start = datetime.fromtimestamp(route.hour * 3600, UTC)
    times = {field: start.strftime(pattern) for field, pattern in _TIME_FIELDS.items()}
    if route.kind == LOGS.name:
        return f"{route.kind}/" + log_folder.format(model=name, **times)
    return f"{route.kind}/{name}/dt={times['date']}"


@dataclass(frozen=True)
class Source:
    """One Kafka partition. A topic that was deleted and made again goes on as a later generation."""

    topic: str
    partition: int
    generation: int = 1

    @property
    def name(self) -> str:
        """Of the topic's generation, in paths."""
        return encode_name(self.topic) + (f"~{self.generation}" if self.generation > 1 else "")

    def folder(self, top: str) -> str:
        return f"{top}/{self.name}/{self.partition}"

    def file_stem(self, first_offset: int) -> str:
        return f"{self.name}-{self.partition}-{first_offset:020d}"

    def __str__(self) -> str:
        return f"{self.name}/{self.partition}"


def file_origin(path: str) -> tuple[str, int, int] | None:
    """The source's name, the partition and the first offset in a data file's name, if it is one of ours."""
    found = re.fullmatch(r"(.+)-([0-9]+)-([0-9]{20})\.(pbr|jsonl(\.gz|\.zst)?)", path.rpartition("/")[2])
    return (found[1], int(found[2]), int(found[3])) if found else None


def topic_id_path(name: str) -> str:
    return f"{JOURNALS}/{name}/topic_id"
