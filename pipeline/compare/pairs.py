"""Pairs two models' answers row by row: which outputs count, whether they agree, and which calls failed."""

from dataclasses import dataclass, replace

import pyarrow as pa

from inferlog.pipeline.compare.calls import Calls
from inferlog.pipeline.compare.chats import chat_outputs
from inferlog.pipeline.compare.judging import other_lengths, rule_like, wild_values
from inferlog.pipeline.compare.matching import comparable_outputs, counterparts, is_bookkeeping, namesakes
from inferlog.pipeline.compare.options import Options
from inferlog.pipeline.compare.outputs import Output, compare_output
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation.rule import OutputHints, Rule, find_rule, output_of, predictions_of
from inferlog.pipeline.query.fields import Field, members_of
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.schemas.calls.ranking import RANK
from inferlog.schemas.errors import DataError

_NO_OUTPUT, _WILD, _EMPTY_CHAT = "no usable output", "a value far out of range", "an empty answer"
_OTHER_LENGTH = "a list of another length"
# Causes of failure that a network or a busy server can't explain.
SYSTEMATIC_CAUSES = (_NO_OUTPUT, _WILD, _OTHER_LENGTH)


@dataclass(frozen=True)
class Logged:
    """What the logs show of the model, before any server is asked."""

    is_chat: bool
    rule: Rule | None  # None with no labels, or no outputs


def has_labels(rows: SelectedRows, condition: str = "true") -> bool:
    return bool(rows.workspace.row(f"SELECT 1 FROM {rows.view} WHERE label NOTNULL AND {condition} LIMIT 1"))


def _share_with(rows: SelectedRows, output: Field) -> float:
    return float(rows.workspace.row(f"SELECT count({output.sql}) / count(*) FROM {rows.view}")[0])


def _has(rows: SelectedRows, output: Field) -> bool:
    return any(_share_with(rows, theirs) for _, theirs in namesakes([output], rows.schema))


def _is_unique_per_call(rows: SelectedRows, output: Field) -> bool:
    """Return whether an output is a word that differs in nearly every call, as a trace's id is."""
    if output.type != pa.string():
        return False
    figures = f"count(DISTINCT {output.sql}) > greatest(0.9 * count(DISTINCT call), 20)"
    return bool(
        rows.workspace.row(f"SELECT {figures} AND NOT bool_or(' ' IN {output.sql}) FROM {rows.view}")[0]
    )


class Pairs:
    """The calls with the answers of the current model and of the candidate, which `sides` has in that order.

    `table` has each row's `n`, `call`, `unit`, `weight`, `id`, `row`, `time` and `label`, and also:

    - `agrees` and `is_equal`, which hold for all of `outputs`;
    - `is_judged`, whether it has a label and a prediction of the current model;
    - `failure`, why the candidate failed its call, and `only_candidate`, whether it alone had an answer.

    `answered` is a view of the rows whose call the candidate did not fail.
    """

    def __init__(self, calls: Calls, sides: list[SelectedRows], options: Options, logged: Logged) -> None:
        self._calls, self.sides, self._options, self._logged = calls, list(sides), options, logged
        self.others: list[Output] = []  # beside the one that is judged or named
        self.lacking: list[str] = []  # the current model's outputs that the candidate doesn't have
        self.skipped: list[str] = []  # those that are named like an id or a time
        self.fields: list[tuple[Field, Field]] = []  # of `outputs`, in each model's answers
        self.rules: list[Rule] = []  # one for each side, where there are labels
        self.outputs = chat_outputs(sides) if logged.is_chat else self._outputs()
        self.table = self._create_table()
        columns = "n, call, unit, weight, is_judged, label NOTNULL AS has_label, agrees AS all_agree"
        self.answered = calls.workspace.create_view(
            "answered", f"SELECT {columns} FROM {self.table} WHERE failure IS NULL"
        )

    def self_agreement(self) -> float | None:
        """Return how often the current model's new answers agree with its logged ones, if those were kept."""
        calls = self._calls
        if "outputs" not in calls.selected.schema.names:
            return None
        options = replace(self._options, candidate_output=None, candidate_threshold=None)
        rows = Pairs(calls, [calls.rows, self.sides[0]], options, self._logged).table
        share: float | None = calls.workspace.row(
            f"SELECT weighted_avg(agrees::INTEGER, weight) FROM {rows}"
        )[0]
        return share

    def _outputs(self) -> list[Output]:
        """Return the outputs that are compared. With labels that is one, and this also sets `rules`."""
        options, (current, candidate) = self._options, self.sides
        if "outputs" not in current.schema.names:
            raise SetupError("the answers of --against have no outputs")
        if "outputs" not in candidate.schema.names:
            return []
        rule, every = self._current_rule(), comparable_outputs(current.schema, options.ignored)
        named = (
            rule.output
            if rule
            else output_of(current.schema, options.hints)
            if options.hints.output
            else None
        )
        own = [named] if named else every
        self.fields = counterparts(own, current.schema, candidate.schema, options.candidate_output)
        if not named:
            self.skipped = [
                str(one) for one in predictions_of(current.schema) if is_bookkeeping(one) and one not in every
            ]
        if len(self.fields) == 1 and not options.is_ranking:
            self.sides[1] = candidate = self._with_odd_values_failed(rule)
        usable = replace(candidate, view=f"(FROM {candidate.view} WHERE error IS NULL)")
        theirs = self.fields[0][1]
        if rule and has_labels(usable, f"{theirs.sql} NOTNULL"):
            self.rules = [rule, rule_like(rule, usable, theirs, options.candidate_hints, "candidate")]
        self._add_others(every)
        hints = [options.hints, options.candidate_hints]
        return [
            compare_output(self.sides, pair, self.rules, hints, options.tolerance) for pair in self.fields
        ]

    def _with_odd_values_failed(self, rule: Rule | None) -> SelectedRows:
        """Return the candidate's answers with an `error` where the value is one that no caller expects."""
        candidate, [pair] = self.sides[1], self.fields
        is_wild = wild_values(self.sides, pair, rule, self._options.candidate_hints)
        cases = f"WHEN {other_lengths(self.sides, pair)} THEN '{_OTHER_LENGTH}' WHEN {is_wild} THEN '{_WILD}'"
        query = f"SELECT * REPLACE (coalesce(error, CASE {cases} END) AS error) FROM {candidate.view}"
        return replace(candidate, view=candidate.workspace.create_view("checked", query))

    def _add_others(self, every: list[Field]) -> None:
        """Fill in `others` and `lacking`, from those of the current model's outputs that `fields` leaves."""
        (current, candidate), taken = self.sides, [own.names for own, _ in self.fields]
        rest = [one for one in every if not any(one.names[: len(names)] == names for names in taken)]
        rest = [one for one in rest if not _is_unique_per_call(current, one)]
        # A rare one, such as a warning, may well be in none of the answers.
        self.lacking = [
            str(one) for one in rest if _share_with(current, one) > 0.25 and not _has(candidate, one)
        ]
        ranks = [one for one in members_of(current.schema, ("outputs",)) if one.keys[-1] == RANK]
        if self._options.is_ranking or (ranks and not self.rules):  # an order may follow more than the score
            rest = [one for one in ranks if one.names not in taken]
        for pair in namesakes(rest, candidate.schema):
            try:
                other = compare_output(self.sides, pair, [], [OutputHints()] * 2, self._options.tolerance)
            except DataError:
                self.lacking.append(f"{pair[0]} in the same form")
            else:
                self.others.append(other)

    def _current_rule(self) -> Rule | None:
        current, rule, hints = self.sides[0], self._logged.rule, self._options.hints
        if current.schema is self._calls.selected.schema:  # the logged answers
            return rule
        if not has_labels(current, "error IS NULL"):
            return None
        if not rule:
            return find_rule(current, hints)
        [(_, output)] = counterparts([rule.output], self._calls.selected.schema, current.schema, None)
        return rule_like(rule, current, output, hints, "current model")

    def _create_table(self) -> str:
        # `a` and `b` say whether the current model and the candidate have a value in the row.
        each = [
            f"SELECT n, agrees, is_equal, current NOTNULL, candidate NOTNULL FROM {one.table}"
            for one in self.outputs
        ]
        every = " UNION ALL ".join(each) or f"SELECT n, false, false, true, false FROM {self._calls.view}"
        rows = f"""
            SELECT n, bool_and(agrees) AS agrees, bool_and(is_equal) AS is_equal,
                   bool_or(a) AS a, bool_or(b) AS b
            FROM ({every}) each(n, agrees, is_equal, a, b) GROUP BY n
        """
        if self.rules:  # which may find a value unusable, such as a list that lacks a score
            rows = f"FROM (SELECT n, agrees, is_equal FROM ({rows}))"
            for name, side, rule in zip("ab", self.sides, self.rules, strict=True):
                rows += f" JOIN (SELECT n, {rule.predicted} NOTNULL AS {name} FROM {side.view}) USING (n)"
        is_ranking = self._options.is_ranking

        def only(one: str, other: str) -> str:
            if is_ranking:  # a ranker may leave rows out of its answer, but not all of them
                return f"bool_or({one}) OVER call AND NOT bool_or({other}) OVER call"
            return f"bool_or({one} AND NOT {other}) OVER call"

        lacking = _EMPTY_CHAT if self._logged.is_chat else _NO_OUTPUT
        query = f"""
            SELECT n, call, unit, weight, id, row, time, label, agrees, is_equal,
                   label NOTNULL AND (a OR {is_ranking}) AS is_judged, {only("b", "a")} AS only_candidate,
                   coalesce(max(failure) OVER call, if({only("a", "b")}, '{lacking}', NULL)) AS failure
            FROM {self._calls.view} JOIN ({rows}) USING (n)
            JOIN (SELECT n, error AS failure FROM {self.sides[1].view}) USING (n)
            WINDOW call AS (PARTITION BY call)
        """
        return self._calls.workspace.create_table("pairs", query)
