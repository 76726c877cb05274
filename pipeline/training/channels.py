"""A snapshot as a SageMaker training job's InputDataConfig, and what would keep a job from taking it."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from inferlog.schemas.files.snapshot import CONTENT_TYPE

# Of CreateTrainingJob.
_MAX_CHANNELS, _MAX_NAME = 20, 64
_XGBOOST_CHANNELS = ("train", "validation")


def input_data_config(manifests: Mapping[str, str], content_type: str = CONTENT_TYPE) -> list[dict[str, Any]]:
    """Return a channel for each split. `manifests` has the URL of each split's manifest."""
    return [
        {
            "ChannelName": _channel_name(split),
            "ContentType": content_type,
            "DataSource": {
                "S3DataSource": {
                    "S3DataType": "ManifestFile",
                    "S3Uri": url,
                    "S3DataDistributionType": "FullyReplicated",
                }
            },
        }
        for split, url in manifests.items()
    ]


def obstacles(manifests: Mapping[str, str]) -> Iterator[str]:
    """Yield a sentence for each thing about the channels that a training job could refuse."""
    for split in manifests:
        if (name := _channel_name(split)) != split:
            yield f"the split {split!r} is the channel {name}, as SageMaker takes no channel of its name"
    if len(manifests) > _MAX_CHANNELS:
        yield f"a SageMaker job takes {_MAX_CHANNELS} channels; leave out {len(manifests) - _MAX_CHANNELS}"
    if others := [_channel_name(split) for split in manifests if split not in _XGBOOST_CHANNELS]:
        yield (
            "SageMaker's XGBoost takes only the channels train and validation; "
            f"for it, rename or leave out {', '.join(others)}"
        )
    if "train" not in manifests:
        yield "SageMaker's own algorithms need a channel named train; rename one"
    if not all(url.startswith("s3://") for url in manifests.values()):
        yield "SageMaker reads only s3:// URLs; for a job there, copy the store to S3 and snapshot the copy"


def _channel_name(split: str) -> str:
    """Return a name that SageMaker takes for a channel and a folder. A changed name ends in a hash."""
    name = re.sub(r"[^A-Za-z0-9._-]|^\.(?=\.?$)", "_", split)
    if name == split and len(name) <= _MAX_NAME:
        return name
    return f"{name[: _MAX_NAME - 9]}-{hashlib.sha256(split.encode()).hexdigest()[:8]}"
