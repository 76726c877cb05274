"""The errors that bad input causes. Their messages never quote a payload."""

from typing import Literal

Reason = Literal[
    "no_data", "no_end", "bad_request", "missing_batch_size", "bad_event", "bad_example", "bad_label"
]


class DataError(ValueError):
    """Data or a stored file is not what it must be."""


class Damaged(DataError):
    """Stored bytes fail their checksum, or are cut."""


class Rejected(DataError):
    """A record becomes a dead letter for a more specific reason than its agent's usual one."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason: Reason = reason
