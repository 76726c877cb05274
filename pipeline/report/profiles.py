"""Sums up each column of a model's rows by period.

`features_of` decides what is measured of a column: its value, length or items, or only whether it is null.
`scan` reads the rows once, in a task for each run of days. `profiles_of` tells each feature's role.

Every column of the request, the outputs and the tags is checked for nulls and type. Beyond that:

- Numbers are compared by their distribution.
- Booleans and categories are compared by the shares of their values. Text is a category if its 100 commonest
  values fill half of the rows, or 90% of them on the first day.
- Other text is compared by its length, if it has spaces or a name such as `prompt`.
- Lists are compared by their size. Lists of up to 64 numbers are also compared item by item, and longer ones
  by their norm and mean.
- Ids and times get no further check. An id has a name such as `user_id`, text that rarely repeats, or whole
  numbers of a billion or more.
- A column that changes nearly every day, such as a weekday, is reported if it stands still for three days.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal, get_args

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from inferlog.agents.logs.scrub import Kind, Scrubber
from inferlog.pipeline.evaluation.rule import SERVED_VERSION
from inferlog.pipeline.query.database import Database
from inferlog.pipeline.query.fields import Field, fields_of
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.query.tasks import by_date, run_tasks
from inferlog.pipeline.report import measures
from inferlog.pipeline.report.changes import S
from inferlog.pipeline.report.formatting import printable
from inferlog.pipeline.report.periods import Period
from inferlog.pipeline.report.rows import Visits
from inferlog.pipeline.report.summaries import Floats, Mix, Share, Sketch
from inferlog.pipeline.tables.columns import GROWING
from inferlog.schemas.calls.call import FAILED
from inferlog.schemas.calls.times import DAY_MS
from inferlog.schemas.files.log_line import decode_line

MAX_VALUE_LENGTH = 40  # longer text is never a category
_MAX_ITEMS = 64  # a list of numbers up to this length has a feature for each item
_MAX_FEATURES = 2000
_IDENTIFIES = re.compile(
    r"(^|_)(id|ids|uid|uuid|guid|e_?mail|phone|mobile_number|address|ip"
    r"|ssn|dob|birth_?(date|day)|date_of_birth|iban"
    r"|card_number|token|key|secret|password|passwd|pwd?|apikey|authorization|cookie"
    r"|(user|first|last|full|sur|customer)_?name)$"
    r"|^(name|user|caller|login|nickname|customer|account|patient|session)$"
)
_IS_PROSE = re.compile(r"(^|_)(content|prompt|text|message|query|question|comment|notes?|description)$")
_CALENDAR = re.compile(r"((current|calendar)_)?(year|quarter|season|month|week)(_(sin|cos|num|number|name))?")
_PERSONAL = Scrubber(get_args(Kind), [])
Keys = tuple[str, ...]
_BLOCK_CELLS, _MAX_BLOCK_ROWS = 4_000_000, 65_536
_MAX_VALUES = 200  # of a block, the commonest; so every value with a share of 0.5% is kept
_MAX_PIECES = 64
_TYPES = {bool: "a boolean", str: "text", list: "a list", dict: "an object"}
MIN_CALLS = 20  # nothing that fewer calls had is shown
_MAX_CATEGORIES = 100
_ALL_NEW, _CLOCK_STEPS = 0.95, 7  # a column that moves this far, this often in a row, follows the clock
_MAX_WORDS = 4  # of a value that may be shown
Role = Literal["number", "category", "text", "id", "clock", "few"]


@dataclass(frozen=True)
class Feature:
    """One thing that is measured in every row. A column of lists has several."""

    column: str  # such as request.age or request.input[3]
    form: Literal["number", "text", "id"]  # of an id, only whether it is there is read
    sql: str
    keys: tuple[str, ...] = ()  # its path in `rescued`; empty if another feature reports the column's nulls
    aspect: str = ""  # what is measured, if not the value: size, length, norm or mean
    is_prose: bool = False
    title: str = ""  # the column in the caller's own keys, such as request.Zip code
    plain_sql: str = ""  # `sql` as a user would write it

    @property
    def name(self) -> str:
        """What a sentence calls it, such as `age` or `the size of messages`."""
        name = self.title.removeprefix("request.")
        return f"the {self.aspect} of {name}" if self.aspect else name

    @property
    def key(self) -> str:
        """What JSON calls it, such as `request.age` or `size(request.messages)`."""
        return f"{self.aspect}({self.column})" if self.aspect else self.column


def title_of(field: Field) -> str:
    """Return a field's path in the caller's own keys, which a column's name may have lost letters of."""
    return printable(".".join(field.keys))


def names_id(name: str) -> bool:
    """Return whether a column's name is that of an id, a person's detail or a secret."""
    return bool(_IDENTIFIES.search(snake_case(name)))


def snake_case(name: str) -> str:
    """Return a name in lower case, with userId as user_id."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def is_personal(*texts: str) -> bool:
    """Return whether a scrubbing rule would match one of the texts."""
    return _PERSONAL.scrubbed(orjson.dumps(texts), (), []) is not None


def features_of(parts: list[SelectedRows]) -> list[Feature]:
    """Return the features of all columns of the request, the outputs and the tags."""
    fields = [field for field in fields_of(parts[0].schema) if field.names[0] in GROWING]
    # These tell nothing of the model: where a file lies, and an LLM provider's own bookkeeping.
    skipped = {(*one.names, name) for one in fields if one.holds_files for name in ("path", "sha256")}
    skipped |= {("outputs", "extra") for one in fields if one.names == ("outputs", "finish_reason")}
    skipped.add(SERVED_VERSION)  # a new version is a finding of its own kind
    fields = [one for one in fields if not (pa.types.is_struct(one.type) or one.names in skipped)]
    fields = [field for field in fields if not is_personal(*field.keys)]
    lists = [field for field in fields if field.depth]
    longest = ", ".join(f"coalesce(max(len({field.items})), 0)" for field in lists)
    rows = " UNION ALL ".join(f"FROM {part.view}" for part in parts)
    sizes = parts[0].workspace.row(f"SELECT {longest} FROM ({rows})") if lists else ()
    size_of = {field.names: size for field, size in zip(lists, sizes, strict=True)}
    features: list[Feature] = []
    for one in fields:
        features += _titled(one, size_of.get(one.names, 1), len(features) < _MAX_FEATURES)
    return features


def feature_with_key(schema: Any, key: str) -> Feature | None:
    """Return the feature with a key such as size(request.items) or request.input[3], if a column has it."""
    fields = (one for one in fields_of(schema) if str(one) in key and not pa.types.is_struct(one.type))
    for own in fields:
        for size in (_MAX_ITEMS, _MAX_ITEMS + 1) if own.depth else (1,):  # short and long lists differ
            if found := [one for one in _titled(own, size, True) if one.key == key]:
                return found[0]
    return None


def _titled(field: Field, size: int, has_room: bool) -> Iterator[Feature]:
    """Yield the features of a field whose longest list has this size, with the names that users see."""
    for own in _of_field(field, size, has_room):
        plain_sql = re.sub(r"::(DOUBLE|VARCHAR)$", "", own.sql.replace(field.sql, field.plain_sql))
        yield replace(own, title=title_of(field) + own.column.removeprefix(str(field)), plain_sql=plain_sql)


def _of_field(field: Field, size: int, has_room: bool) -> list[Feature]:
    value = f"({field.items})[1]" if field.depth else field.sql
    own = Feature(str(field), "number", f"{value}::DOUBLE", field.keys)
    if size > 1 or pa.types.is_struct(field.item):
        own = replace(own, sql=f"len({field.items})::DOUBLE", aspect="size")
        if not field.holds_numbers or names_id(field.names[-1]):
            return [own]
        items = f"({field.items})::DOUBLE[]"
        if size <= _MAX_ITEMS and has_room:
            return [own, *(Feature(f"{field}[{n}]", "number", f"({items})[{n + 1}]") for n in range(size))]
        whole = f"list_filter({items}, lambda x: x IS NOT NULL)"
        norm = Feature(str(field), "number", f"sqrt(list_dot_product({whole}, {whole}))", aspect="norm")
        return [own, norm, Feature(str(field), "number", f"list_avg({items})", aspect="mean")]
    if field.item == pa.bool_():
        return [replace(own, form="text", sql=f"{value}::VARCHAR")]
    if names_id(field.names[-1]):
        return [replace(own, form="id", sql=f"CASE WHEN {value} IS NOT NULL THEN true END")]
    if field.holds_numbers:
        return [own]
    if _IS_PROSE.search(snake_case(field.names[-1])):
        return [replace(own, sql=f"length({value})::DOUBLE", aspect="length", is_prose=True)]
    return [replace(own, form="text", sql=value)]


def type_of(field: Field) -> str:
    """Return the field's type as a sentence names it, such as "a number"."""
    if field.depth or pa.types.is_struct(field.type):
        return "a list" if field.depth else "an object"
    return "a boolean" if field.item == pa.bool_() else "a number" if field.holds_numbers else "text"


@dataclass
class FeatureSummary:
    """One feature in one period, without failed calls. The lists have an item for each block of rows."""

    nulls: list[Share] = field(default_factory=list)
    numbers: list[Sketch] = field(default_factory=list)  # for text, its lengths
    values: list[Mix] = field(default_factory=list)
    calls: Counter[str] = field(default_factory=Counter)  # how many had each value
    filled: int = 0  # calls that had any
    ends: set[float] = field(default_factory=set)  # two of the numbers, unless all are the same
    null_in_failed: float = 0  # the weight of the failed calls' rows that had none


@dataclass
class PeriodSummary:
    """All that is kept of one period's rows."""

    features: list[FeatureSummary]
    latency: FeatureSummary = field(default_factory=FeatureSummary)
    versions: FeatureSummary = field(default_factory=FeatureSummary)
    rows: Share = field(default_factory=lambda: Share(0, 0, 0))  # failed calls' too
    succeeded: int = 0  # rows, as logged
    statuses: FeatureSummary = field(default_factory=FeatureSummary)  # of failed calls
    misfits: dict[Keys, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # by type


class _Rows:
    """The weights of a block's rows, and which call and which visit each row belongs to."""

    def __init__(self, block: Any, visits: Visits | None) -> None:
        self.weights, self.follows = _array(block["weight"]), _array(block["row"]) > 0
        self.follows[:1] = False
        self.call = np.cumsum(~self.follows) if self.follows.any() else None
        self.visits = visits
        self.visit = _array(pc.dictionary_encode(block["visitor"]).indices) if visits else None
        self.whole, self.squares = float(self.weights.sum()), float(np.square(self.weights).sum())

    def repeats(self, values: np.ndarray) -> float:
        """Return by what factor the sample shrinks: a value that a batch or a visit shares counts once."""
        of_calls = self._repeats_in_calls(values)
        if not self.visits or self.visit is None:
            return of_calls
        return self.visits.design_effect(_alike(self.visit, values), of_calls)

    def _repeats_in_calls(self, values: np.ndarray) -> float:
        if self.call is None:
            return 1.0
        near = np.mean((values != np.roll(values, 1))[self.follows])
        far = np.mean(values != np.roll(values, len(values) // 2))
        if near <= far / 2:
            return float(np.square(np.bincount(self.call)).sum() / len(values))
        return _alike(self.call, values)  # as one user's candidates are

    def kept(self, present: np.ndarray, values: np.ndarray) -> tuple[Floats, float]:
        """Return the weights of the rows that have a value, and the sum of their squares."""
        if present.all():
            return self.weights, self.squares * self.repeats(values)
        weights = self.weights[present]
        return weights, float(np.square(weights).sum()) * self.repeats(np.where(present, values, 0))

    def calls(self, present: np.ndarray) -> int:
        return int(present.sum()) if self.call is None else len(np.unique(self.call[present]))


def _alike(groups: np.ndarray, values: np.ndarray) -> float:
    """Return the design effect of groups, by how far their values lie on one side of the median."""
    some = np.sort(values[:: len(values) // 1000 + 1])
    median = some[(len(some) - 1) // 2]  # the mean of two huge numbers would overflow
    is_apart = is_high if (is_high := values > median).any() else values < median
    sides = is_apart - is_apart.mean() if is_apart.any() else np.ones(len(values))
    return max(float(np.square(np.bincount(groups, sides)).sum() / max(sides @ sides, 1)), 1)


def scan(
    parts: list[SelectedRows],
    periods: list[Period],
    visits: Visits | None,
    features: list[Feature],
    hours: range,
) -> list[PeriodSummary]:
    """Return a summary for each period, of the calls in the same `hours` (in milliseconds) of every day.

    `parts` has the baseline's rows, if there is a baseline, and then the rows that are judged.
    """
    scanned = [PeriodSummary([FeatureSummary() for _ in features]) for _ in periods]
    is_struct = {one.keys: pa.types.is_struct(one.type) for one in fields_of(parts[0].schema)}
    columns = [f"epoch_ms(time) AS ms, weight, row, {FAILED} AS failed, rescued, model_version"]
    columns.append("CASE WHEN failed THEN http_status::VARCHAR END AS status")
    columns.append("CASE WHEN row = 0 THEN eval_duration_us::DOUBLE END AS latency")
    columns += [f"{visits.visitor} AS visitor"] if visits else []
    for at, one in enumerate(features):
        if one.form == "text":  # long text stays in DuckDB
            columns.append(f"length({one.sql}) AS n{at}")
            columns.append(f"CASE WHEN n{at} <= {MAX_VALUE_LENGTH} THEN {one.sql} END AS f{at}")
        else:
            columns.append(f"{one.sql} AS f{at}")
    where = (
        "" if len(hours) == DAY_MS else f"WHERE epoch_ms(time) % {DAY_MS} BETWEEN {hours[0]} AND {hours[-1]}"
    )
    size = min(_BLOCK_CELLS // len(columns), _MAX_BLOCK_ROWS)
    for rows, is_baseline in zip(reversed(parts), (False, True), strict=False):
        own = [at for at, period in enumerate(periods) if period.is_baseline == is_baseline]
        starts = [periods[at].start for at in own]
        queries = by_date(rows.workspace, f"SELECT {', '.join(columns)} FROM {rows.view} {where}")
        jobs = ((query, _Scan(query, size, starts, visits, features, is_struct)) for query in queries)
        for found in run_tasks(rows.workspace, _scan_days, jobs):
            for at, summary in found.items():
                scanned[own[at]] = summary
    return scanned


@dataclass(frozen=True)
class _Scan:
    query: str
    block_rows: int
    starts: list[int]  # of the periods
    visits: Visits | None
    features: list[Feature]
    is_struct: dict[Keys, bool]


def _scan_days(database: Database, job: _Scan) -> dict[int, PeriodSummary]:
    """Return the summaries of the periods that have rows, by their index in `starts`."""
    found: dict[int, PeriodSummary] = defaultdict(
        lambda: PeriodSummary([FeatureSummary() for _ in job.features])
    )
    for block in database.batches(job.query, job.block_rows):
        indexes = np.searchsorted(job.starts, _array(block["ms"]), "right") - 1
        present = np.flatnonzero(np.bincount(indexes + 1)) - 1
        for at in present[present >= 0].tolist():
            in_period = block if len(present) == 1 else block.filter(indexes == at)
            _add(found[at], in_period, job.visits, job.features, job.is_struct)
    return dict(found)


def _array(column: Any) -> np.ndarray:
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _add(
    period: PeriodSummary,
    block: Any,
    visits: Visits | None,
    features: list[Feature],
    is_struct: dict[Keys, bool],
) -> None:
    rows, ok = _Rows(block, visits), ~_array(block["failed"])
    _add_values(period.versions, block["model_version"], rows, np.ones(len(ok), bool))
    period.rows = Share.pooled([period.rows, Share(rows.whole, rows.squares * rows.repeats(ok | True), 0)])
    rescued: dict[Keys, list[int]] = defaultdict(list)
    texts = block["rescued"]
    indexes = np.flatnonzero(_array(texts.is_valid())).tolist()
    for at, text in zip(indexes, texts.drop_null().to_pylist(), strict=True):
        for keys, kind in _misfits(decode_line(text.encode()), (), is_struct):
            period.misfits[keys][kind] += rows.weights[at]
            rescued[keys].append(at)
    if not ok.all():
        _add_failed(period, block.filter(~ok), features)
        block = block.filter(ok)
        rows = _Rows(block, visits)
    if not len(block):
        return
    period.succeeded += len(block)
    calls = block.select(["weight", "row", "latency", *["visitor"] * bool(visits)])
    calls = calls if rows.call is None else calls.filter(~rows.follows)
    _add_numbers(period.latency, _array(calls["latency"]), _Rows(calls, visits))
    for at, (feature, seen) in enumerate(zip(features, period.features, strict=True)):
        column = _column(block, at, feature)
        present = _array(column.is_valid()) if column.null_count else np.ones(len(block), bool)
        seen.filled += rows.calls(present)
        if feature.form != "id":
            _add_numbers(seen, _array(column).astype(np.float64, copy=False), rows)
        if feature.form == "text":
            _add_values(seen, block[f"f{at}"], rows, present)
        null = ~present
        if misfit := [
            n for end in range(len(feature.keys)) for n in rescued.get(feature.keys[: end + 1], ())
        ]:
            is_misfit = np.zeros(len(ok), bool)
            is_misfit[misfit] = True
            null &= ~is_misfit[ok]
        seen.nulls.append(
            Share(rows.whole, rows.squares * rows.repeats(null), float(rows.weights[null].sum()))
        )


def _add_failed(period: PeriodSummary, block: Any, features: list[Feature]) -> None:
    rows = _Rows(block, None)
    _add_values(period.statuses, block["status"], rows, np.ones(len(block), bool))
    for at, (feature, seen) in enumerate(zip(features, period.features, strict=True)):
        if (column := _column(block, at, feature)).null_count:
            seen.null_in_failed += float(rows.weights[_array(column.is_null())].sum())


def _column(block: Any, at: int, feature: Feature) -> Any:
    """Return a feature's numbers, which for text are its lengths."""
    return block[f"{'n' if feature.form == 'text' else 'f'}{at}"]


def _add_numbers(seen: FeatureSummary, values: Floats, rows: _Rows) -> None:
    if (present := np.isfinite(values)).any():
        finite = values if present.all() else values[present]
        seen.numbers.append(Sketch.of(finite, *rows.kept(present, values)))
        if len(seen.numbers) > _MAX_PIECES:
            seen.numbers = [Sketch.pooled(seen.numbers).thinned()]
        if len(seen.ends) < 2:
            seen.ends |= {finite.min(), finite.max()}


def _add_values(seen: FeatureSummary, column: Any, rows: _Rows, present: np.ndarray) -> None:
    """Add a block's mix of values. Rows that are `present` but null here count among the others."""
    encoded = pc.dictionary_encode(column)
    count = len(encoded.dictionary)
    codes = _array(encoded.indices.fill_null(count)).astype(np.int64)
    weights, squares = rows.kept(present, codes)
    sums = np.bincount(codes, rows.weights, count + 1)[:count]
    once = codes if rows.call is None else np.unique(rows.call * (count + 1) + codes) % (count + 1)
    top = np.argpartition(-sums, _MAX_VALUES)[:_MAX_VALUES] if count > _MAX_VALUES else np.arange(count)
    values = encoded.dictionary.take(top).to_pylist()
    seen.values.append(Mix(float(weights.sum()), squares, dict(zip(values, sums[top].tolist(), strict=True))))
    seen.calls.update(dict(zip(values, np.bincount(once)[top].tolist(), strict=True)))


def _misfits(members: dict[str, Any], above: Keys, is_struct: dict[Keys, bool]) -> Iterator[tuple[Keys, str]]:
    """Yield each rescued value's path and type. A key with no column may be private: its parent is named."""
    has_strays = False
    for key, value in members.items():
        keys = (*above, key)
        if value is None or (keys not in is_struct and value in ([], {})):
            continue
        if keys not in is_struct:
            has_strays = True
        elif is_struct[keys] and type(value) is dict:
            yield from _misfits(value, keys, is_struct)
        else:
            yield keys, _TYPES.get(type(value), "a number")
    if has_strays and above:
        yield above, "an object"


@dataclass
class Profile:
    """A feature's summaries, one for each period. Ids, clocks and rare features have only `nulls`."""

    feature: Feature
    role: Role
    calls: int  # that had a value
    nulls: list[Share]
    numbers: list[Sketch]
    mixes: list[Mix]
    is_constant: bool = False
    steps: dict[int, float] = field(default_factory=dict)  # of a clock: each period's distance from the last
    has_training: bool = False  # each list ends with one more item, for the training data


def latency_of(scanned: list[PeriodSummary]) -> list[Sketch]:
    """Return the distribution of latency in each period."""
    return [Sketch.pooled(one.latency.numbers).thinned() for one in scanned]


def profiles_of(features: list[Feature], scanned: list[PeriodSummary]) -> list[Profile]:
    return [profile_of(one, [period.features[at] for period in scanned]) for at, one in enumerate(features)]


def profile_of(feature: Feature, seen: list[FeatureSummary]) -> Profile:
    """Return a feature's role, and the summaries that suit it."""
    nulls = [Share.pooled(one.nulls) for one in seen]
    bare = Profile(feature, "id", sum(one.filled for one in seen), nulls, [], [])
    if feature.form == "id":
        return bare
    numbers = [Sketch.pooled(one.numbers).thinned() for one in seen]
    everything = Sketch.pooled(numbers)
    if (everything.n < MIN_CALLS and bare.calls < MIN_CALLS) or not everything.whole:
        return replace(bare, role="few")
    if feature.form == "number":
        if _are_serial_numbers(everything):
            return bare
        filled = [one for one in numbers if one.whole]
        if _is_calendar(feature, [len(np.unique(one.values)) for one in filled]):
            return replace(bare, role="clock")
        if _always_moves(steps := _steps(numbers, measures.ks_distance)):
            return replace(bare, role="clock", steps=steps)
        role: Role = "text" if feature.is_prose else "number"
        is_constant = len({end for one in seen for end in one.ends}) == 1
        return replace(bare, role=role, numbers=numbers, is_constant=is_constant)
    mixes = [Mix.pooled(one.values) for one in seen]
    if _is_calendar(feature, [len(one.weights) for one in mixes if one.whole]):
        return replace(bare, role="clock")
    whole, calls = Mix.pooled(mixes), sum((one.calls for one in seen), Counter[str]())
    named = [value for value, count in calls.most_common(_MAX_CATEGORIES) if may_show(value, count)]
    # Categories that turn into ids or junk are a change, though the column as a whole then looks like ids.
    first = next((mix for mix in mixes if mix.n >= MIN_CALLS), whole)
    if whole.only(named).others.value <= 0.5 or first.only(named).others.value <= 0.1:
        mixes = [mix.only(named) for mix in mixes]
        if _always_moves(steps := _steps(mixes, measures.total_variation)):
            return replace(bare, role="clock", steps=steps)
        is_constant = len(named) == 1 and whole.only(named).others.value < 1e-9
        return replace(bare, role="category", mixes=mixes, is_constant=is_constant)
    if sum(" " in value for value in calls) > len(calls) / 2 or everything.quantile(0.9) > MAX_VALUE_LENGTH:
        length = replace(feature, aspect="length", plain_sql=f"length({feature.plain_sql})")
        return replace(bare, feature=length, role="text", numbers=numbers)
    return bare if bare.calls >= 5 * MIN_CALLS else replace(bare, role="few")


def may_show(value: str, calls: int) -> bool:
    """Return whether a report may name a text value that this many calls had."""
    return calls >= MIN_CALLS and len(value.split()) <= _MAX_WORDS and not is_personal(value)


def _are_serial_numbers(numbers: Sketch) -> bool:
    """Return whether the numbers are whole and huge, like account numbers, or look like Unix times."""
    low, high = numbers.quantiles([0.05, 0.95])
    is_time = any(1.2e9 * unit < low and high < 2.5e9 * unit for unit in (1, 1e3, 1e6, 1e9))
    return bool(is_time or (low >= 1e8 and (numbers.values == np.trunc(numbers.values)).all() and high > 1e9))


def _is_calendar(feature: Feature, values: list[int]) -> bool:
    """Return whether the feature is the call's month or the like, given each period's number of values."""
    name = snake_case(feature.column.rpartition(".")[2])
    return bool(_CALENDAR.fullmatch(name)) and 2 * values.count(1) >= len(values)


def _steps(series: list[S], distance: Callable[[S, S], float]) -> dict[int, float]:
    """Return the distance of each period that has values from the last one that had."""
    filled = [at for at, one in enumerate(series) if one.whole]
    return {at: distance(series[before], series[at]) for before, at in pairwise(filled)}


def _always_moves(steps: dict[int, float]) -> bool:
    """Return whether nearly every period has new values, or each did at first, as with a date."""
    moves = sum(step > _ALL_NEW for step in steps.values())
    return (len(steps) >= 3 and moves > 0.75 * len(steps)) or moved_at_first(steps)


def moved_at_first(steps: dict[int, float]) -> bool:
    """Return whether each of the first seven steps from one period to the next brought only new values."""
    return sum(step > _ALL_NEW for step in list(steps.values())[:_CLOCK_STEPS]) == _CLOCK_STEPS
