"""Sets up s3fs, and makes the S3 requests that must bypass it. Each is one request, never multipart."""

import io
import logging
import re
from typing import Any

from fsspec.asyn import sync

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.store.settings import StorageSettings

log = logging.getLogger(__name__)


def options(url: str, settings: StorageSettings) -> dict[str, Any]:
    """Return s3fs's options. `storage.options` is merged key by key, so that encryption stays on."""
    if re.match(r"\w+://[^/@]*:[^@]*@", url):  # every message would repeat them
        raise SetupError("an s3:// URL can't hold keys; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    merged: dict[str, Any] = {"endpoint_url": settings.endpoint_url} | settings.options
    tables: dict[str, dict[str, Any]] = {
        "client_kwargs": {"region_name": settings.region},
        "s3_additional_kwargs": {
            "ServerSideEncryption": settings.sse,
            "SSEKMSKeyId": settings.sse_kms_key_id,
        },
        # s3fs retries time-outs and SlowDown, but no other 500 or 503. The worker goes on without end.
        "config_kwargs": {
            "retries": {"mode": "standard", "total_max_attempts": 3},
            "read_timeout": 60,
            "max_pool_connections": 32,
        },
    }
    for name, ours in tables.items():
        theirs = settings.options.get(name) or {}
        if not isinstance(theirs, dict):
            raise SetupError(f"storage.options.{name} must be a table")
        merged[name] = {key: value for key, value in ours.items() if value} | theirs
        for key, value in ours.items():
            if name != "config_kwargs" and value and value != merged[name][key]:
                log.warning("storage.options.%s.%s overrides what [storage] sets", name, key)
    return merged


class _Body(io.BytesIO):
    def getbuffer(self) -> memoryview:
        """Return the bytes uncopied. aiohttp calls this to measure a body, at every retry."""
        return memoryview(self.getvalue())


def put(fs: Any, path: str, data: bytes, **condition: str) -> None:
    """Upload with botocore, because s3fs retries without rewinding the body and stores an empty object."""
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    async def request() -> None:
        await fs.set_session()
        method = (await fs.get_s3(_address(fs, path)["Bucket"])).put_object
        await method(**fs._get_s3_method_kwargs(method, **_address(fs, path), Body=_Body(data), **condition))

    try:
        sync(fs.loop, request)
    except ClientError as error:
        raise translate_boto_error(error) from error


def size(fs: Any, path: str) -> int:
    """Return an object's size with one HEAD request. For a missing one s3fs would also list a folder."""
    return int(fs.call_s3("head_object", **_address(fs, path))["ContentLength"])


def copy(fs: Any, source: str, path: str) -> None:
    """Copy unless `path` exists. Amazon S3 and SeaweedFS honour that, MinIO ignores it, some refuse it."""
    request = _address(fs, path) | {"CopySource": _address(fs, source)}
    try:
        fs.call_s3("copy_object", **request, IfNoneMatch="*")
    except OSError as error:
        code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
        if code == "PreconditionFailed":
            raise FileExistsError(path) from None
        if code != "NotImplemented":
            raise
        fs.call_s3("copy_object", **request)


def _address(fs: Any, path: str) -> dict[str, Any]:
    bucket, key, _ = fs.split_path(path)
    return {"Bucket": bucket, "Key": key}
