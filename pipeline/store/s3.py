"""How s3fs is set up."""

import io
import re
from typing import Any

from aiohttp import payload

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.store.settings import StorageSettings


@payload.payload_type(io.BytesIO, order=payload.Order.try_first)
class _UncopiedBody(payload.BytesIOPayload):
    """aiohttp measures a body in a way that copies it, at each attempt. An outage would fill the memory."""

    def __init__(self, value: io.BytesIO, *args: Any, **options: Any) -> None:
        payload.IOBasePayload.__init__(self, value, *args, **options)
        self._size = len(value.getvalue()) - value.tell()


def s3_options(url: str, settings: StorageSettings) -> dict[str, Any]:
    if re.match(r"\w+://[^/@]*:[^@]*@", url):  # every message would repeat them
        raise SetupError("an s3:// URL can't hold keys; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    encryption = {"ServerSideEncryption": settings.sse, "SSEKMSKeyId": settings.sse_kms_key_id}
    return {
        "endpoint_url": settings.endpoint_url,
        "client_kwargs": {"region_name": settings.region},
        "s3_additional_kwargs": {key: value for key, value in encryption.items() if value},
        # s3fs tries five times on top of this, and the worker without end.
        "config_kwargs": {
            "retries": {"total_max_attempts": 1},
            "read_timeout": 60,
            "max_pool_connections": 32,
        },
    }
