"""The column `cost`: what an LLM's call cost, by its tokens and its model's prices at the time."""

import re
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from typing import Any

from inferlog.agents.logs.settings import tables_of
from inferlog.pipeline.query.fields import field_at
from inferlog.pipeline.query.sql import literal
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.settings import Prices

# A name such as deepseek-r1:8b is Ollama's, for a model that runs on its user's own machine.
_IS_LOCAL = re.compile(r"[^:]+:(latest|[\d.x]+[bm]\b.*)")
_KINDS = ("prompt", "cached", "cache_write", "completion", "reasoning")
_FOR_AN_HOUR = "$.usage.cache_creation.ephemeral_1h_input_tokens"


def with_cost(workspace: Workspace, view: str, schema: Any, model: str) -> str:
    """Create a view of a model's rows with `cost` beside them, and return its name."""
    fields = {kind: field_at(schema, ("outputs", f"{kind}_tokens")) for kind in _KINDS}
    if not fields["prompt"].holds_numbers:
        return workspace.create_view("priced", f"SELECT *, NULL::DOUBLE AS cost FROM {view}")
    extra = f"try_cast({field_at(schema, ('outputs', 'extra')).sql} AS JSON)"
    asked_for = field_at(schema, ("request", "model")).sql
    usage = {
        kind: f"coalesce({one.sql}, 0)" if one.holds_numbers else "0" for kind, one in fields.items()
    } | {
        "prompt": fields["prompt"].sql,
        "for_an_hour": f"coalesce(try_cast({extra} ->> '{_FOR_AN_HOUR}' AS DOUBLE), 0)",
        "name": f"coalesce({extra} ->> 'model', model_version, ({asked_for})::VARCHAR, model)",
        "tier": f"coalesce({extra} ->> 'service_tier', {extra} ->> '$.usage.service_tier', '')",
    }
    rows = f"(SELECT *, {', '.join(f'{sql} AS _{name}' for name, sql in usage.items())} FROM {view})"
    names: dict[tuple[str, str], list[str]] = defaultdict(list)  # by their formula and tier
    for name, tier in workspace.rows(f"SELECT DISTINCT _name, _tier FROM {rows} WHERE _prompt NOTNULL"):
        if formula := _own_formula(workspace.tables.prices, (name, model)) or _bundled_formula(name, tier):
            names[formula, tier].append(name)
    cases = "".join(
        f" WHEN _tier = {literal(tier)} AND _name IN ({', '.join(map(literal, some))}) THEN {formula}"
        for (formula, tier), some in names.items()
    )
    cost = f"(CASE WHEN _prompt IS NULL THEN NULL{cases} END)::DOUBLE / 1e6"
    helpers = ", ".join(f"_{name}" for name in usage)
    return workspace.create_view("priced", f"SELECT * EXCLUDE ({helpers}), {cost} AS cost FROM {rows}")


def _own_formula(prices: Mapping[str, Prices], names: tuple[str, ...]) -> str | None:
    """Return SQL for the cost by the narrowest `[prices]` table that matches the first name it can."""
    if not (keys := next(filter(None, (tables_of(prices, name) for name in names)), None)):
        return None
    own = prices[keys[-1]]
    return _formula(own.input, own.output, own.cached, own.cache_write)


def _bundled_formula(name: str, tier: str) -> str | None:
    """Return SQL for the cost by genai-prices, whose prices can change on a date or with the time of day."""
    if _IS_LOCAL.fullmatch(name):
        return None
    from genai_prices.data_snapshot import get_snapshot  # slow to import, and only LLMs need it

    # genai-prices tells a provider from the names of its chat models only.
    provider = "openai" if name.startswith(("text-embedding-3", "text-embedding-ada")) else None
    try:
        _, model = get_snapshot().find_provider_model(name.removeprefix("models/"), None, provider, None)
    except LookupError:
        return None
    conditional = [*(model.prices if isinstance(model.prices, list) else ()), *(model.price_variants or ())]
    bounds = [bound for one in conditional if one.constraint for bound in vars(one.constraint).values()]
    days = {date(1970, 1, 1), *(one for one in bounds if type(one) is date)}
    hours = {time(), *(one.replace(tzinfo=None) for one in bounds if type(one) is time)}
    cases = []
    for day, hour in sorted(((day, hour) for day in days for hour in hours), reverse=True):
        price = model.get_prices(datetime.combine(day, hour, UTC), {"service_tier": tier} if tier else None)
        kinds = ("input", "output", "cache_read", "cache_write", "cache_write_1h", "output_reasoning")
        rates = [_rate(getattr(price, f"{kind}_mtok")) for kind in kinds]
        per_call = 1000 * (getattr(price, "requests_kcount", None) or 0)
        formula = f"{_formula(*rates)} + {per_call}" if rates[0] or not vars(price) else "NULL"
        cases.append(f"WHEN date >= '{day}' AND time::TIMESTAMP::TIME >= '{hour}' THEN {formula}")
    return f"CASE {' '.join(cases)} END"


def _rate(price: Any) -> str | None:
    """Return SQL for a price, which may be higher for a long prompt."""
    if not hasattr(price, "tiers"):
        return None if price is None else str(price)
    tiers = "".join(f" WHEN _prompt > {one.start} THEN {one.price}" for one in reversed(price.tiers))
    return f"CASE{tiers} ELSE {price.base} END"


def _formula(
    prompt: object,
    completion: object,
    cached: object = None,
    written: object = None,
    written_for_an_hour: object = None,
    reasoning: object = None,
) -> str:
    """Return SQL for a million times the cost. A kind of token with no price costs as the wider kind."""
    prompt, completion = prompt or 0, completion or 0
    written = prompt if written is None else written
    surcharges = [
        ("prompt", prompt, 0),
        ("cached", cached, prompt),
        ("cache_write", written, prompt),
        ("for_an_hour", written_for_an_hour, written),
        ("completion", completion, 0),
        ("reasoning", reasoning, completion),
    ]
    return " + ".join(
        f"_{kind} * (({rate})::DOUBLE - ({wider})::DOUBLE)"
        for kind, rate, wider in surcharges
        if rate is not None
    )
