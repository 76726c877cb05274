"""A count as it stands in a message."""


def counted(count: int, one: str, many: str = "") -> str:
    """`many` is for a plural that takes more than an s, as "rows have" for "row has"."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"
