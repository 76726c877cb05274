"""Which settings a model gets, and the warnings about rules that miss."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping

from inferlog.agents.contract import check_name
from inferlog.agents.logs.settings import RULE_LISTS, ModelSettings, patterns_of, table_of
from inferlog.agents.logs.shaper import Shaper

_MAX_NAMES, _MAX_WARNINGS = 16_384, 100
# A rule that has matched none of so many calls is warned of.
PATIENCE = 1000
log = logging.getLogger(__name__)


class Models(dict[str, Shaper]):
    """By the name in a call."""

    def __init__(self, tables: Mapping[str, ModelSettings], hmac_key: bytes) -> None:
        self._tables = tables
        self._shapers = {
            name: Shaper(own, hmac_key) for name, own in {"*": ModelSettings(), **tables}.items()
        }
        self._folded = {_folded(key): key for key in tables if key != "*"}
        self._warned: set[str] = set()
        self._calls: Counter[Shaper] = Counter()
        self._unmatched = {
            shaper: dict.fromkeys(shaper.redactor.path_labels)
            for shaper in self._shapers.values()
            if shaper.redactor
        }
        for name, own in tables.items():
            _check_table(name, own, tables)

    def __missing__(self, name: str) -> Shaper:
        check_name(name, "model's name")
        if len(self) >= _MAX_NAMES:
            self.clear()
        table = table_of(self._tables, name)
        meant = self._folded.get(table_of(self._folded, _folded(name)), table)
        if (
            meant != table
            and name not in self._tables
            and name not in self._warned
            and len(self._warned) < _MAX_WARNINGS
        ):
            self._warned.add(name)
            log.warning(
                "[models.%r] does not apply to the model %r, whose case, spaces or punctuation differ.",
                *(meant, name),
            )
        shaper = self[name] = self._shapers[table]
        return shaper

    def matched(self, name: str, calls: int, labels: Iterable[str]) -> dict[str, int]:
        """Notes the matches of so many calls, and returns a count for each of the model's rules."""
        shaper = self[name]
        assert shaper.redactor
        counts = Counter(labels)
        if unmatched := self._unmatched[shaper]:
            for label in counts:
                unmatched.pop(label, None)
            self._calls[shaper] += calls
            if self._calls[shaper] >= PATIENCE:
                self.warn_of_idle_rules(PATIENCE)
        return {label: counts[label] for label in shaper.redactor.labels}

    def warn_of_idle_rules(self, least_calls: int = 1) -> None:
        """Once for each rule."""
        for table, shaper in self._shapers.items():
            if (calls := self._calls[shaper]) >= least_calls:
                for label in self._unmatched[shaper]:
                    log.warning("The rule %r of [models.%r] never matched in %d calls.", label, table, calls)
                self._unmatched[shaper].clear()


def _folded(name: str) -> str:
    """A variable's name can only say fraud-v2 as FRAUD_V2."""
    return name.strip().casefold().replace("-", "_").replace(".", "_")


def _check_table(name: str, own: ModelSettings, tables: Mapping[str, ModelSettings]) -> None:
    for wider in patterns_of(tables, name):
        for setting in RULE_LISTS:
            # A field that is hashed in one table may be dropped in the other.
            is_path = setting.endswith("_fields")
            kept = [*own.drop_fields, *own.hmac_fields] if is_path else getattr(own, setting)
            lost = [rule for rule in getattr(tables[wider], setting) if rule not in kept]
            if lost and not (setting == "drop_outputs" and "*" in kept):
                log.warning(
                    "[models.%r] does not have %s of [models.%r] in its %s: a list replaces the wider one.",
                    *(name, ", ".join(map(repr, lost)), wider, setting),
                )
    if own.layout in ("mly", "rows") and own.rows_from:
        log.warning("[models.%r] has rows_from, which splits events only in the envelope layout.", name)
    if (
        own.layout != "envelope"
        and not own.call_fields
        and own.keep_errors
        and "keep_errors" in own.model_fields_set
    ):
        log.warning(
            "[models.%r] has keep_errors, which events need call_fields or the envelope layout for.", name
        )
