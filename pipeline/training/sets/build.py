"""Makes a training set: selects its rows, splits them, learns their features, checks and writes them."""

import hashlib
import re
import shutil
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, BinaryIO

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.query.fields import narrowed
from inferlog.pipeline.query.join import AMBIGUOUS
from inferlog.pipeline.query.labels import has_stored_labels
from inferlog.pipeline.query.selection import SelectedRows, Selection
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.store.store import LocalStore
from inferlog.pipeline.store.user_files import open_output
from inferlog.pipeline.tables.columns import GROWING
from inferlog.pipeline.training.sets import chat
from inferlog.pipeline.training.sets.encoding import Parquet, RecordIo, check_features, check_labels
from inferlog.pipeline.training.sets.features import FEATURES, Features, encode_features
from inferlog.pipeline.training.sets.files import leave_out_missing, split_off_files
from inferlog.pipeline.training.sets.learn import Candidate, candidates_of, learn
from inferlog.pipeline.training.sets.rows import Recipe, SetRows, columns_read
from inferlog.pipeline.training.snapshot import Snapshot, no_erasure, time_text
from inferlog.schemas.calls.times import iso_time
from inferlog.schemas.errors import DataError
from inferlog.schemas.files import snapshot as files
from inferlog.schemas.files.snapshot import Provenance, ShardEntry, Split

_BATCH_BYTES = 2**23
_CHATS = 2048  # for each task
_MAX_SHARDS = 100_000
_CLAIM = "_writing"


class SetProvenance(Provenance):
    """What a set's provenance.json has beside the fields of every snapshot."""

    table_version: int
    labels: dict[str, Any] | None  # where they came from, and the join's counts
    match_rate: float | None
    as_of: str | None
    split: str
    where: str | None
    left_out: dict[str, int]
    weighted: bool


def build(
    workspace: Workspace, selection: Selection, recipe: Recipe, snapshot: Snapshot
) -> tuple[SetProvenance, SelectedRows]:
    """Write the selected rows of successful calls to the snapshot. Return its provenance, and those rows."""
    with claimed(snapshot):
        source = selection.labels if _needs_labels(workspace, selection, recipe) else None
        columns = columns_read(workspace.table_of(selection.model).schema, recipe)
        selected = replace(selection, labels=source, skip_failed=True, columns=columns).run(workspace)
        labels, match_rate = None, None
        if (join := selected.join) and selected.label_origin:
            labels = asdict(selected.label_origin) | {"join_on": str(join.key)} | asdict(join.counts)
            labels |= {"item": join.item and str(join.item), "missing_label": source and source.missing}
            match_rate = join.counts.matched / (join.counts.matched + join.counts.unlabelled)
            for sentence in (*join.counts.sentences(), *[AMBIGUOUS] * bool(join.counts.ambiguous)):
                workspace.tables.warn(sentence)
        candidates = [] if recipe.form == "chat" else candidates_of(selected.schema, recipe)
        used = {one.field.names[0] for one in candidates} or {"request", "outputs"}
        used |= {"request"} if recipe.features else set()  # for its files, which features.json doesn't list
        roots = [root for root in GROWING if root in used and root in selected.schema.names]
        rows = SetRows(selected, recipe, roots)
        if not rows.count:
            raise DataError(
                "no row fits --where" if selection.where else "no call succeeded in this time range"
            )
        rows.assign_splits()
        rows.split_sizes()  # an empty split is refused before anything is learnt
        (is_weighted,) = workspace.row(f"SELECT bool_or(weight <> 1) FROM {rows.table}")
        writer = _Writer(snapshot, rows, recipe)
        if recipe.form == "chat":
            features, content_type = None, chat.CONTENT_TYPE
            writer.write_chats(roots)
        else:
            features, content_type = writer.write_features(candidates, join is not None, is_weighted)
        provenance = SetProvenance(
            format_version=files.FORMAT_VERSION,
            inferlog_version=version("inferlog"),
            dataset=selection.model,
            snapshot=snapshot.name,
            created=iso_time(datetime.now(UTC)),
            since=time_text(selection.times.start),
            until=time_text(selection.times.stop),
            content_type=content_type,
            feature_dim=len(features.names) if features else 0,
            value_type=features.value_type if features else "",
            sparse=False,
            splits=writer.splits,
            offsets=[],
            idx_sources=[],
            table_version=selected.table_version,
            labels=labels,
            match_rate=match_rate,
            as_of=time_text(selection.as_of or 0),
            split=recipe.splitting.text,
            where=selection.where,
            left_out=rows.left_out,
            weighted=is_weighted,
        )
        snapshot.store.create(snapshot.path(files.PROVENANCE), files.encode_provenance(provenance))
        for split in writer.splits.values():
            snapshot.store.write(snapshot.path(split.manifest), files.encode_manifest(split))
    return provenance, selected


def _needs_labels(workspace: Workspace, selection: Selection, recipe: Recipe) -> bool:
    """Return whether the calls must be joined to labels. Raise SetupError if the options disagree on that."""
    is_selected_by = re.search(r"(?i)(?<![\w.'])label\b", selection.where or "") is not None
    are_named = bool(selection.labels and selection.labels.is_explicit)
    if recipe.no_labels or (recipe.features and not recipe.features.label_width):
        if are_named or is_selected_by:
            raise SetupError("a set without labels can't take or select by labels")
        return False
    if recipe.form == "chat":
        if are_named and not is_selected_by:
            raise SetupError("for chats, labels only select: give --where, such as \"label = 'good'\"")
        return is_selected_by
    if recipe.form == "recordio" or are_named or is_selected_by or recipe.label_type:
        return True
    if not (has_some := has_stored_labels(workspace, selection.model)):
        workspace.tables.warn(
            f"There are no labels of {selection.model!r}, so the set has all calls and no label."
        )
    return has_some


class _Writer:
    """Writes each split's files, and lists them in `splits`."""

    def __init__(self, snapshot: Snapshot, rows: SetRows, recipe: Recipe) -> None:
        self._snapshot, self._rows, self._recipe = snapshot, rows, recipe
        self._task = snapshot.bar.add_task("writing", total=None)
        self.splits: dict[str, Split] = {}

    def write_features(
        self, candidates: list[Candidate], has_labels: bool, is_weighted: bool
    ) -> tuple[Features, str]:
        """Write features.json and the shards. Return the features, and the shards' content type."""
        rows, recipe = self._rows, self._recipe
        candidates, files = split_off_files(rows, candidates, recipe)
        file_bytes = leave_out_missing(rows, files, self._snapshot.dataset) if files else 0
        fields = narrowed(rows.workspace, rows.table, [one.field for one in candidates])
        candidates = [replace(one, field=field) for one, field in zip(candidates, fields, strict=True)]
        features, texts = recipe.features, list[Candidate]()
        if features is None:
            features, fields, texts = learn(rows, candidates, recipe, has_labels, bool(files))
        self._snapshot.store.write(self._snapshot.path(FEATURES), encode_features(features))
        features.label_width *= has_labels
        value_type = features.value_type if recipe.form == "recordio" else "float64"
        labels = check_labels(rows, features, value_type) if has_labels else {}
        check_features(rows, features, fields, value_type)
        form: RecordIo | Parquet
        if recipe.form == "parquet":
            form = Parquet(features, fields, texts, files, self._snapshot.store)
            form.row_bytes += int(file_bytes)
        else:
            form = RecordIo(features, fields, is_weighted)
        for number, (name, count) in enumerate(rows.split_sizes().items()):
            shards = list(self._shards(form, number, f"{name}/", count))
            self._add(name, f"{name}/", shards).labels = labels.get(number)
        return features, form.content_type

    def _shards(self, form: RecordIo | Parquet, split: int, folder: str, count: int) -> Iterator[ShardEntry]:
        """Write a split's `count` rows as shards whose sizes differ by at most one record."""
        parts = min(-(-count * form.row_bytes // self._recipe.shard_bytes), count)
        if parts > _MAX_SHARDS:
            raise SetupError(f"--shard-size gives over {_MAX_SHARDS} shards; try one such as 150MB")
        batches = self._rows.batches(split, form.columns, _BATCH_BYTES // form.row_bytes + 1)
        held: Any = ()

        def take(wanted: int) -> Iterator[Any]:
            nonlocal held
            while wanted:
                held = held if len(held) else next(batches)
                batch, held = held[:wanted], held[wanted:]
                wanted -= len(batch)
                self._snapshot.bar.advance(self._task, len(batch))
                yield batch

        for part in range(parts):
            records = count * (part + 1) // parts - count * part // parts
            entry = ShardEntry(f"part-{part:05d}{form.suffix}", records, 0, "")
            with new_file(self._snapshot, folder, entry) as file:
                form.write(file, take(records))
            yield entry
        assert next(batches, None) is None

    def write_chats(self, roots: list[str]) -> None:
        """Write one file of chats for each split, as OpenAI takes it."""
        rows = self._rows
        for number, name in enumerate(self._recipe.splitting.names):
            entry, ids_entry = (
                ShardEntry(name + suffix, 0, 0, "") for suffix in (chat.SUFFIX, chat.IDS_SUFFIX)
            )
            batches = rows.batches(number, ["id", "row", "weight", "response_id", "rescued", *roots], _CHATS)
            tasks, counts = ((batch, rows.schema) for batch in batches), Counter[str]()
            with new_file(self._snapshot, "", entry) as file, new_file(self._snapshot, "", ids_entry) as ids:
                for lines in rows.workspace.tables.executor.map(chat.encode_chats, tasks):
                    file.write(lines.chats)
                    ids.write(lines.ids)
                    counts += lines.counts
            entry.records = counts.pop("written", 0)
            for cause, count in sorted(counts.items()):
                rows.leave_out(cause, count)
            if not entry.records:
                raise DataError(f"the {name} split has no chat: a request to an LLM, and its answer")
            self._add(name, "", [entry])

    def _add(self, name: str, folder: str, shards: list[ShardEntry]) -> Split:
        prefix = self._snapshot.store.url(self._snapshot.path(folder))
        records = sum(shard.records for shard in shards)
        return self.splits.setdefault(name, Split(f"{name}.manifest", prefix, records, None, shards, []))


@contextmanager
def claimed(snapshot: Snapshot) -> Iterator[None]:
    """Reserve the snapshot's folder. Empty it again if the block fails, or if an erasure ran meanwhile."""
    store, folder = snapshot.store, snapshot.path("").rstrip("/")
    claim, token = snapshot.path(_CLAIM), uuid.uuid4().bytes
    if not store.claim(claim, token):
        raise SetupError(
            f"another run writes {store.url(folder)}, or was killed; delete it, or choose a new --name"
        )
    if set(store.files(folder)) != {claim}:
        store.delete(claim)
        raise snapshot.taken()
    try:
        with no_erasure(store):
            yield
    except BaseException:
        snapshot.discard(folder)
        if isinstance(store, LocalStore):  # where empty folders would stay
            shutil.rmtree(store.url(folder).removeprefix("file://"), ignore_errors=True)
        raise
    store.delete(claim)


@contextmanager
def new_file(snapshot: Snapshot, folder: str, entry: ShardEntry) -> Iterator[BinaryIO]:
    """Yield a new file of the snapshot to write to, and then fill in the entry's size and checksum."""
    with open_output(snapshot.store.url(snapshot.path(folder + entry.name)), snapshot.storage) as file:
        yield file
        file.flush()
        with open(file.name, "rb") as written:
            entry.sha256, entry.bytes = hashlib.file_digest(written, "sha256").hexdigest(), written.tell()
