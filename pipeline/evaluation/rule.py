"""What kind of answer an output is, and so when it is right."""

from dataclasses import dataclass, replace
from typing import Literal

import pyarrow as pa

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation.join import Joined, one_row
from inferlog.pipeline.query.fields import Field, fields_of, find_field
from inferlog.pipeline.query.tables import Tables, literal
from inferlog.pipeline.query.values import class_of, near_twins
from inferlog.schemas.errors import DataError

Task = Literal["classes", "scores", "numbers"]
LABEL_CLASS = "class_of(scalar_of(label))"
LABEL_NUMBER = "number_of(scalar_of(label))"
_MAX_CLASSES = 10_000
# Whole numbers are classes if there are few, or if they often meet exactly.
_FEW, _OFTEN = 20, 0.3


@dataclass(frozen=True)
class Reading:
    """What a user can say about an output. All else follows from the values."""

    output: str | None = None
    task: Task | None = None
    positive: str | None = None
    threshold: float | None = None
    classes: tuple[str, ...] = ()  # in the order of a list of scores


@dataclass(frozen=True)
class Rule:
    """Its SQL is for the rows of a join that have a label. `predicted` is null where there is no answer."""

    output: Field
    task: Task
    truth: str  # a class as text, or for the task "numbers" a number
    predicted: str  # likewise
    positive: str | None = None  # of two classes
    threshold: float | None = None
    scores: str | None = None  # a list, with a score for each of `classes`
    classes: tuple[str, ...] = ()
    are_probabilities: bool = False
    are_whole: bool = False  # so that both hits and distances mean something

    @property
    def correct(self) -> str | None:
        """SQL for whether a row's prediction is right. Numbers are never right, only near."""
        return None if self.task == "numbers" else f"({self.truth} = {self.predicted})"


@dataclass
class _Values:
    """What a column holds, as classes."""

    some: list[str]  # the commonest first
    texts: list[str]  # those that are no numbers
    are_whole: bool
    low: float
    high: float

    def __str__(self) -> str:
        return ", ".join(repr(one[:40]) for one in self.some[:5]) + (", …" if len(self.some) > 5 else "")


def find_rule(tables: Tables, joined: Joined, reading: Reading) -> Rule:
    output = _output(joined, reading.output)
    scores = _score_lists(tables, joined, output, reading)
    predicted = "NULL::VARCHAR" if scores else output.as_class
    tables.db.execute(f"""
        CREATE OR REPLACE TEMP TABLE pairs AS
        SELECT {LABEL_CLASS} AS truth, {predicted} AS predicted FROM {joined.view} WHERE label IS NOT NULL
    """)
    try:
        labels = _values(tables, "truth")
        if any(text[:1] in ("[", "{") for text in labels.texts):
            raise DataError(
                "some labels are lists or objects. --label-field takes one member of an object; "
                "a list is dealt out to a batch's rows only if the call gave its batch_size"
            )
        rule = _for_score_lists(tables, joined, output, *scores, labels) if scores else None
        rule = rule or _for_one_value(tables, output, labels, reading)
    finally:
        tables.db.execute("DROP TABLE pairs")
    unused = {
        "--task": reading.task not in (None, rule.task),
        "--positive": reading.positive is not None and rule.positive is None,
        "--threshold": reading.threshold is not None and rule.threshold is None,
        "--classes": bool(reading.classes) and not scores,
    }
    if scores and len(rule.classes) == 2:
        rule, unused["--positive"], unused["--threshold"] = _as_binary(rule, reading), False, False
    for flag in (flag for flag, is_unused in unused.items() if is_unused):
        raise SetupError(f"{flag} does nothing for {output}, which is read as {rule.task}")
    return rule


def _output(joined: Joined, name: str | None) -> Field:
    schema = joined.calls.schema
    if name:
        return find_field(schema, name, ("outputs",))
    found = [field for field in fields_of(schema) if field.names[:-1] == ("outputs",)]
    if len(found) != 1:
        raise SetupError(f"give --output; the calls have {', '.join(map(str, found[:30])) or 'no outputs'}")
    return found[0]


def _values(tables: Tables, column: str) -> _Values:
    counted = f"SELECT {column} FROM pairs WHERE {column} IS NOT NULL %s GROUP BY 1 ORDER BY count(*) DESC, 1"
    some, texts = (
        [value for (value,) in tables.db.execute(f"{counted % only} LIMIT {_MAX_CLASSES + 1}").fetchall()]
        for only in ("", f"AND number_of({column}) IS NULL")
    )
    numbers = f"SELECT number_of({column}) AS x FROM pairs"
    whole, low, high = one_row(tables, f"SELECT bool_and(x = trunc(x)), min(x), max(x) FROM ({numbers})")
    return _Values(some, texts, whole is not False, low or 0, high or 0)


def _for_one_value(tables: Tables, output: Field, labels: _Values, reading: Reading) -> Rule:
    answers = _values(tables, "predicted")
    if not answers.some:
        raise DataError(f"{output} is null in every row that has a label")
    sides = f"the labels are {labels}, and {output} is {answers}"
    task = reading.task or ("scores" if reading.threshold is not None else _guess(tables, labels, answers))
    whole = labels.are_whole and answers.are_whole and not labels.texts and not answers.texts
    if task == "numbers":
        if labels.texts:
            raise DataError(f"the label {labels.texts[0][:40]!r} is no number: {sides}")
        in_unit = 0 <= answers.low <= answers.high <= 1
        if not reading.task and in_unit and labels.are_whole and labels.high > 1:
            raise DataError(f"{sides}. If that is a confidence, name another --output; else --task numbers")
        return Rule(output, task, LABEL_NUMBER, output.number, are_whole=whole)
    if task == "scores":
        return _for_score(output, labels, answers, reading, sides)
    classes = {*labels.some, *answers.some}
    # A model that always says 0 where the few labels all say 1 is wrong, and not misread.
    if set(labels.some).isdisjoint(answers.some) and classes != {"0", "1"}:
        advice = ". If these are amounts, give --task numbers" if whole else ""
        raise DataError(f"the labels share no class with the predictions: {sides}{advice}")
    if not reading.task:
        _check_spelling(labels, answers, sides)
    positive = _positive(classes, reading) if len(classes) <= 2 or reading.positive is not None else None
    return Rule(output, task, LABEL_CLASS, output.as_class, positive, are_whole=whole and len(classes) > 2)


def _check_spelling(labels: _Values, answers: _Values, sides: str) -> None:
    """A label that no prediction can equal would count against the model."""
    anyway = "Correct such labels, or give --task classes to count them as classes of their own"
    if labels.texts and not answers.texts:
        raise DataError(f"the label {labels.texts[0][:40]!r} is no number: {sides}. {anyway}")
    if twins := near_twins(set(labels.texts) - set(answers.texts), answers.texts):
        raise DataError(
            f"the label {twins[0][:40]!r} differs from the prediction {twins[1][:40]!r} "
            f"only by case or outer spaces. {anyway}"
        )


def _guess(tables: Tables, labels: _Values, answers: _Values) -> Task:
    if not answers.are_whole or (answers.texts and not labels.are_whole):
        are_classes = labels.are_whole and (len(labels.some) - len(labels.texts) <= 2)
        return "scores" if are_classes else "numbers"
    if labels.texts or answers.texts:
        return "classes"
    if not labels.are_whole:
        return "numbers"
    if len(labels.some) <= 2 and len(answers.some) > _FEW:
        return "scores"
    (hits,) = one_row(tables, "SELECT avg((truth = predicted)::INTEGER) FROM pairs")
    return "classes" if len(labels.some) <= _FEW or hits >= _OFTEN else "numbers"


def _positive(classes: set[str], reading: Reading) -> str | None:
    if reading.positive is None:
        return "1" if classes <= {"0", "1"} or classes <= {"-1", "1"} else None
    if (positive := class_of(reading.positive)) not in classes:
        known = ", ".join(repr(one[:40]) for one in sorted(classes)[:10])
        raise SetupError(f"--positive {reading.positive} is none of the classes {known}")
    return positive


def _for_score(output: Field, labels: _Values, answers: _Values, reading: Reading, sides: str) -> Rule:
    """One score, which is that of the positive class."""
    positive = _positive(set(labels.some), reading)
    if positive is None:
        raise DataError(
            f"the labels share no class with the predictions: {sides}. "
            "If that is the score of one class, name the class with --positive"
        )
    are_probabilities = 0 <= answers.low <= answers.high <= 1
    if reading.threshold is None and not are_probabilities:
        raise DataError(f"{sides}, which is no probability. Give --threshold, or --task numbers")
    threshold = 0.5 if reading.threshold is None else reading.threshold
    return _thresholded(output, output.number, positive, threshold, are_probabilities)


def _thresholded(output: Field, score: str, positive: str, threshold: float, probable: bool) -> Rule:
    yes, no = literal(positive), literal(f"not {positive}")
    truth = f"CASE WHEN {LABEL_CLASS} = {yes} THEN {yes} WHEN label IS NOT NULL THEN {no} END"
    predicted = f"CASE {score} >= '{threshold!r}'::DOUBLE WHEN true THEN {yes} WHEN false THEN {no} END"
    return Rule(output, "scores", truth, predicted, positive, threshold, f"[{score}]", (positive,), probable)


def _score_lists(
    tables: Tables, joined: Joined, output: Field, reading: Reading
) -> tuple[str, tuple[str, ...]] | None:
    """SQL for a score per class, and the classes, if the output is a list or an object of scores."""
    if pa.types.is_struct(output.type):
        members = [field for field in fields_of(output.type, output) if field.names[:-1] == output.names]
        if reading.classes or len(members) < 2 or not all(field.holds_numbers for field in members):
            raise SetupError(f"{output} is an object; name a member, such as {members[0]}")
        names = tuple(class_of(field.keys[-1]) or "" for field in members)
        return f"[{', '.join(field.number for field in members)}]", names
    if pa.types.is_struct(output.item):
        raise SetupError(f"{output} is a list of objects, which can't be compared with a label")
    if not output.depth:
        return None
    length = f"len({output.items})"
    low, high = one_row(tables, f"SELECT min({length}), max({length}) FROM {joined.view} WHERE label NOTNULL")
    if (high or 0) <= 1:
        return None
    if low != high or not output.holds_numbers:
        raise DataError(f"{output} is neither one value nor a list of scores of one length")
    names = tuple(class_of(name) or "" for name in reading.classes) or tuple(map(str, range(high)))
    if len(set(names)) != len(names) or len(names) != high:
        raise SetupError(f"{output} has {high} scores, so --classes needs {high} different names")
    return f"{output.items}::DOUBLE[]", names


def _for_score_lists(
    tables: Tables, joined: Joined, output: Field, scores: str, classes: tuple[str, ...], labels: _Values
) -> Rule:
    if strangers := [label for label in labels.some if label not in classes]:
        shown = ", ".join(map(repr, classes[:10])) + (", …" if len(classes) > 10 else "")
        which = f"the label {strangers[0][:40]!r} is none of the classes"
        raise DataError(
            f"{'the labels share no class with the predictions' if strangers == labels.some else which}: "
            f"the labels are {labels}, and {output} has scores for {shown}"
            + (". --classes names them in the order of the scores" if output.depth else "")
        )
    whole = f"CASE WHEN list_count({scores}) = {len(classes)} THEN {scores} END"
    probable = (
        f"list_min({whole}) >= 0 AND abs(list_sum({whole}) - 1) < {0.005 * len(classes) ** 0.5 + 0.005}"
    )
    (are_probabilities,) = one_row(
        tables, f"SELECT bool_and({probable}) FROM {joined.view} WHERE label NOTNULL"
    )
    if are_probabilities is None:
        raise DataError(f"{output} lacks a score in every row that has a label")
    predicted = f"[{', '.join(map(literal, classes))}][list_position({whole}, list_max({whole}))]"
    return Rule(output, "scores", LABEL_CLASS, predicted, None, None, whole, classes, are_probabilities)


def _as_binary(rule: Rule, reading: Reading) -> Rule:
    """Of two scores that add up to 1, one says it all."""
    positive = _positive(set(rule.classes), reading) or rule.classes[1]
    own, other = (f"({rule.scores})[{1 + (rule.classes.index(positive) ^ flip)}]" for flip in (0, 1))
    if reading.threshold is not None:
        score = own if rule.are_probabilities else f"({own} - {other})"
        return _thresholded(rule.output, score, positive, reading.threshold, rule.are_probabilities)
    score = own if rule.are_probabilities else f"{own} - {other}"
    return replace(rule, positive=positive, scores=f"[{score}]", classes=(positive,))
