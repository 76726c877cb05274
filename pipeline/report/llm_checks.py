"""Finds new system prompts, and rises in an LLM's tokens or cost. No prompt's text leaves DuckDB."""

import math
from collections.abc import Callable, Iterator

from inferlog.pipeline.query.fields import field_at
from inferlog.pipeline.query.sql import literal
from inferlog.pipeline.report.call_checks import arrival
from inferlog.pipeline.report.checks import LEAST_COST
from inferlog.pipeline.report.findings import Finding, Trend
from inferlog.pipeline.report.formatting import dollars, number, percent
from inferlog.pipeline.report.metrics import Metric
from inferlog.pipeline.report.profiles import Feature
from inferlog.pipeline.report.row_choice import RowChoice
from inferlog.pipeline.report.rows import PeriodRows
from inferlog.pipeline.report.runs import Scale
from inferlog.schemas.calls.call import FAILED

COST, PROMPT_TOKENS, COMPLETION_TOKENS = (
    f"the mean {one}" for one in ("cost of a call", "number of prompt tokens", "number of completion tokens")
)
_SYSTEM = "coalesce(array_to_string([m.text FOR m IN messages IF m.role = 'system'], ' '), '')"
# Many prompts tell the model the date or the time, which makes no new prompt.
_CALENDAR = (
    r"(?i)\d+[-/.]\d+[-/.]\d+T?|\d+:[\d:.]+( ?[ap]m)?|\b20\d\d\b|\b(mon|tues|wednes|thurs|fri|satur|sun)day\b"
    r"|(\d+\w* (of )?)?\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
    r"(uary|ruary|ch|il|e|y|ust|tember|ober|ember)?\b( \d+\w*)?"
)
_LEAST_SHARE, _LEAST_CALLS = 0.05, 5  # that a prompt must have in some period


def cost_metrics(calls: PeriodRows) -> list[Metric]:
    """Return the cost and the tokens of a call, of those that the model's rows have."""
    prompt, completion = (
        field_at(calls.schema, ("outputs", f"{kind}_tokens")) for kind in ("prompt", "completion")
    )
    if not prompt.holds_numbers:
        return []
    amounts: dict[str, tuple[str, Callable[[float], str]]] = {
        COST: ("cost", dollars),
        PROMPT_TOKENS: (prompt.sql, number),
        COMPLETION_TOKENS: (completion.sql if completion.holds_numbers else "NULL", number),
    }
    metrics = []
    for name, (sql, text) in amounts.items():
        sums = calls.sums(f"SELECT period, weight, {sql} AS loss FROM {calls.view} WHERE NOT {FAILED}")
        sums[1] *= calls.repeats_of_calls(sql)
        metrics.append(Metric(name, sums, Scale("log_ratio", math.log(LEAST_COST)), text))
    return [one for one in metrics if one.sums[2].any()]


def has_messages(calls: PeriodRows) -> bool:
    query = f"SELECT 1 FROM {calls.view} WHERE messages NOTNULL LIMIT 1"
    return "messages" in calls.schema.names and bool(calls.workspace.row(query))


def check_prompts(calls: PeriodRows, note: Callable[[str], None]) -> Iterator[Finding]:
    """Yield a finding for each period in which a system prompt is first seen that comes to be common."""
    periods, workspace = calls.periods, calls.workspace
    found = workspace.rows(f"""
        WITH texts AS (
            SELECT period, {_SYSTEM} AS text, sum(weight) AS weight, count(*) AS calls
            FROM {calls.view} WHERE messages NOTNULL AND row = 0 GROUP BY 1, 2),
        prompts AS (
            SELECT period, {_digest("text")} AS digest, max(length(text)) AS length, sum(calls) AS calls,
                   sum(weight) / sum(sum(weight)) OVER (PARTITION BY period) AS share
            FROM texts GROUP BY 1, 2)
        SELECT digest, max(length), map(list(period), list(share)) FROM prompts GROUP BY 1
        HAVING bool_or(share >= {_LEAST_SHARE} AND calls >= {_LEAST_CALLS}) ORDER BY max(share) DESC, 1
    """)
    busy = workspace.rows(f"SELECT DISTINCT period FROM {calls.view} WHERE messages NOTNULL ORDER BY 1")
    firsts: dict[int, list[tuple[str, int, dict[int, float]]]] = {}
    for prompt in found:
        if (at := min(prompt[2])) > busy[0][0] and not periods[at].is_baseline:
            firsts.setdefault(at, []).append(prompt)
    if not found or (len(busy) > 3 and len(firsts) > 0.75 * (len(busy) - 1)):
        if len(busy) > 1:
            note("The system prompts differ too often for a new one to be told.")
        return
    for at, new in firsts.items():
        shares = [sum(one[2].get(n, 0) for one in new) if (n,) in busy else None for n in range(len(periods))]
        what = f"{len(new)} new system prompts were"
        if len(new) == 1:
            what = (
                f"a new system prompt of {new[0][1]:,} characters was"
                if new[0][1]
                else "no system prompt was"
            )
        text = f"{what} sent in {percent(shares[at] or 0)} of calls"
        rows = RowChoice.among(SYSTEM_PROMPT.key, SYSTEM_PROMPT.plain_sql, [one[0] for one in new])
        trend = Trend(f"calls with the system prompt of {periods[at]}", {"share of calls": shares}, percent)
        yield Finding("prompt", "messages", text, arrival(at), periods, rows=rows, trend=trend)


def _digest(text: str) -> str:
    return f"md5(regexp_replace({text}, {literal(_CALENDAR)}, '', 'g'))"


SYSTEM_PROMPT = Feature("system prompt", "text", _digest(_SYSTEM), aspect="md5", plain_sql=_digest(_SYSTEM))
