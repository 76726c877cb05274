"""Finds the field of a model's rows that the labels' items are in."""

import pyarrow as pa

from inferlog.pipeline.observe.counts import listed
from inferlog.pipeline.query.fields import Field, field_at, fields_of, find_scalar, members_of, narrowed
from inferlog.pipeline.query.labels import NoLabels
from inferlog.pipeline.query.workspace import Workspace
from inferlog.schemas.calls.call import FAILED
from inferlog.schemas.calls.field_names import names_index, names_row
from inferlog.schemas.calls.protocols.instances import CANDIDATE_LISTS
from inferlog.schemas.calls.ranking import RANK

_SAMPLE = 2000  # labels
_MOST = 0.9  # the share of the labels whose items a field must have


def describes_ranking(output: Field) -> bool:
    """Return whether an output says which item a row is or where it stands, and so predicts nothing."""
    return output.keys[-1] == RANK or names_row(output.keys[-1])


def item_text(schema: pa.Schema, field: Field) -> str:
    """Return SQL for a row's item. One that the ranker added is only in the outputs, under the same key."""
    if field.keys[0] == "outputs" and names_index(field.keys[-1]):
        return f"coalesce({field.text}, row::VARCHAR)"  # a reranker gives none for what it leaves out
    if field.keys[0] != "request":
        return field.text
    return f"coalesce({field.text}, {field_at(schema, ('outputs', *field.keys[1:])).text})"


def named_item_field(schema: pa.Schema, path: str) -> Field:
    return find_scalar(schema, path, ("request", "outputs"))


def may_rank(workspace: Workspace, calls: str, schema: pa.Schema) -> bool:
    """Return whether any call has several items: as rows, or in a list that was not split."""
    lists = [one for one in members_of(schema, ("request",)) if one.depth and one.keys[1] in CANDIDATE_LISTS]
    has_several = " OR ".join(["batch_size > 1", *(f"{field.sql} NOTNULL" for field in lists)])
    return bool(workspace.row(f"SELECT 1 FROM {calls} WHERE {has_several} LIMIT 1"))


def find_item_field(
    workspace: Workspace, calls: str, schema: pa.Schema, key: str, labels: str
) -> Field | None:
    """Return the field whose values the labels' items are. Raise NoLabels if there is none, or several.

    Return None if no such label is of a known call.
    `key` is SQL for what a label's id is compared with. Small numbers match many fields by chance, so
    other fields count only where none is named like an item, and only if nearly all labels fit them.
    """
    fields = [
        field
        for field in fields_of(schema)
        if field.names[0] in ("request", "outputs")
        and field.item in (pa.string(), pa.int64(), pa.float64())
        and field.keys != ("outputs", RANK)
    ]
    named = list(filter(describes_ranking, fields))
    sample = f"""
        SELECT DISTINCT id, item FROM {labels}
        WHERE item NOTNULL AND id IN (SELECT {key} FROM {calls} WHERE NOT {FAILED})
        ORDER BY hash(id, item) LIMIT {_SAMPLE}
    """
    sample = workspace.create_table("sample", sample)
    count, example = workspace.row(f"SELECT count(*), min(item) FROM {sample}")
    if not count:
        return None
    rows = f"""
        SELECT * FROM (SELECT *, {key} AS own_key FROM {calls})
        JOIN (SELECT id AS own_key, item, hash(id, item) AS which FROM {sample}) USING (own_key)
    """
    rows = workspace.create_view("sampled", rows)
    for root in ("request", "outputs"):
        if not (some := narrowed(workspace, rows, [one for one in named or fields if one.names[0] == root])):
            continue
        hits = ", ".join(f"if({field.text} = item, {at}, NULL)" for at, field in enumerate(some))
        found = workspace.rows(f"""
            SELECT field, count(DISTINCT which), sum(hash(which, row))
            FROM (SELECT which, row, unnest([{hits}]) AS field FROM {rows})
            WHERE field NOTNULL GROUP BY 1 ORDER BY 1
        """)
        least = _MOST * (max((fits for _, fits, _ in found), default=0) if named else count)
        # Fields that give each label the same rows are as good as one.
        best: dict[int, Field] = {same: some[at] for at, fits, same in reversed(found) if fits >= least}
        if len(best) > 1:
            names = listed(sorted(map(str, best.values())), 10)
            raise NoLabels(f"the labels' items fit several fields, {names}; name one with --item")
        if best:
            return best.popitem()[1]
    raise NoLabels(
        f"no field of the rows has the labels' items, such as {example[:80]!r}; name it with --item. "
        "If the answers don't name their items, the setting rows_from splits the calls into rows"
    )
