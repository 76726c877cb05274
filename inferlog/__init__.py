"""Query tables, and read and write training shards. docs/commands.md says where each name is described."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inferlog.pipeline.query.connect import connect
    from inferlog.pipeline.training.arrays import Batch, read_batches, write_shard
    from inferlog.pipeline.training.idx_files import read_idx, write_idx
    from inferlog.pipeline.training.sets.features import Features, load_features
    from inferlog.schemas.errors import DataError
    from inferlog.schemas.files.idx import idx_feature_names

__all__ = [
    "Batch",
    "DataError",
    "Features",
    "connect",
    "idx_feature_names",
    "load_features",
    "read_batches",
    "read_idx",
    "write_idx",
    "write_shard",
]

# Loaded on first use, so that `python -m inferlog worker` doesn't carry SciPy.
_HOMES = {
    "Batch": "inferlog.pipeline.training.arrays",
    "DataError": "inferlog.schemas.errors",
    "Features": "inferlog.pipeline.training.sets.features",
    "connect": "inferlog.pipeline.query.connect",
    "idx_feature_names": "inferlog.schemas.files.idx",
    "load_features": "inferlog.pipeline.training.sets.features",
    "read_batches": "inferlog.pipeline.training.arrays",
    "read_idx": "inferlog.pipeline.training.idx_files",
    "write_idx": "inferlog.pipeline.training.idx_files",
    "write_shard": "inferlog.pipeline.training.arrays",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'inferlog' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
