"""Prints any of our files as JSONL. A file's kind is told by its content."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath
from typing import Any, BinaryIO

import msgspec

from inferlog.pipeline.store.layout import DATA_FOLDERS, JOURNALS
from inferlog.pipeline.store.store import StorageSettings, open_store
from inferlog.pipeline.store.user_files import open_input, without_secrets
from inferlog.pipeline.training.shards import find_shards, shard_examples, shard_frames
from inferlog.schemas.calls.attachments import FILES
from inferlog.schemas.errors import DataError
from inferlog.schemas.files import recordio
from inferlog.schemas.files.kinds import Kind, kind_of
from inferlog.schemas.journal.commit import as_dict, decode_segment

_encode: Callable[[Any], bytes] = msgspec.json.Encoder().encode


def print_path(url: str, storage: StorageSettings, output: BinaryIO) -> None:
    """Print a file, a manifest's shards, the files below a folder, or a whole store's data files."""
    if url.endswith(".manifest"):
        for shard in find_shards(url, storage):
            _print_shard(shard.url, shard_frames(shard, storage), output)
        return
    if url != "-":
        store = open_store(url, storage)
        is_store = JOURNALS in store.folders("")
        folders = [folder for folder in DATA_FOLDERS if folder != FILES] if is_store else [""]
        names = [name for folder in folders for name in sorted(store.files(folder))]
        if is_store or any(names):
            for name in names:
                if not PurePosixPath(name).name.startswith((".", "topic_id")):
                    _print_file(store.url(name), storage, output)
            return
    _print_file(url, storage, output)


def _print_file(url: str, storage: StorageSettings, output: BinaryIO) -> None:
    name = without_secrets(url)
    with open_input(url, storage) as stream:
        kind = kind_of(stream.peek())
        if kind is Kind.SHARD:
            _print_shard(name, recordio.read_blocks(stream, name), output)
        elif kind is Kind.SEGMENT:
            output.writelines(
                _encode(as_dict(commit)) + b"\n" for commit in decode_segment(stream.read(), name)
            )
        elif kind in (Kind.EMPTY, Kind.JSONL, Kind.JSON, Kind.MANIFEST, Kind.CR_LINES):
            shutil.copyfileobj(stream, output)
        else:
            raise DataError(f"{name}: expected JSONL, a shard or a journal segment, but the file is {kind}")


def _print_shard(name: str, blocks: Iterable[recordio.Frames], output: BinaryIO) -> None:
    output.writelines(_encode(example) + b"\n" for example in shard_examples(name, blocks))
