"""Each model's sampler, redactor and layout, and the warnings about settings that have no effect."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Raw

from inferlog.agents.contract import Sink, check_name
from inferlog.agents.logs.credentials.masking import LABEL, Masker
from inferlog.agents.logs.credentials.text import masked_text
from inferlog.agents.logs.files import KeptFile, kept_files
from inferlog.agents.logs.layouts.envelope import envelope_lines
from inferlog.agents.logs.layouts.flat import row_lines
from inferlog.agents.logs.layouts.lines import Lines
from inferlog.agents.logs.layouts.mly import mly_lines
from inferlog.agents.logs.redaction import Redactor, drop_token_lists, has_token_lists
from inferlog.agents.logs.sampling import Sampler
from inferlog.agents.logs.settings import RULES, ModelSettings, rules_of, settings_of, tables_of
from inferlog.agents.logs.stream_texts import StreamTexts, has_stream
from inferlog.schemas.calls.body import encode
from inferlog.schemas.calls.call import Call
from inferlog.schemas.errors import DataError

_MAX_NAMES, _MAX_WARNINGS = 16_384, 100
_KEY_LENGTH = 37  # characters in the shortest API key that a provider of models issues
PATIENCE = 1000  # a rule that has matched none of so many calls is warned of
_LAYOUTS = {"mly": mly_lines, "rows": row_lines, "envelope": envelope_lines}

log = logging.getLogger(__name__)


class Model:
    """How a model's calls are logged. Models that match the same tables share one."""

    def __init__(self, tables: Mapping[str, ModelSettings], name: str, hmac_key: bytes) -> None:
        settings, rules = settings_of(tables, name), rules_of(tables, name)
        self.layout, self.rows_from = settings.layout, settings.rows_from
        self.sampler = Sampler(settings) if settings.sample_pct < 100 else None
        hashed = [path for table in rules for path in table.hmac_fields]
        self.masker = None if settings.keep_secrets else Masker(hashed)
        self.redactor = (
            Redactor(rules, self.rows_from, hmac_key, self.masker)
            if any(one.redacts for one in rules)
            else None
        )
        # Scrubbing has masked a call before its lines are written.
        self.line_masker = None if self.redactor and self.redactor.scrubs else self.masker
        # No rule can look into a file, so a model that has rules keeps none unless it says so.
        self._keeps_files = not self.redactor if settings.keep_files is None else settings.keep_files
        self.calls = 0  # that were redacted
        self.idle_rules = list(self.redactor.path_labels if self.redactor else ())
        is_simple = not self.rows_from and self.layout != "rows"
        self.has_fast_events = is_simple and (not self.redactor or self.redactor.has_fast_path)
        self.has_simple_events = self.has_fast_events and not self.sampler
        self.has_fast_batches = self.layout != "envelope" and not self.redactor
        self.has_fast_halves = is_simple and self.layout != "mly" and not (self.sampler or self.redactor)

    def redact(self, call: Call) -> list[str] | None:
        """Apply the model's rules to a call, and return the label of each match, or None with no rules.

        Credentials are masked later, in the lines, but for those that a stream has cut into pieces.
        """
        matches: list[str] = []
        if (masker := self.masker) and has_stream(call):

            def masked(text: bytes) -> bytes | None:
                text, count = masker.masked(text)
                matches.extend([LABEL] * count)
                return text if count else None

            StreamTexts(call.outputs).rewrite(masked)
        if has_token_lists(call.outputs) and (self.redactor or self._holds_credential(call)):
            drop_token_lists(call.outputs)
        return matches + self.redactor.redact(call) if self.redactor else matches or None

    def _holds_credential(self, call: Call) -> bool:
        text = encode([call.request.members, call.outputs.members])
        return self.masker is not None and self.masker.masked(text)[1] > 0

    def redact_label(self, label: Any) -> tuple[Any, list[str]]:
        """Return a label's value after the model's rules and masking, and the label of each match."""
        label, matches = self.redactor.redact_label(label) if self.redactor else (label, [])
        if self.masker and type(label) not in (int, float, bool):
            text, count = self.masker.masked(encode(label))
            return Raw(text), matches + [LABEL] * count
        return label, matches

    def files_of(self, call: Call, offset: int, sink: Sink) -> list[KeptFile]:
        """Return the files to store with a call, whose bodies now name them."""
        has_files = self._keeps_files and (call.request.files or call.outputs.files)
        return kept_files(call, offset, sink, self.masker is None, self.redactor) if has_files else []

    def write(self, call: Call) -> Lines:
        return _LAYOUTS[self.layout or ("envelope" if call.is_captured else "mly")](call)


class Models(dict[str, Model]):
    """By the name that calls give. Looking up one that is too long, or is a key, raises DataError."""

    def __init__(self, tables: Mapping[str, ModelSettings], hmac_key: bytes) -> None:
        self._tables, self._hmac_key = tables, hmac_key
        self._by_tables: dict[tuple[tuple[str, ...], tuple[str, ...]], Model] = {}
        self._warnings = 0

    def __missing__(self, name: str) -> Model:
        check_name(name, "model's name")
        # A caller has put its key where the model belongs. It would become a folder's name.
        if len(name) >= _KEY_LENGTH and masked_text(name.encode())[1]:
            raise DataError("the model's name has the form of a credential")
        if len(self) >= _MAX_NAMES:
            self.clear()
        keys = exact, loose = tables_of(self._tables, name), tables_of(self._tables, name, loosely=True)
        for key in loose:
            is_missed = key not in exact and self._tables[key].model_fields_set - {*RULES, "inherit"}
            if is_missed and self._warnings < _MAX_WARNINGS:  # producers choose the names, so there is no end
                self._warnings += 1
                log.warning(
                    "Only the redaction rules of [models.%r] apply to the model %r, "
                    "whose case, spaces or punctuation differ.",
                    *(key, name),
                )
        if keys not in self._by_tables:
            self._by_tables[keys] = Model(self._tables, name, self._hmac_key)
        model = self[name] = self._by_tables[keys]
        return model

    def count_matches(self, name: str, calls: int, labels: Iterable[str]) -> dict[str, int]:
        """Take the label of each match in so many calls, and return a count for each of the model's rules."""
        model, counts = self[name], Counter(labels)
        if model.idle_rules:
            model.idle_rules = [label for label in model.idle_rules if label not in counts]
            model.calls += calls
            if model.calls >= PATIENCE:
                self.warn_of_idle_rules(PATIENCE)
        return dict.fromkeys(model.redactor.labels if model.redactor else (), 0) | counts

    def warn_of_idle_rules(self, least_calls: int = 1) -> None:
        """Warn once of each rule that has matched nothing, for models that have had enough calls."""
        for (_, keys), model in self._by_tables.items():
            while model.calls >= least_calls and model.idle_rules:
                label = model.idle_rules.pop(0)
                log.warning(
                    "The rule %r for [models.%r] never matched in %d calls.", label, keys[-1], model.calls
                )
