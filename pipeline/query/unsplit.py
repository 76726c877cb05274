"""Notices batches that were stored as one row, since their list has a name that no known format has.

The worker can't split them by itself: a list of objects may as well be one input, such as an order's items,
and a call with one item would look the same either way.
"""

from typing import Any

import pyarrow as pa

from inferlog.pipeline.query.fields import members_of
from inferlog.pipeline.query.workspace import Workspace
from inferlog.schemas.calls.call import FAILED

_CALLS, _SHARE = 1000, 0.9  # that are looked at; of those, whose lists must agree


def unsplit_warning(workspace: Workspace, view: str, schema: Any) -> str | None:
    """Return a warning if a request's list of objects is nearly always as long as a list in the answer."""
    inputs = [
        one for one in members_of(schema, ("request",)) if one.depth == 1 and pa.types.is_struct(one.item)
    ]
    # If the first call had one item, the answer's column holds single values, and its lists are rescued.
    outputs = ", ".join(
        f"len({one.sql})" if one.depth else f"json_array_length({one.rescued})::BIGINT"
        for one in members_of(schema, ("outputs",))
    )
    for one in (one for one in inputs if outputs and not one.holds_files):
        calls = f"FROM {view} WHERE len({one.sql}) > 1 AND messages IS NULL AND NOT {FAILED} LIMIT {_CALLS}"
        (share,) = workspace.row(
            f"SELECT avg(list_contains([{outputs}], len({one.sql}))::INTEGER) FROM ({calls})"
        )
        if (share or 0) >= _SHARE:
            return (
                f"Warning: {one} looks like a batch, but each call is stored as one row, so most figures "
                f"miss its items. Give the workers the model's setting rows_from = {one.keys[-1]!r}. "
                "Calls that are stored already stay as they are."
            )
    return None
