"""How s3fs is set up, and the requests that are made past it. Each is one request, so none is multipart."""

import io
import logging
import re
from typing import Any

from fsspec.asyn import sync

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.store.settings import StorageSettings

log = logging.getLogger(__name__)


def options(url: str, settings: StorageSettings) -> dict[str, Any]:
    """Ours with `storage.options` over them, table by table: one more header must not turn encryption off."""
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
        """aiohttp measures a body so, and BytesIO would copy it. Retries would fill the memory."""
        return memoryview(self.getvalue())


def put(fs: Any, path: str, data: bytes, **condition: str) -> None:
    """On botocore's client: s3fs would retry without rewinding the body, and store an empty object."""
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    async def request() -> None:
        await fs.set_session()
        method = (await fs.get_s3(_place(fs, path)["Bucket"])).put_object
        await method(**fs._get_s3_method_kwargs(method, **_place(fs, path), Body=_Body(data), **condition))

    try:
        sync(fs.loop, request)
    except ClientError as error:
        raise translate_boto_error(error) from error


def size(fs: Any, path: str) -> int:
    """s3fs would go on to list, in case the name is a folder's."""
    return int(fs.call_s3("head_object", **_place(fs, path))["ContentLength"])


def copy(fs: Any, source: str, path: str) -> None:
    """Amazon S3 and SeaweedFS honour the condition, MinIO ignores it, and some servers refuse it."""
    request = _place(fs, path) | {"CopySource": _place(fs, source)}
    try:
        fs.call_s3("copy_object", **request, IfNoneMatch="*")
    except OSError as error:
        code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
        if code == "PreconditionFailed":
            raise FileExistsError(path) from None
        if code != "NotImplemented":
            raise
        fs.call_s3("copy_object", **request)


def _place(fs: Any, path: str) -> dict[str, Any]:
    bucket, key, _ = fs.split_path(path)
    return {"Bucket": bucket, "Key": key}
