"""Gathers a feature's summaries over time, and tells from its values what role the feature has."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from inferlog.pipeline.report import measures
from inferlog.pipeline.report.features import MAX_VALUE_LENGTH, Feature, is_personal
from inferlog.pipeline.report.scan import FeatureSummary, PeriodSummary
from inferlog.pipeline.report.summaries import Mix, Share, Sketch

MIN_CALLS = 20  # nothing that fewer calls had is shown
_MAX_CATEGORIES = 100
_MAX_WORDS = 4  # of a value that may be shown
Role = Literal["number", "category", "text", "id", "clock", "few"]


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


def latency_of(scanned: list[PeriodSummary]) -> list[Sketch]:
    """Return the distribution of latency in each period."""
    return [Sketch.pooled(one.latency.numbers).thinned() for one in scanned]


def profiles_of(features: list[Feature], scanned: list[PeriodSummary]) -> list[Profile]:
    """Return a profile for each feature that was scanned."""
    return [_profile(one, [period.features[at] for period in scanned]) for at, one in enumerate(features)]


def _profile(feature: Feature, seen: list[FeatureSummary]) -> Profile:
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
        if _always_moves([measures.ks_distance(*pair) for pair in pairwise(filled)]):
            return replace(bare, role="clock")
        role: Role = "text" if feature.is_prose else "number"
        is_constant = len({end for one in seen for end in one.ends}) == 1
        return replace(bare, role=role, numbers=numbers, is_constant=is_constant)
    mixes = [Mix.pooled(one.values) for one in seen]
    whole, calls = Mix.pooled(mixes), sum((one.calls for one in seen), Counter[str]())
    named = [value for value, count in calls.most_common(_MAX_CATEGORIES) if _may_show(value, count)]
    # Categories that turn into ids or junk are a change, though the column as a whole then looks like ids.
    first = next((mix for mix in mixes if mix.n >= MIN_CALLS), whole)
    if whole.only(named).others.value <= 0.5 or first.only(named).others.value <= 0.1:
        mixes = [mix.only(named) for mix in mixes]
        if _always_moves([measures.total_variation(*pair) for pair in pairwise(m for m in mixes if m.whole)]):
            return replace(bare, role="clock")
        is_constant = len(named) == 1 and whole.only(named).others.value < 1e-9
        return replace(bare, role="category", mixes=mixes, is_constant=is_constant)
    if sum(" " in value for value in calls) > len(calls) / 2 or everything.quantile(0.9) > MAX_VALUE_LENGTH:
        return replace(bare, feature=replace(feature, aspect="length"), role="text", numbers=numbers)
    return bare if bare.calls >= 5 * MIN_CALLS else replace(bare, role="few")


def _may_show(value: str, calls: int) -> bool:
    if calls < MIN_CALLS or len(value.split()) > _MAX_WORDS:
        return False
    return not is_personal(value)


def _are_serial_numbers(numbers: Sketch) -> bool:
    """Return whether the numbers are whole and huge, like account numbers, or look like Unix times."""
    low, high = numbers.quantiles([0.05, 0.95])
    is_time = any(1.2e9 * unit < low and high < 2.5e9 * unit for unit in (1, 1e3, 1e6, 1e9))
    return bool(is_time or (low >= 1e8 and (numbers.values == np.trunc(numbers.values)).all() and high > 1e9))


def _always_moves(steps: list[float]) -> bool:
    """Return whether nearly every period has new values, as with a date or a counter, which is no news."""
    return len(steps) >= 3 and sum(step > 0.95 for step in steps) > 0.75 * len(steps)
