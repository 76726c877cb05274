"""Turns each label of a batch into a line or a dead letter."""

import functools
from collections.abc import Mapping, Sequence

from inferlog.agents.contract import KafkaRecord, Route, Run, Sink, explain
from inferlog.agents.labels.items import item_redactor
from inferlog.agents.logs.models import Models
from inferlog.agents.logs.settings import ModelSettings, any_redacts
from inferlog.schemas.calls.body import decode_value, encode
from inferlog.schemas.calls.times import DAY_MS, MAX_TIME_MS
from inferlog.schemas.errors import Rejected
from inferlog.schemas.messages.label import decode_label, encode_label


class LabelChecker:
    def __init__(self, models: Mapping[str, ModelSettings], hmac_key: bytes = b"") -> None:
        self._models, self._redacts = Models(models, hmac_key), any_redacts(models)
        self._item_redactor = functools.lru_cache(1024)(
            lambda name: item_redactor(models, name, lambda: hmac_key)
        )

    def process(self, records: Sequence[KafkaRecord], sink: Sink) -> int:
        """Hand the records to the sink, and return how many: fewer than all if the time ran out."""
        runs: dict[tuple[str, int], Run] = {}
        done = 0
        for record in records:
            if done and sink.clock() > sink.deadline:
                break
            done += 1
            try:
                if not record.value:
                    raise Rejected("no_data", "the record has no value")
                label = decode_label(record.value)
                label.label, matches = self._models[label.model].redact_label(label.label)
                if (item := label.item) is not None:
                    label.item = self._item_redactor(label.model)(item)
                    if label.item == item:  # else it is a pseudonym, which scrubbing must leave alone
                        scrubbed, more = self._models[label.model].redact_label(item)
                        label.item, matches = decode_value(encode(scrubbed)), matches + more
                if matches:
                    sink.redacted(label.model, self._models.count_matches(label.model, 0, matches))
                label.kafka_ms, label.offset = min(max(record.timestamp, 0), MAX_TIME_MS), record.offset
                if label.time_ms is None:
                    label.time_ms = label.kafka_ms
                line = encode_label(label)
            except Exception as error:  # no record may stop the worker
                sink.reject([record], "", *explain(error, "bad_label"), self._redacts)
                continue
            # By the day of arrival, so that years of old labels don't open a file for each of their days.
            key = label.model, label.kafka_ms // DAY_MS
            run = runs.get(key)
            if run is None:
                run = runs[key] = Run(record.offset)
            run.parts.append(line)
            run.times.append(label.time_ms)
        for (model, day), run in runs.items():
            sink.write(Route("labels", model, day * 24), run)
        return done
