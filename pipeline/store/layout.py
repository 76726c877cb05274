"""Where things lie in a store."""

import functools
import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from urllib.parse import quote, unquote

from inferlog.agents.contract import Route
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.streams import DEAD_LETTERS, LOGS, STREAMS, TRAINING
from inferlog.schemas.calls.attachments import FILES

DATA_FOLDERS = (*STREAMS, DEAD_LETTERS, FILES)
JOURNALS = "_journal"
STAGING = "_staging"
DEFAULT_LOG_FOLDER = "{model}/dt={date}/hr={hour}"
SHARED_SUFFIX = ".shared.jsonl"  # before that of the compression
_ALL_MODELS = "all~models"  # in place of a model's name, in which `~` would be encoded
_FILE_NAME = re.compile(
    r"(.+)-([0-9]+)-([0-9]{20})(?:-e([0-9]+))?\.(pbr|(?:shared\.)?jsonl(\.gz|\.zst)?|[0-9]+\.\w+)"
)
_TIME_FIELDS = {"date": "%Y-%m-%d", "year": "%Y", "month": "%m", "day": "%d", "hour": "%H"}
MAX_FILE_NAME = 255  # in file systems and MinIO
_MAX_SEGMENT = 240  # of a user's name, since a template may add to it


@functools.lru_cache(maxsize=8192)
def encode_name(name: str) -> str:
    """Return a user's name as one path segment that no reader takes for hidden."""
    text = re.sub(r"^[._]|~", lambda match: f"%{ord(match[0]):02X}", quote(name, safe=""))
    return _shortened(text[:200].rpartition("%")[0], name) if len(text) > _MAX_SEGMENT else text


def _shortened(start: str, whole: str) -> str:
    return f"{start}~{hashlib.sha256(whole.encode()).hexdigest()[:32]}"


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
    return _folder(route, encode_name(route.name), log_folder)


@functools.lru_cache(maxsize=1024)
def shared_folder(hour: int, log_folder: str) -> str:
    """Return the folder of the shared files of an hour since 1970."""
    return _folder(Route(LOGS.name, "", hour), _ALL_MODELS, log_folder)


def _folder(route: Route, name: str, log_folder: str) -> str:
    if route.split:
        return f"{route.kind}/{name}/{encode_name(route.split)}"
    start = datetime.fromtimestamp(route.hour * 3600, UTC)
    times = {field: start.strftime(pattern) for field, pattern in _TIME_FIELDS.items()}
    if route.kind == LOGS.name:
        parts = f"{route.kind}/{log_folder}".format(model=name, **times).split("/")
        return "/".join(_shortened(part[:200], part) if len(part) > MAX_FILE_NAME else part for part in parts)
    return f"{route.kind}/{name}/dt={times['date']}"


@dataclass(frozen=True)
class Source:
    """One Kafka partition. A topic that was deleted and made again goes on as a later generation."""

    topic: str
    partition: int
    generation: int = 1

    @property
    def name(self) -> str:
        """The topic's name in paths, which ends in its generation from the second on."""
        return encode_name(self.topic) + (f"~{self.generation}" if self.generation > 1 else "")

    def folder(self, top: str) -> str:
        return f"{top}/{self.name}/{self.partition}"

    def file_stem(self, first_offset: int, truncations: int = 0) -> str:
        """After a truncation of Kafka's log an offset can come a second time."""
        return f"{self.name}-{self.partition}-{first_offset:020d}" + (
            f"-e{truncations}" if truncations else ""
        )

    def __str__(self) -> str:
        return f"{self.name}/{self.partition}"


def file_origin(path: str) -> tuple[str, int, int] | None:
    """Return the source's name, the partition and the first offset in a data file's name, if it is ours."""
    found = _FILE_NAME.fullmatch(path.rpartition("/")[2])
    return (found[1], int(found[2]), int(found[3])) if found else None


def is_shared(path: str) -> bool:
    """Return whether this is a shared file, which has a member for each of many models."""
    return path.rpartition(".")[0].endswith(SHARED_SUFFIX)


def source_named(name: str, partition: int | str) -> Source:
    topic, _, generation = name.partition("~")
    return Source(unquote(topic), int(partition), int(generation) if generation.isdecimal() else 1)


def file_subject(path: str, log_folder: str) -> tuple[str, str, str]:
    """Return a data file's kind, its model or dataset, and its split, as far as its folders tell."""
    kind, *folders, _ = path.split("/")
    if kind == DEAD_LETTERS or is_shared(path):
        return kind, "", ""
    if kind == LOGS.name:
        pattern = re.escape(log_folder).replace(r"\{model\}", "([^/]+)", 1)
        found = re.fullmatch(re.sub(r"\\{\w+\\}", "[^/]+", pattern), "/".join(folders))
        if not found:
            raise SetupError(f"{path} doesn't fit logs.folder; give --config with the settings that wrote it")
        return kind, unquote(found[1]) if found.groups() else "", ""
    return kind, unquote(folders[0]), unquote(folders[-1]) if kind == TRAINING.name else ""


def folder_day(path: str) -> int | None:
    """Return the day since 1970 that a folder such as dt=2026-01-31 in the path names, if there is one."""
    found = re.search(r"/dt=([0-9]{4}-[0-9]{2}-[0-9]{2})/", path)
    with suppress(ValueError):
        return (date.fromisoformat(found[1]) - date(1970, 1, 1)).days if found else None
    return None


def file_truncations(path: str) -> int:
    found = _FILE_NAME.fullmatch(path.rpartition("/")[2])
    return int(found[4] or 0) if found else 0


def topic_id_path(name: str) -> str:
    return f"{JOURNALS}/{name}/topic_id"
