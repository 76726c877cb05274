"""What the commit protocol needs of a store, held against each kind that is supported."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Barrier, Event, Semaphore

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from inferlog import read_batches, write_shard
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.store.layout import encode_name
from inferlog.pipeline.store.store import Exists, LocalStore, StorageSettings, StoreError, locate, open_store
from inferlog.pipeline.worker.run import checked_store
from tests.pipeline.store import emulators

SERVERS = [
    *(pytest.param(name, marks=pytest.mark.tools) for name in ("minio", "azurite", "fake_gcs")),
    pytest.param("seaweed", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    with emulators.azurite(tmp_path_factory.mktemp("azurite")) as store:
        yield store


@pytest.fixture(scope="module")
def fake_gcs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NO_GCE_CHECK", "true")
        with emulators.fake_gcs(tmp_path_factory.mktemp("gcs")) as store:
            yield store


@pytest.fixture(params=["disk", "s3", *SERVERS])
def connect(request, tmp_path):
    """Each call gives another client of the same store."""
    if request.param == "disk":
        return lambda: open_store(tmp_path / "store", StorageSettings())
    if request.param in ("azurite", "fake_gcs"):
        url, options = request.getfixturevalue(request.param)
        return lambda: open_store(url, StorageSettings(options=options | {"skip_instance_cache": True}))
    server = request.getfixturevalue(request.param)
    url = server.new_bucket() + "/store"
    storage = StorageSettings(endpoint_url=server.endpoint, options={"skip_instance_cache": True})
    return lambda: open_store(url, storage)


def test_the_contract(connect):
    """One test, so that each server is started once however the tests are spread over processes."""
    for check in (absence, creation, racing_creation, visibility, ranges, publishing, names):
        check(connect(), connect())


def absence(store, _):
    assert (store.read("no/file"), store.size("no/file")) == (None, None)
    assert (store.files("no"), store.folders("no")) == ({}, [])
    store.delete("no/file")
    with pytest.raises(StoreError) as caught:
        store.copy("no/file", "copy")
    assert not isinstance(caught.value, Exists)
    assert store.read("copy") is None


def creation(store, other):
    assert store.honours_create() and store.files("_staging") == {}
    for path, first, second in (("c/1", b"one", b"two"), ("c/2", b"", b"two"), ("c/3", b"one", b"")):
        store.create(path, first)
        with pytest.raises(StoreError):
            other.create(path, second)
        assert other.read(path) == first


def racing_creation(store, other):
    start = Barrier(4)

    def create(number, path):
        start.wait()
        with suppress(StoreError):
            (store, other)[number % 2].create(path, b"%d" % number * 1000)
            return number

    with ThreadPoolExecutor(4) as pool:
        for path in (f"race/{n}" for n in range(4)):
            (winner,) = {*pool.map(create, range(4), [path] * 4)} - {None}
            assert store.read(path) == b"%d" % winner * 1000
    assert len(store.files("race")) == 4


def visibility(store, other):
    assert (other.files("v"), other.size("v/a/journal_1")) == ({}, None)
    store.write("v/a/journal_10", b"abc")
    assert other.size("v/a/journal_1") is None  # a prefix of a name is no object
    store.write("v/a/journal_1", b"x")
    assert other.files("v") == {"v/a/journal_1": 1, "v/a/journal_10": 3}
    assert other.folders("v") == ["v/a"]
    store.each(lambda number: store.write(f"w/journal_{number}", b""), [10, 20, 30])
    listed = {"journal_10", "journal_30", *(["journal_20"] if isinstance(store, LocalStore) else [])}
    assert set(other.names("w", ["journal_1", "journal_3", "journal_4"])) == listed
    store.delete("v/a/journal_1")
    assert other.files("v") == {"v/a/journal_10": 3}


def ranges(store, other):
    store.write("r/file", b"0123456789")
    found = [other.read_range("r/file", start, 4) for start in (0, 3, 8, 10, 99)]
    assert found == [b"0123", b"3456", b"89", b"", b""] and other.read_range("r/none", 2, 4) is None


def publishing(store, other):
    data = os.urandom(6 * 2**20)
    store.stage("p/staged", data + b"left by a try that failed")
    store.stage("p/staged", data)
    store.settle("p")
    store.copy("p/staged", "p/deep/final")
    store.write("p/staged", b"other bytes")
    with pytest.raises(Exists):
        other.copy("p/staged", "p/deep/final")
    store.delete("p/staged")
    with pytest.raises(Exists):
        other.copy("p/staged", "p/deep/final")
    assert other.read("p/deep/final") == data
    assert other.files("p") == {"p/deep/final": len(data)}


def names(store, other):
    paths = {
        f"n/{encode_name(name)}/f": 1 for name in ("a/b", "..", "a b+c", "*?[x]", "%2F", "é" * 100, "_x")
    }
    for path in paths:
        store.write("staged", b"1")
        store.copy("staged", path)
    assert other.files("n") == paths and len(paths) == 7
    assert all(other.read(path) == b"1" for path in paths)


@pytest.mark.tools
def test_an_azure_url_keeps_its_account(azurite):
    url, options = azurite
    store = open_store(f"{url}-2/", storage := StorageSettings(options=options))
    assert (
        store.url("a.pbr") == f"{url}-2/a.pbr"
        and locate(store.url("a.pbr"), storage)[0].account_name == "account"
    )
    write_shard(store.url("a.pbr"), [[1, 2]], storage_options=options)
    assert next(read_batches(store.url(), storage_options=options)).features.tolist() == [[1, 2]]


def test_a_store_that_overwrites_is_refused_unless_accepted(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(LocalStore, "create", LocalStore.write)
    with pytest.raises(SetupError, match="accept_weak_guarantee"):
        checked_store(Settings(store=str(tmp_path)))
    checked_store(Settings(store=str(tmp_path), storage={"accept_weak_guarantee": True}))
    assert "only while no two workers overlap" in caplog.text


def test_a_store_that_refuses_the_condition_does_not_pass(tmp_path, monkeypatch):
    def refuse(*_):
        raise StoreError("501")

    monkeypatch.setattr(LocalStore, "create", refuse)
    with pytest.raises(StoreError, match="501"):
        checked_store(Settings(store=str(tmp_path)))


def test_publishing_on_azure_does_not_rely_on_a_copy_that_has_only_started(monkeypatch):
    class SlowCopies(MemoryFileSystem):
        protocol = ("abfs", "az")

        def cp_file(self, *_):
            """Still pending when the source is deleted."""

    monkeypatch.setattr("inferlog.pipeline.store.store.locate", lambda *_: (SlowCopies(), "/container"))
    store = open_store("abfs://container", StorageSettings())
    publishing(store, store)


def test_a_folder_that_appears_during_its_listing_is_no_file(s3, monkeypatch):
    store = open_store(s3.new_bucket(), StorageSettings(endpoint_url=s3.endpoint))
    store.write("logs/first", b"1")

    async def still_empty(*_, **__):
        return []

    monkeypatch.setattr(store.fs, "_lsdir", still_empty)
    assert len(store.fs.find(store.url("logs"))) == 1
    assert store.files("logs") == {}


def test_publishing_a_file_that_is_gone_makes_no_folder(tmp_path):
    with pytest.raises(StoreError, match="No such file"):
        open_store(tmp_path, StorageSettings()).copy("_staging/gone", "logs/expired/file")
    assert list(tmp_path.iterdir()) == []


def test_calls_that_never_end_hold_up_no_other_caller(tmp_path):
    store, started, mended = open_store(tmp_path, StorageSettings()), Semaphore(0), Event()

    def refused(_):
        started.release()
        mended.wait()

    with ThreadPoolExecutor(4) as callers:
        try:
            for _ in range(3):
                callers.submit(store.each, refused, range(20))
            assert all(started.acquire(timeout=30) for _ in range(3 * 16))
            assert callers.submit(store.each, str, range(3)).result(30) == ["0", "1", "2"]
        finally:
            mended.set()
