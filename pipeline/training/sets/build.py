"""Makes a training set: join, choose, split, learn, check, write."""

import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from inferlog.agents.logs.settings import settings_of
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation.join import (
    AMBIGUOUS,
    Choice,
    Joined,
    chosen_calls,
    join,
    one_row,
    workspace,
)
from inferlog.pipeline.evaluation.stored import label_files
from inferlog.pipeline.query.fields import narrowed
from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.tables.columns import GROWING
from inferlog.pipeline.training.sets import chat, checks
from inferlog.pipeline.training.sets.features import FEATURES, Features, encode_features
from inferlog.pipeline.training.sets.folder import claimed, new_file
from inferlog.pipeline.training.sets.formats import Parquet, RecordIo
from inferlog.pipeline.training.sets.learn import Wanted, learn, wanted_fields
from inferlog.pipeline.training.sets.recipe import Recipe
from inferlog.pipeline.training.sets.rows import Rows, choose
from inferlog.pipeline.training.snapshot import Snapshot, time_text
from inferlog.schemas.calls.times import iso_time
from inferlog.schemas.errors import DataError
from inferlog.schemas.files import snapshot as files
from inferlog.schemas.files.snapshot import Provenance, ShardEntry, Split

_BATCH_BYTES = 2**23
_MAX_SHARDS = 100_000


class SetProvenance(Provenance):
    table_version: int
    labels: dict[str, Any] | None  # where they came from, and the join's counts
    match_rate: float | None
    as_of: str | None
    split: str
    where: str | None
    left_out: dict[str, int]
    weighted: bool


def build(
    tables: Tables,
    snapshot: Snapshot,
    choice: Choice,
    recipe: Recipe,
    note: Callable[[str], None],
    sync: bool,
) -> SetProvenance:
    model, joined, in_range = snapshot.dataset, None, "true"
    with claimed(snapshot), workspace(tables) as scratch:
        if _needs_labels(tables, model, choice, recipe, note):
            joined = join(tables, scratch, model, choice, note, sync)
            calls = joined.calls
            for sentence in (*joined.counts.sentences(), *[AMBIGUOUS] * bool(joined.counts.ambiguous)):
                note(sentence)
        else:
            calls, in_range = chosen_calls(tables, model, choice, sync)
        rows = Rows(tables, calls, note)
        wanted = [] if recipe.form == "chat" else wanted_fields(calls, recipe)
        roots = {one.field.names[0] for one in wanted} or {"request", "outputs"}
        roots &= set(calls.schema.names)
        choose(rows, joined, in_range, recipe, [root for root in GROWING if root in roots])
        rows.counts(recipe.splitting.sides)
        (is_weighted,) = one_row(tables, "SELECT bool_or(weight <> 1) FROM chosen")
        writer = _Writer(snapshot, rows, recipe)
        if recipe.form == "chat":
            features, content_type = None, chat.CONTENT_TYPE
            writer.chats([root for root in GROWING if root in roots])
        else:
            rows_from = settings_of(choice.models, model).rows_from
            features, content_type = writer.features(wanted, joined is not None, is_weighted, rows_from)
        counts = joined.counts if joined else None
        provenance = SetProvenance(
            format_version=files.FORMAT_VERSION,
            inferlog_version=version("inferlog"),
            dataset=model,
            snapshot=snapshot.name,
            created=iso_time(datetime.now(UTC)),
            since=time_text(choice.times.start),
            until=time_text(choice.times.stop),
            content_type=content_type,
            feature_dim=len(features.names) if features else 0,
            value_type=features.value_type if features else "",
            sparse=False,
            splits=writer.splits,
            offsets=[],
            idx_sources=[],
            table_version=calls.version,
            labels=_account(joined) if joined else None,
            match_rate=counts.matched / (counts.matched + counts.unlabelled) if counts else None,
            as_of=time_text(choice.as_of or 0),
            split=recipe.splitting.text,
            where=recipe.where,
            left_out=rows.left_out,
            weighted=is_weighted,
        )
        snapshot.store.create(snapshot.path(files.PROVENANCE), files.encode_provenance(provenance))
        for split in writer.splits.values():
            snapshot.store.write(snapshot.path(split.manifest), files.encode_manifest(split))
    return provenance


def _account(joined: Joined) -> dict[str, Any]:
    return asdict(joined.origin) | {"join_on": str(joined.key)} | asdict(joined.counts)


def _needs_labels(
    tables: Tables, model: str, choice: Choice, recipe: Recipe, note: Callable[[str], None]
) -> bool:
    is_selected_by = re.search(r"(?i)(?<![\w.'])label\b", recipe.where or "") is not None
    are_named = bool(choice.file or choice.join_on or choice.label_field)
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
    if not (has_some := any(file.name == model for _, file in label_files(tables.catalog))):
        note(f"There are no labels of {model!r}, so the set has all calls and no label.")
    return has_some


class _Writer:
    def __init__(self, snapshot: Snapshot, rows: Rows, recipe: Recipe) -> None:
        self._snapshot, self._rows, self._recipe = snapshot, rows, recipe
        self._task = snapshot.bar.add_task("writing", total=None)
        self.splits: dict[str, Split] = {}

    def features(
        self, wanted: list[Wanted], has_labels: bool, is_weighted: bool, rows_from: str | None
    ) -> tuple[Features, str]:
        rows, recipe = self._rows, self._recipe
        fields = narrowed(rows.tables.db, "chosen", [one.field for one in wanted])
        wanted = [replace(one, field=field) for one, field in zip(wanted, fields, strict=True)]
        features, texts = recipe.features, list[Wanted]()
        if features is None:
            features, fields, texts = learn(rows, wanted, recipe, has_labels, rows_from)
        self._snapshot.store.write(self._snapshot.path(FEATURES), encode_features(features))
        features.label_width *= has_labels
        value_type = features.value_type if recipe.form == "recordio" else "float64"
        labels = checks.check_labels(rows, features, value_type) if has_labels else {}
        checks.check_features(rows, features, fields, value_type)
        is_parquet = recipe.form == "parquet"
        form = Parquet(features, fields, texts) if is_parquet else RecordIo(features, fields, is_weighted)
        for number, count in enumerate(rows.counts(sides := recipe.splitting.sides)):
            shards = list(self._shards(form, number, count))
            self._add(sides[number], f"{sides[number]}/", shards).labels = labels.get(number)
        return features, form.content_type

    def _shards(self, form: RecordIo | Parquet, side: int, count: int) -> Iterator[ShardEntry]:
        """They differ by at most one record."""
        parts = min(-(-count * form.row_bytes // self._recipe.shard_bytes), count)
        if parts > _MAX_SHARDS:
            raise SetupError(f"--shard-size gives over {_MAX_SHARDS} shards; try one such as 150MB")
        size = _BATCH_BYTES // form.row_bytes + 1
        ordered = (
            f"SELECT {', '.join(form.columns)} FROM sided WHERE side = {side} ORDER BY {self._rows.order}"
        )
        result: Any = self._rows.tables.db.sql(ordered)
        batches = iter(result.to_arrow_reader(size))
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
            with new_file(self._snapshot, f"{self._recipe.splitting.sides[side]}/", entry) as file:
                form.write(file, take(records))
            yield entry
        assert next(batches, None) is None

    def chats(self, roots: list[str]) -> None:
        """One file for a split, as OpenAI takes it."""
        rows, columns = self._rows, ", ".join(["id", "row", "weight", "rescued", *roots])
        for number, side in enumerate(self._recipe.splitting.sides):
            entry, twin = (ShardEntry(side + suffix, 0, 0, "") for suffix in (chat.SUFFIX, chat.IDS_SUFFIX))
            found = rows.tables.fetch(
                f"SELECT {columns} FROM sided WHERE side = ? ORDER BY {rows.order}", [number]
            )
            with new_file(self._snapshot, "", entry) as file, new_file(self._snapshot, "", twin) as ids:
                counts = chat.write_chats(found, rows.calls.schema, file, ids)
            entry.records = counts.pop("written", 0)
            for cause, count in sorted(counts.items()):
                rows.leave_out(cause, count)
            if not entry.records:
                raise DataError(f"the {side} split has no chat: a request with `messages`, and an answer")
            self._add(side, "", [entry])

    def _add(self, side: str, folder: str, shards: list[ShardEntry]) -> Split:
        prefix = self._snapshot.store.url(self._snapshot.path(folder))
        records = sum(shard.records for shard in shards)
        return self.splits.setdefault(side, Split(f"{side}.manifest", prefix, records, None, shards, []))
