"""The labels agent: each label of a batch becomes a line or a dead letter."""

from collections.abc import Mapping, Sequence

from inferlog.agents.contract import KafkaRecord, Route, Run, Sink, check_name, explain
from inferlog.agents.logs.settings import ModelSettings
from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.errors import Rejected
from inferlog.schemas.messages.label import decode_label, encode_label

_DAY_MS = 86_400_000


class LabelChecker:
    def __init__(self, models: Mapping[str, ModelSettings]) -> None:
        # What is rejected here may be an event on the wrong topic, with all that its rules would remove.
        self._redacts = any(settings.redacts for settings in models.values())

    def process(self, records: Sequence[KafkaRecord], sink: Sink) -> int:
        runs: dict[tuple[str, int], Run] = {}
        for record in records:
            try:
                if not record.value:
                    raise Rejected("no_data", "the record has no value")
                label = decode_label(record.value)
                check_name(label.model, "model's name")
                label.kafka_ms, label.offset = min(max(record.timestamp, 0), MAX_TIME_MS), record.offset
                if label.time_ms is None:
                    label.time_ms = label.kafka_ms
                line = encode_label(label)
            except Exception as error:  # no record may stop the worker
                sink.reject(record, "", *explain(error, "bad_label"), self._redacts)
                continue
            # By the day of arrival, so that years of old labels don't open a file for each of their days.
            key = label.model, label.kafka_ms // _DAY_MS
            run = runs.get(key)
            if run is None:
                run = runs[key] = Run(record.offset)
            run.parts.append(line)
            run.times.append(label.time_ms)
        for (model, day), run in runs.items():
            sink.write(Route("labels", model, day * 24), run)
        return len(records)
