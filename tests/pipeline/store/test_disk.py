"""What a power cut would leave of a commit on a local disk, told from the order of its system calls."""

import os

import pytest
from fsspec.implementations.local import LocalFileSystem

from inferlog.pipeline.sink.writer import Writer
from inferlog.pipeline.store.layout import Source
from inferlog.pipeline.store.store import LocalStore
from inferlog.schemas.journal.commit_pb2 import Commit, File


def test_staged_files_and_their_names_are_synced_before_the_commit(tmp_path, monkeypatch):
    synced, before_commit, fsync = [], [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_ino) or fsync(file))
    store = LocalStore(LocalFileSystem(), str(tmp_path))
    monkeypatch.setattr(store, "create", lambda *_: before_commit.extend(synced))
    commit = Commit(files=[File(path=f"logs/{number}") for number in range(20)])
    Writer(store, Source("t", 0), lambda step, *given: step(*given)).commit(commit, [b"x"] * 20)
    assert {(tmp_path / file.path).stat().st_ino for file in commit.files} < set(before_commit)
    assert before_commit[-1] == (tmp_path / "_staging/t/0").stat().st_ino


def test_each_makes_every_call_and_raises_the_first_ones_error(tmp_path):
    store, made = LocalStore(LocalFileSystem(), str(tmp_path)), []
    assert store.each(str, range(100)) == list(map(str, range(100)))

    def call(number):
        made.append(number)
        if number >= 40:
            raise IndexError(number)

    with pytest.raises(IndexError, match=r"^40$"):
        store.each(call, range(100))
    assert sorted(made) == list(range(100))
