"""Tells from the values whether an output is a class, a score or a number, and so when it is right."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import pyarrow as pa

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.counts import listed
from inferlog.pipeline.query.fields import Field, find_field, members_of
from inferlog.pipeline.query.items import describes_ranking
from inferlog.pipeline.query.labels import OnlyPositives
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.query.sql import LABEL_CLASS, LABEL_NUMBER, class_of, literal, literals, near_twins
from inferlog.pipeline.query.workspace import Workspace
from inferlog.schemas.calls.field_names import names_distance, names_id_or_item, names_score
from inferlog.schemas.calls.ranking import RANK
from inferlog.schemas.errors import DataError

Task = Literal["classes", "scores", "numbers", "ranking"]
SERVED_VERSION = ("outputs", "model_version")  # where a server may name its version, which is no prediction
_MAX_CLASSES = 10_000
# Whole numbers are classes if the labels have few values, or if predictions often equal them exactly.
_FEW, _OFTEN = 20, 0.3


class OddLabels(DataError):
    """Some labels can't be compared with the output. `labels` has them as classes."""

    def __init__(self, message: str, labels: Iterable[str]) -> None:
        super().__init__(message)
        self.labels = list(labels)


class NoProbability(DataError):
    """A score lies outside 0 to 1, so it takes a threshold to tell which class it means."""


@dataclass(frozen=True)
class OutputHints:
    """What the user says about an output. Whatever is not set is inferred from its values and the labels."""

    output: str | None = None
    task: Task | None = None
    positive: str | None = None
    threshold: float | None = None
    classes: tuple[str, ...] = ()  # in the order of a list of scores


@dataclass(frozen=True)
class Rule:
    """How an output is compared with a label, as SQL expressions for the rows that have a label."""

    output: Field
    task: Task
    truth: str  # a class as text, or for the task "numbers" a number
    predicted: str  # likewise, and null where the model gave no usable answer
    positive: str | None = None  # of two classes
    threshold: float | None = None
    scores: str | None = None  # a list, with a score for each of `classes`
    classes: tuple[str, ...] = ()
    are_probabilities: bool = False
    are_whole: bool = False  # so that both hits and distances mean something

    @property
    def correct(self) -> str | None:
        """SQL for whether a row's prediction is right. Numbers and scores that only rank are never right."""
        return None if self.task in ("numbers", "ranking") else f"({self.truth} = {self.predicted})"


@dataclass
class _Values:
    """The distinct values of the labels, or of the predictions, as classes."""

    some: list[str]  # the commonest first
    texts: list[str]  # those that are no numbers
    are_whole: bool
    low: float
    high: float

    def __str__(self) -> str:
        return ", ".join(repr(one[:40]) for one in self.some[:5]) + (", …" if len(self.some) > 5 else "")


def find_rule(rows: SelectedRows, hints: OutputHints) -> Rule:
    """Return the rule for an output of these labelled rows. Raise an error if the labels don't suit it."""
    workspace, output = rows.workspace, output_of(rows.schema, hints)
    scores = _score_lists(rows, output, hints)
    predicted = "NULL::VARCHAR" if scores else output.as_class
    query = (
        f"SELECT {LABEL_CLASS} AS truth, {predicted} AS predicted FROM {rows.view} WHERE label IS NOT NULL"
    )
    pairs = workspace.create_table("pairs", query)
    try:
        labels, answers = _values(workspace, pairs, "truth"), _values(workspace, pairs, "predicted")
        (hit_rate,) = workspace.row(f"SELECT avg((truth = predicted)::INTEGER) FROM {pairs}")
    finally:
        workspace.db.execute(f"DROP TABLE {pairs}")
    if nested := [text for text in labels.texts if text[:1] in ("[", "{")]:
        raise OddLabels(
            "some labels are lists or objects. --label-field takes one member of an object; "
            "a list is dealt out to a batch's rows only if the call was split into them",
            nested,
        )
    # One class may be all that has been labelled of a model that has many, and then nothing is amiss.
    has_many_classes = len(scores[1]) > 2 if scores else answers.are_whole and len(answers.some) > 2
    is_binary = hints.task != "numbers" and (not has_many_classes or hints.threshold is not None)
    if is_binary and rows.join and rows.join.has_only_positives():
        raise OnlyPositives(rows.join.counts.unlabelled)
    if hints.task == "ranking":
        rule = _for_ranking(rows, output, scores, labels, answers)
    elif scores:
        rule = _for_score_lists(rows, output, *scores, labels)
    else:
        rule = _for_one_value(output, labels, answers, hit_rate, hints)
    unused = {
        "--task": hints.task not in (None, rule.task),
        "--positive": hints.positive is not None and rule.positive is None,
        "--threshold": hints.threshold is not None and rule.threshold is None,
        "--classes": bool(hints.classes) and not scores,
    }
    if rule.task == "scores" and scores and len(rule.classes) == 2:
        rule, unused["--positive"], unused["--threshold"] = _as_binary(rule, hints), False, False
    for flag, is_unused in unused.items():
        if is_unused:
            raise SetupError(f"{flag} does nothing for {output}, which is read as {rule.task}")
    return rule


def predictions_of(schema: Any) -> list[Field]:
    """Return the outputs that could be judged. Of a ranker's, these are its scores if it has any."""
    outputs = [one for one in members_of(schema, ("outputs",)) if one.keys != SERVED_VERSION]
    asked = {one.keys[-1] for one in members_of(schema, ("request",))}
    if not (ranks := [one for one in outputs if one.keys[-1] == RANK]):
        # An id that the request has too is only repeated.
        ids = set(filter(names_id_or_item, asked))
        return [one for one in outputs if one.keys[-1] not in ids] or outputs
    scores = [one for one in outputs if names_score(one.keys[-1])]
    return (
        scores or [one for one in outputs if not (describes_ranking(one) or one.keys[-1] in asked)] or ranks
    )


def output_of(schema: Any, hints: OutputHints) -> Field:
    """Return the output that the hints name, or the only one that could be judged."""
    if hints.output:
        return find_field(schema, hints.output, ("outputs",))
    found = predictions_of(schema)
    if hints.task == "ranking":
        found = [one for one in found if one.holds_numbers] or found
    if len(found) != 1:
        raise SetupError(f"give --output; the calls have {listed(map(str, found), 30) or 'no outputs'}")
    return found[0]


def _values(workspace: Workspace, pairs: str, column: str) -> _Values:
    commonest = f"GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT {_MAX_CLASSES + 1}"
    some, texts = (
        [value for (value,) in workspace.rows(f"SELECT {column} FROM {pairs} WHERE {condition} {commonest}")]
        for condition in (f"{column} NOTNULL", f"{column} NOTNULL AND number_of({column}) IS NULL")
    )
    numbers = f"SELECT number_of({column}) AS x FROM {pairs}"
    whole, low, high = workspace.row(f"SELECT bool_and(x = trunc(x)), min(x), max(x) FROM ({numbers})")
    return _Values(some, texts, whole is not False, low or 0, high or 0)


def _for_one_value(
    output: Field, labels: _Values, answers: _Values, hit_rate: float, hints: OutputHints
) -> Rule:
    if not answers.some:
        raise DataError(f"{output} is null in every row that has a label")
    both = f"the labels are {labels}, and {output} is {answers}"
    task = hints.task or ("scores" if hints.threshold is not None else _guess_task(labels, answers, hit_rate))
    whole = labels.are_whole and answers.are_whole and not labels.texts and not answers.texts
    if task == "numbers":
        if labels.texts:
            raise OddLabels(f"the label {labels.texts[0][:40]!r} is no number: {both}", labels.texts)
        in_unit = 0 <= answers.low <= answers.high <= 1
        if not hints.task and in_unit and labels.are_whole and labels.high > 1:
            advice = "If that is a confidence, name another --output; else --task numbers"
            raise OddLabels(f"{both}. {advice}", set(labels.some) - {"0", "1"})
        return Rule(output, task, LABEL_NUMBER, output.number, are_whole=whole)
    if task == "scores":
        return _for_score(output, labels, answers, hints, both)
    classes = {*labels.some, *answers.some}
    # A model that always says 0 where the few labels all say 1 is wrong, and not misread.
    if set(labels.some).isdisjoint(answers.some) and classes != {"0", "1"}:
        advice = ". If these are amounts, give --task numbers" if whole else ""
        raise DataError(f"the labels share no class with the predictions: {both}{advice}")
    if not hints.task:
        _check_spelling(labels, answers, both)
    positive = _positive(classes, hints) if len(classes) <= 2 or hints.positive is not None else None
    return Rule(output, task, LABEL_CLASS, output.as_class, positive, are_whole=whole and len(classes) > 2)


def _for_ranking(
    rows: SelectedRows,
    output: Field,
    scores: tuple[str, tuple[str, ...]] | None,
    labels: _Values,
    answers: _Values,
) -> Rule:
    """Return the rule for an output that orders each call's rows. Its class says if a row is relevant."""
    if labels.texts:
        raise OddLabels(
            f"the label {labels.texts[0][:40]!r} is no number, and a ranking's labels are gains", labels.texts
        )
    if labels.low > 0 and rows.join and rows.join.counts.unlabelled and not rows.join.counts.filled:
        raise OnlyPositives(rows.join.counts.unlabelled)
    if scores and len(scores[1]) == 2 and output.depth:
        score = f"({scores[0]})[2] - ({scores[0]})[1]"
    elif scores or answers.texts or not answers.some:
        raise DataError(
            f"{output} is not one number for each row, so it can't order them; name another --output"
        )
    else:
        name = output.keys[-1].lower()
        score = f"-{output.number}" if name == RANK or names_distance(name) else output.number
    score = f"({score})"
    truth = f"({LABEL_NUMBER} > 0)::INTEGER::VARCHAR"
    return Rule(output, "ranking", truth, score, scores=f"[{score}]", classes=("1",))


def _check_spelling(labels: _Values, answers: _Values, both: str) -> None:
    """Refuse labels that look mistyped, since no prediction can equal them and the model would be blamed."""
    anyway = "Correct such labels, or give --task classes to count them as classes of their own"
    if labels.texts and not answers.texts:
        raise OddLabels(f"the label {labels.texts[0][:40]!r} is no number: {both}. {anyway}", labels.texts)
    if twins := near_twins(set(labels.texts) - set(answers.texts), answers.texts):
        raise OddLabels(
            f"the label {twins[0][:40]!r} differs from the prediction {twins[1][:40]!r} "
            f"only by case or outer spaces. {anyway}",
            set(labels.texts) - set(answers.texts),
        )


def _guess_task(labels: _Values, answers: _Values, hit_rate: float) -> Task:
    if not answers.are_whole or (answers.texts and not labels.are_whole):
        are_classes = labels.are_whole and (len(labels.some) - len(labels.texts) <= 2)
        return "scores" if are_classes else "numbers"
    if labels.texts or answers.texts:
        return "classes"
    if not labels.are_whole:
        return "numbers"
    if len(labels.some) <= 2 and len(answers.some) > _FEW:
        return "scores"
    return "classes" if len(labels.some) <= _FEW or hit_rate >= _OFTEN else "numbers"


def _positive(classes: set[str], hints: OutputHints) -> str | None:
    if hints.positive is None:
        return "1" if classes <= {"0", "1"} or classes <= {"-1", "1"} else None
    if (positive := class_of(hints.positive)) not in classes:
        known = ", ".join(repr(one[:40]) for one in sorted(classes)[:10])
        raise SetupError(f"--positive {hints.positive} is none of the classes {known}")
    return positive


def _for_score(output: Field, labels: _Values, answers: _Values, hints: OutputHints, both: str) -> Rule:
    """Return the rule for an output that is one score, that of the positive class."""
    positive = _positive(set(labels.some), hints)
    if positive is None and not {"0", "1"}.isdisjoint(labels.some):
        odd = [label for label in labels.some if label not in ("0", "1")]
        advice = "Correct such labels, or give --positive 1 to count them as negative"
        raise OddLabels(f"the label {odd[0][:40]!r} is neither 0 nor 1: {both}. {advice}", odd)
    if positive is None:
        raise DataError(
            f"the labels share no class with the predictions: {both}. "
            "If that is the score of one class, name the class with --positive"
        )
    are_probabilities = 0 <= answers.low <= answers.high <= 1
    if hints.threshold is None and not are_probabilities:
        raise NoProbability(f"{both}, which is no probability. Give --threshold, or --task numbers")
    threshold = 0.5 if hints.threshold is None else hints.threshold
    return _thresholded(output, output.number, positive, threshold, are_probabilities)


def _thresholded(output: Field, score: str, positive: str, threshold: float, probable: bool) -> Rule:
    yes, no = literal(positive), literal(f"not {positive}")
    truth = f"CASE WHEN {LABEL_CLASS} = {yes} THEN {yes} WHEN label IS NOT NULL THEN {no} END"
    predicted = f"CASE {score} >= '{threshold!r}'::DOUBLE WHEN true THEN {yes} WHEN false THEN {no} END"
    return Rule(output, "scores", truth, predicted, positive, threshold, f"[{score}]", (positive,), probable)


def _score_lists(rows: SelectedRows, output: Field, hints: OutputHints) -> tuple[str, tuple[str, ...]] | None:
    """Return SQL for a score per class, and the classes, if the output is a list or an object of scores."""
    if pa.types.is_struct(output.type):
        members = members_of(rows.schema, output.names)
        if hints.classes or len(members) < 2 or not all(field.holds_numbers for field in members):
            raise SetupError(f"{output} is an object; name a member, such as {members[0]}")
        names = tuple(class_of(field.keys[-1]) or "" for field in members)
        return f"[{', '.join(field.number for field in members)}]", names
    if pa.types.is_struct(output.item):
        raise SetupError(f"{output} is a list of objects, which can't be compared with a label")
    if not output.depth:
        return None
    length = f"len({output.items})"
    low, high = rows.workspace.row(
        f"SELECT min({length}), max({length}) FROM {rows.view} WHERE label NOTNULL"
    )
    if (high or 0) <= 1:
        return None
    if low != high or not output.holds_numbers:
        raise DataError(f"{output} is neither one value nor a list of scores of one length")
    names = tuple(class_of(name) or "" for name in hints.classes) or tuple(map(str, range(high)))
    if len(set(names)) != len(names) or len(names) != high:
        raise SetupError(f"{output} has {high} scores, so --classes needs {high} different names")
    return f"{output.items}::DOUBLE[]", names


def _for_score_lists(
    rows: SelectedRows, output: Field, scores: str, classes: tuple[str, ...], labels: _Values
) -> Rule:
    if unknown := [label for label in labels.some if label not in classes]:
        which = f"the label {unknown[0][:40]!r} is none of the classes"
        raise OddLabels(
            f"{'the labels share no class with the predictions' if unknown == labels.some else which}: "
            f"the labels are {labels}, and {output} has scores for {listed(map(repr, classes), 10)}"
            + (". --classes names them in the order of the scores" if output.depth else ""),
            unknown,
        )
    whole = f"CASE WHEN list_count({scores}) = {len(classes)} THEN {scores} END"
    probable = (
        f"list_min({whole}) >= 0 AND abs(list_sum({whole}) - 1) < {0.005 * len(classes) ** 0.5 + 0.005}"
    )
    (are_probabilities,) = rows.workspace.row(
        f"SELECT bool_and({probable}) FROM {rows.view} WHERE label NOTNULL"
    )
    if are_probabilities is None:
        raise DataError(f"{output} lacks a score in every row that has a label")
    predicted = f"({literals(classes)})[list_position({whole}, list_max({whole}))]"
    return Rule(output, "scores", LABEL_CLASS, predicted, None, None, whole, classes, are_probabilities)


def _as_binary(rule: Rule, hints: OutputHints) -> Rule:
    """Return a rule for two scores as a rule for one: the positive class's, or its lead over the other."""
    positive = _positive(set(rule.classes), hints) or rule.classes[1]
    own, other = (f"({rule.scores})[{1 + (rule.classes.index(positive) ^ flip)}]" for flip in (0, 1))
    if hints.threshold is not None:
        score = own if rule.are_probabilities else f"({own} - {other})"
        return _thresholded(rule.output, score, positive, hints.threshold, rule.are_probabilities)
    score = own if rule.are_probabilities else f"{own} - {other}"
    return replace(rule, positive=positive, scores=f"[{score}]", classes=(positive,))
