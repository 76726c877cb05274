"""Which settings a model gets, and the warnings about rules that miss."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping

from inferlog.agents.contract import check_name
from inferlog.agents.logs.settings import RULE_LISTS, ModelSettings, settings_of, tables_of
from inferlog.agents.logs.shaper import Shaper

_MAX_NAMES, _MAX_WARNINGS = 16_384, 100
# A rule that has matched none of so many calls is warned of.
PATIENCE = 1000
log = logging.getLogger(__name__)


class Models(dict[str, Shaper]):
    """By the name in a call. Models that have the same tables share a shaper."""

    def __init__(self, tables: Mapping[str, ModelSettings], hmac_key: bytes) -> None:
        self._tables, self._hmac_key = tables, hmac_key
        self._shapers: dict[tuple[str, ...], Shaper] = {}
        self._folded = {_folded(key) for key in tables}
        self._warned: set[str] = set()
        self._calls: Counter[Shaper] = Counter()
        self._unmatched: dict[Shaper, dict[str, None]] = {}
        for name in tables:  # so that their warnings come at the start
            self._shaper(name)

    def __missing__(self, name: str) -> Shaper:
        check_name(name, "model's name")
        if len(self) >= _MAX_NAMES:
            self.clear()
        applied = set(map(_folded, tables_of(self._tables, name)))
        for missed in set(tables_of(self._folded, _folded(name))) - applied:
            self._warn(
                "[models.%r] does not apply to the model %r, whose case, spaces or punctuation differ.",
                *(next(key for key in self._tables if _folded(key) == missed), name),
            )
        shaper = self[name] = self._shaper(name)
        return shaper

    def _shaper(self, name: str) -> Shaper:
        keys = tables_of(self._tables, name)
        if keys not in self._shapers:
            settings = settings_of(self._tables, name)
            self._check(keys, settings)
            shaper = self._shapers[keys] = Shaper(settings, self._hmac_key)
            self._unmatched[shaper] = dict.fromkeys(shaper.redactor.path_labels if shaper.redactor else ())
        return self._shapers[keys]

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
        for keys, shaper in self._shapers.items():
            if (calls := self._calls[shaper]) >= least_calls:
                for label in self._unmatched[shaper]:
                    log.warning(
                        "The rule %r of [models.%r] never matched in %d calls.", label, keys[-1], calls
                    )
                self._unmatched[shaper].clear()

    def _check(self, keys: tuple[str, ...], own: ModelSettings) -> None:
        for wider in keys[:-1]:
            for setting in RULE_LISTS:
                # A field that is hashed in one table may be dropped in the other.
                is_path = setting.endswith("_fields")
                kept = [*own.drop_fields, *own.hmac_fields] if is_path else getattr(own, setting)
                lost = [rule for rule in getattr(self._tables[wider], setting) if rule not in kept]
                if lost and not (setting == "drop_outputs" and "*" in kept):
                    self._warn(
                        "[models.%r] does not have %s of [models.%r] in its %s: lists are not merged.",
                        *(keys[-1], ", ".join(map(repr, lost)), wider, setting),
                    )
        if own.layout in ("mly", "rows") and own.rows_from:
            self._warn(
                "[models.%r] has rows_from, which splits events only in the envelope layout.", keys[-1]
            )

    def _warn(self, message: str, *arguments: str) -> None:
        """Names come from producers, so there could be no end to these."""
        if (text := message % arguments) not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(text)
            log.warning(message, *arguments)


def _folded(name: str) -> str:
    """A variable's name can only say fraud-v2 as FRAUD_V2."""
    return name.strip().casefold().replace("-", "_").replace(".", "_")
