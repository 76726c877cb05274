"""Old versions on a versioned bucket."""

import pytest

from inferlog.pipeline.store.store import StorageSettings, StoreError, open_store
from tests.e2e.flaky_proxy import FlakyProxy
from tests.pipeline.store.test_contract import fake_gcs  # noqa: F401

pytestmark = pytest.mark.tools


def set_versioning(server, url, status="Enabled"):
    server.fs.call_s3("put_bucket_versioning", Bucket=url[5:], VersioningConfiguration={"Status": status})
    return url


def versions(server, url):
    """The key of each version and delete marker."""
    page = server.fs.call_s3("list_object_versions", Bucket=url[5:])
    return sorted(one["Key"] for name in ("Versions", "DeleteMarkers") for one in page.get(name, ()))


def fill(store):
    for path in ("a/kept +%é", "a/b/deleted", "ab/beside"):
        store.write(path, b"old")
        store.write(path, b"new")
    store.delete("a/b/deleted")


def test_only_the_old_versions_below_the_folder_go(minio):
    url = minio.new_bucket()
    storage = StorageSettings(endpoint_url=minio.endpoint, options={"s3_additional_kwargs": {"MaxKeys": 2}})
    store = open_store(f"{url}/s", storage)
    store.write("a/kept +%é", b"from before versioning")
    set_versioning(minio, url)
    fill(store)
    store.delete_old_versions("a")
    assert versions(minio, url) == ["s/a/kept +%é", "s/ab/beside", "s/ab/beside"]
    assert store.read("a/kept +%é") == b"new"


@pytest.mark.parametrize(
    ("status", "refused", "right"),
    [
        (None, "?versions", None),
        ("Enabled", "?versions", "s3:ListBucketVersions"),
        ("Enabled", "?versionId", "s3:DeleteObjectVersion"),
    ],
)
def test_only_a_versioned_bucket_needs_more_rights(minio, status, refused, right):
    url = minio.new_bucket()
    with FlakyProxy(minio.port) as proxy:
        proxy.fault = lambda request: 403 if refused in request else None
        store = open_store(url, StorageSettings(endpoint_url=proxy.endpoint))
        if status:
            set_versioning(minio, url, status)
        fill(store)
        if right:
            with pytest.raises(StoreError, match=right):
                store.delete_old_versions("a")
        else:
            store.delete_old_versions("a")
        assert proxy.faults[403] and list(store.files("a")) == ["a/kept +%é"]


def test_on_google_cloud_storage(fake_gcs):  # noqa: F811
    store = open_store("gs://versioned/s", StorageSettings(options=fake_gcs[1]))
    store.fs.mkdir("versioned", enable_versioning=True)
    fill(store)
    store.delete_old_versions("a")
    listed = store.fs.call("GET", "b/versioned/o", versions="true", json_out=True)["items"]
    assert sorted(one["name"] for one in listed) == ["s/a/kept +%é", "s/ab/beside", "s/ab/beside"]
    assert store.read("a/kept +%é") == b"new"
