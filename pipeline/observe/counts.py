"""Counts and lists as they stand in a message."""

from collections.abc import Iterable


def counted(count: int, one: str, many: str = "") -> str:
    """Return text such as "1 row" or "1,200 rows". `many` is for a plural that is not `one` plus an s."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def listed(names: Iterable[str], limit: int) -> str:
    """Return the first `limit` names, and how many are left out, as in "a, b and 3 more"."""
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if names[limit:] else "")
