"""Compares a candidate with the current model: chooses calls, gets the answers, measures and decides."""

from dataclasses import dataclass, field, replace

import numpy as np

from inferlog.pipeline.compare.calls import WARNING, Calls
from inferlog.pipeline.compare.chats import Figures, form_figures, usage_figures
from inferlog.pipeline.compare.doubts import changed_forms, changed_outputs, doubts_of_labels
from inferlog.pipeline.compare.estimates import SEGMENTS_ALPHA, Difference, mean
from inferlog.pipeline.compare.failures import Failures, find_failures
from inferlog.pipeline.compare.fairness import leave_out_trained, warn_of_sets
from inferlog.pipeline.compare.judging import paired_metrics, paired_on
from inferlog.pipeline.compare.matching import comparable_outputs, varies
from inferlog.pipeline.compare.options import Options
from inferlog.pipeline.compare.outputs import SIDES, Output, columns_of, sketch_of
from inferlog.pipeline.compare.pairs import Logged, Pairs, has_labels
from inferlog.pipeline.compare.segments import (
    SHOWN,
    Segment,
    dividing_columns,
    label_column,
    lost_classes,
    worst_segments,
)
from inferlog.pipeline.compare.sources import Answered, BatchJob, Servers
from inferlog.pipeline.compare.verdict import DECIDING, TIEBREAK, Evidence, Verdict, name_of
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation.metrics import metric_names
from inferlog.pipeline.evaluation.rule import Rule, find_rule
from inferlog.pipeline.observe.counts import listed
from inferlog.pipeline.query.fields import field_at, find_field
from inferlog.pipeline.query.labels import NoLabels, NoLabelsYet, Note, has_stored_labels
from inferlog.pipeline.query.selection import SelectedRows, Selection
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.report.summaries import Sketch
from inferlog.pipeline.store.store import StorageSettings
from inferlog.schemas.errors import DataError

_WITHOUT_LABELS = "--no-labels compares the models without labels."


@dataclass
class Comparison:
    """The result. The tables of `pairs` can be read for as long as the workspace is open."""

    model: str
    tolerance: float
    times: tuple[int, int]  # of the first call and the last
    left_out: dict[str, int]
    notes: list[str]
    pairs: Pairs
    failures: Failures
    rows: int = 0
    labelled: int = 0  # rows that the metrics are of
    has_labels: bool = False
    agreement: float | None = None
    self_agreement: float | None = None  # of the current model's new answers with its logged ones
    metrics: dict[str, Difference] = field(default_factory=dict)
    deciding: list[str] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    durations: dict[str, dict[str, Sketch]] = field(default_factory=dict)  # latency and first_token, by side
    llm: Figures = field(default_factory=dict)
    verdict: Verdict = "unknown"
    sentence: str = ""

    @property
    def outputs(self) -> list[Output]:
        """The outputs that the verdict is about, and then the others."""
        return [*self.pairs.outputs, *self.pairs.others]


def compare(
    workspace: Workspace,
    selection: Selection,
    source: Servers | BatchJob,
    options: Options,
    storage: StorageSettings,
) -> Comparison:
    """Return the comparison. All that can be checked is checked before a request is sent."""
    notes: list[str] = []
    every = Selection(selection.model, selection.times).run(workspace)
    selected, is_chat = _select(every, selection, options, notes.append)
    calls, has_outputs = Calls(selected, every.view, notes), "outputs" in selected.schema.names
    if not (has_outputs or (isinstance(source, Servers) and source.against)):
        raise SetupError(f"the logs of {selection.model!r} have no outputs, so it takes --against to compare")
    for name in (*filter(None, [options.hints.output]), *options.ignored) if has_outputs else ():
        find_field(selected.schema, name, ("outputs",))
    is_labelled = has_labels(calls.rows)
    logged = Logged(is_chat, _logged_rule(calls.rows, options) if is_labelled and has_outputs else None)
    options.check(logged.rule, is_labelled, is_chat)
    if options.trained_on:
        leave_out_trained(calls, list(options.trained_on), storage)
    # A chat's version is the model that its request asks for.
    source.choose(calls, replace(options, keeps_versions=options.keeps_versions or is_chat))
    if not options.trained_on:
        warn_of_sets(calls, storage)
    for warning in (note for note in notes if note.startswith(WARNING)):
        workspace.tables.warn(warning)
    return _measured(calls, source.answer(calls, options), options, logged)


def _select(
    every: SelectedRows, selection: Selection, options: Options, note: Note
) -> tuple[SelectedRows, bool]:
    """Return the selected rows, with labels if there are any that apply, and whether they are chats."""
    workspace, model, labels = every.workspace, selection.model, selection.labels
    (share,) = workspace.row(f"SELECT avg((messages NOTNULL)::INTEGER) FROM {every.view}")
    is_chat = (share or 0) > 0.5 and not options.hints.output
    if labels and (labels.is_explicit or has_stored_labels(workspace, model)):
        try:
            rows = selection.run(workspace, note)
        except NoLabelsYet:
            if labels.is_explicit:
                raise
            note("None of these calls has a label yet.")
        except NoLabels as error:
            if not workspace.row(f"FROM {every.view} LIMIT 1"):
                raise
            raise DataError(f"{str(error).rstrip('.')}. {_WITHOUT_LABELS}") from None
        else:
            if is_chat:
                note("Labels rate only the logged answers. If they are right answers, give --output content.")
                view = workspace.create_view("chats", f"SELECT * EXCLUDE (label) FROM {rows.view}")
                rows = replace(rows, view=view, join=None)
            return rows, is_chat
    return replace(selection, labels=None).run(workspace), is_chat


def _logged_rule(rows: SelectedRows, options: Options) -> Rule:
    """Return the rule for the logged answers, from all selected calls, which tell more than a sample does."""
    hints, outputs = options.hints, comparable_outputs(rows.schema, options.ignored)
    if len(outputs) > 1:
        outputs = [one for one in outputs if varies(rows, one.sql)]
    if not hints.output and len(outputs) == 1 and len(outputs[0].names) == 2:
        hints = replace(hints, output=str(outputs[0]))
    try:
        rule = find_rule(rows, hints)
    except (DataError, SetupError) as error:
        raise SetupError(f"{str(error).rstrip('.')}. {_WITHOUT_LABELS}") from None
    if rule.threshold is not None and hints.threshold is None and len(outputs) > 1:
        (lowest,) = rows.workspace.row(f"SELECT min({rule.output.number}) FROM {rows.view}")
        if (lowest or 0) >= rule.threshold:
            raise SetupError(
                f"{rule.output} is never below 0.5, so it may be the confidence in the predicted class. "
                "Name that class's output with --output, or give --threshold"
            )
    return rule


def _measured(calls: Calls, answered: Answered, options: Options, logged: Logged) -> Comparison:
    workspace, pairs = calls.workspace, Pairs(calls, answered.sides, options, logged)
    times = workspace.row(f"SELECT epoch_ms(min(time)), epoch_ms(max(time)) FROM {pairs.table}")
    failures = find_failures(calls, pairs, answered)
    made = Comparison(
        calls.selected.model, options.tolerance, times, calls.left_out, calls.notes, pairs, failures
    )
    made.rows, made.agreement, is_identical = workspace.row(f"""
        SELECT count(*), weighted_avg(if(failure IS NULL, agrees::INTEGER, NULL), weight),
               coalesce(bool_and(is_equal) FILTER (failure IS NULL), false) FROM {pairs.table}
    """)
    made.has_labels = has_labels(calls.rows)
    caveats, doubts = list[str](), list[str]()
    if made.agreement is not None:
        for output in made.outputs:
            output.measure(workspace, pairs.answered)
        if answered.is_served:
            calls.notes += changed_forms(pairs)
        if pairs.skipped:
            calls.note(f"Not compared: {listed(pairs.skipped, 10)}; --output takes any.")
        for clause, rules_out_better in changed_outputs(pairs, made.agreement, answered.is_served):
            (doubts if rules_out_better else caveats).append(clause)
        doubts += _add_metrics(made, calls, options)
        made.durations, made.llm = _durations(pairs), usage_figures(pairs.sides, pairs.answered)
        if logged.is_chat:
            made.llm |= form_figures(workspace, pairs.outputs, pairs.answered)
        if answered.is_asked_again:
            made.self_agreement = pairs.self_agreement()
        elif len(made.durations.get("latency", ())) == 2:
            calls.note("The current model's latency is the logged one; --against measures both alike.")
    deciding = [made.metrics[name] for name in made.deciding]
    tiebreak = None if options.metrics else made.metrics.get(TIEBREAK)
    figures = deciding, tiebreak, made.segments, made.agreement, is_identical
    made.verdict, made.sentence = Evidence(failures, *figures, made.tolerance, caveats, doubts).verdict()
    return made


def _add_metrics(made: Comparison, calls: Calls, options: Options) -> list[str]:
    """Add the metrics and the worst segments. With no labels, those are where the models agree least.

    Return clauses on why the metrics may not hold.
    """
    workspace, pairs = calls.workspace, made.pairs
    rows = workspace.create_view("labelled", f"FROM {pairs.answered} WHERE is_judged")
    made.labelled = workspace.row(f"SELECT count(*) FROM {rows}")[0] if pairs.rules else 0
    if not made.labelled:
        (agrees,) = columns_of(workspace, f"SELECT all_agree::DOUBLE FROM {pairs.answered} ORDER BY n")
        overall = np.full(len(agrees), made.agreement)
        paired = paired_on(workspace, pairs.answered, {"agreement": (mean(overall), mean(agrees))})
        columns = list(dividing_columns(calls.among(pairs.answered), paired, options.is_ranking))
        made.segments = worst_segments(columns, paired, ["agreement"], options.tolerance, 0)
        return []
    paired, inputs = paired_metrics(pairs.sides, pairs.rules, rows, options.k), calls.among(rows)
    made.metrics = {name: found for name in paired.metrics if (found := paired.difference(name))}
    wanted = options.metrics or DECIDING[pairs.rules[0].task]
    made.deciding = [name for name in wanted if name in made.metrics]
    if lacking := {name for rule in pairs.rules for name in metric_names(rule)} - made.metrics.keys():
        calls.note(
            f"Not compared, as these labels and answers leave it undefined: {', '.join(sorted(lacking))}."
        )
    alpha = SEGMENTS_ALPHA
    if "accuracy" in made.deciding and pairs.rules[0].positive is None:
        alpha /= 2
        made.segments += lost_classes(label_column(inputs, paired), paired, alpha)
    columns = list(dividing_columns(inputs, paired, options.is_ranking))
    made.segments += worst_segments(columns, paired, made.deciding, options.tolerance, alpha)
    del made.segments[SHOWN:]
    undefined = [
        f"one of the models has no {name_of(one)} here" for one in options.metrics if one not in made.metrics
    ]
    return [*undefined, *doubts_of_labels(pairs)]


def _durations(pairs: Pairs) -> dict[str, dict[str, Sketch]]:
    found: dict[str, dict[str, Sketch]] = {}
    for side_name, side in zip(SIDES, pairs.sides, strict=True):
        first_token = field_at(side.schema, ("outputs", "first_token_us")).number
        for name, value in (("latency", "eval_duration_us"), ("first_token", first_token)):
            query = f"""
                SELECT max({value})::DOUBLE AS us, max(weight) FROM {side.view}
                SEMI JOIN {pairs.answered} USING (n) GROUP BY call HAVING us NOTNULL
            """
            if (sketch := sketch_of(side.workspace, query)).whole:
                found.setdefault(name, {})[side_name] = sketch
    return found
