"""Finds the calls on which a comparison would be unfair: those trained on, and those that were redacted."""

import re
from contextlib import suppress

import pyarrow as pa

from inferlog.agents.logs.credentials.masking import LABEL
from inferlog.agents.logs.credentials.patterns import MASK
from inferlog.pipeline.compare.calls import WARNING, Calls
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.sql import literal
from inferlog.pipeline.report.formatting import printable
from inferlog.pipeline.store.store import StorageSettings
from inferlog.pipeline.store.user_files import without_secrets
from inferlog.pipeline.training.sets.stored import StoredSet, find_set, sets_of
from inferlog.schemas.calls.times import parse_time
from inferlog.schemas.errors import DataError

# Of the sets that are searched for the calls unasked. For the older ones beyond it, their times must do.
_SEARCHED_BYTES = 2**29
_PSEUDONYM, _SECRET = '"[0-9a-f]{64}"', re.escape(MASK.decode())


def leave_out_trained(calls: Calls, names: list[str], storage: StorageSettings) -> None:
    """Leave out the calls that the train splits of these sets have a row of."""
    model, store = calls.selected.model, calls.workspace.tables.store
    sets = []
    for name in names:
        if not (url := find_set(name, store, model, storage)):
            raise SetupError(
                f"--trained-on {without_secrets(name)!r} is no training set of {model!r}, "
                "by its name or by its folder"
            )
        sets.append(StoredSet.open(url, storage))
    calls.leave_out("trained_on", _calls_in(calls, sets))
    if "trained_on" not in calls.left_out:
        calls.note("--trained-on left nothing out, as its train split has none of these calls.")


def warn_of_sets(calls: Calls, storage: StorageSettings) -> None:
    """Tell the user of each of the model's sets whose train split has some of the calls."""
    workspace, bytes_left = calls.workspace, _SEARCHED_BYTES
    first, last = workspace.row(f"SELECT epoch_ms(min(time)), epoch_ms(max(time)) FROM {calls.view}")
    for one in sets_of(workspace.tables.store, calls.selected.model, storage):
        made = one.provenance
        if (made.since and parse_time(made.since) > last) or (made.until and parse_time(made.until) <= first):
            continue
        overlap = "may have some of these calls"
        if (size := sum(shard.size or 0 for shard in one.train_shards)) <= bytes_left:
            bytes_left -= size
            with suppress(DataError, OSError, pa.ArrowException):  # a damaged set must not stop a comparison
                (count,) = workspace.row(f"SELECT count(*) FROM ({_calls_in(calls, [one])})")
                if not count:
                    continue
                overlap = f"has {count:,} of these {counted(calls.count, 'call')}"
        name = printable(made.snapshot)
        calls.note(
            f"{WARNING} the train split of the set {name!r} {overlap}. If the candidate was trained on it, "
            f"it looks better than it is; give --trained-on {name}."
        )


def _calls_in(calls: Calls, sets: list[StoredSet]) -> str:
    """Return the query for the calls that have an id of these sets' train splits."""
    ids = calls.workspace.create_table("trained", "SELECT '' AS id LIMIT 0")
    for some in (some for one in sets for some in one.train_ids()):
        calls.workspace.db.from_arrow(pa.table({"id": some})).insert_into(ids)
    return f"SELECT DISTINCT call FROM {calls.view} SEMI JOIN {ids} USING (id)"


def redacted_calls(calls: Calls) -> str:
    """Return the query for the calls whose request or answer is not as the current model had it.

    A commit counts the matches of each rule. Hashing, scrubbing and masking leave a mark in the calls that
    they changed. Dropping leaves none, so then every call of that commit counts as changed.
    """
    workspace, model = calls.workspace, calls.selected.model
    paths = {path for (path,) in workspace.rows(f"SELECT DISTINCT file FROM {calls.view}")}
    dropped, marked, marks = [], [], {re.escape('"[tokens]"')}
    for file, commit in workspace.tables.index.commits_of(model, paths):
        counts = {rule: n for one in commit.counts if one.name == model for rule, n in one.redacted.items()}
        matched = [rule for rule, count in counts.items() if count]
        if any(re.match(r"(?i)drop:(?!outputs\.|tags\.)", rule) for rule in matched):
            dropped.append(file.path)
        elif counts:
            marked.append(file.path)
            marks.update(filter(None, map(_mark_of, matched)))
    dropped_in, marked_in = (
        workspace.create_table("files", "SELECT unnest(?::VARCHAR[])", some) for some in (dropped, marked)
    )
    names = calls.selected.schema.names
    request, outputs = (f"to_json({name})" if name in names else "NULL" for name in ("request", "outputs"))
    asked, answered = (
        f"concat({side}, rescued -> '{name}')" for name, side in (("request", request), ("outputs", outputs))
    )
    # Credentials in an answer are masked in the candidate's too.
    is_marked = " OR ".join(
        f"regexp_matches({text}, {literal('|'.join(sorted(own)))})"
        for text, own in ((f"concat(route, {asked})", marks), (answered, marks - {_SECRET}))
    )
    return f"""
        SELECT call FROM {calls.view} WHERE file IN (FROM {dropped_in}) UNION ALL
        SELECT call FROM {calls.view} WHERE CASE WHEN file IN (FROM {marked_in}) THEN {is_marked} END
    """


def _mark_of(rule: str) -> str | None:
    """Return a pattern for what a rule, such as `scrub:email`, leaves in place of a value."""
    kind, _, name = rule.partition(":")
    if kind == "hmac":
        return None if name.lower().startswith("tags.") else _PSEUDONYM
    if kind == "scrub":
        return rf"\[{'redacted' if name.startswith('pattern ') else name}\]"
    return _SECRET if rule == LABEL else None
