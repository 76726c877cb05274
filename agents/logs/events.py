"""The logs agent: each event of a batch becomes lines, a count or a dead letter."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

from inferlog.agents.contract import KafkaRecord, Route, Run, Sink, check_name, explain
from inferlog.agents.logs.fast_line import LineWriters
from inferlog.agents.logs.settings import ModelSettings
from inferlog.agents.logs.shaper import Shaper
from inferlog.schemas.errors import Rejected
from inferlog.schemas.json_text import check_text
from inferlog.schemas.limits import MAX_NAME_BYTES, MAX_TIME_MS
from inferlog.schemas.messages.event import decode_event

_HOUR_MS = 3_600_000
_SURELY_SHORT = MAX_NAME_BYTES // 4  # in letters
# The rows layout can make much of little. Past this the sink gets a turn to apply its limits.
_MAX_OUTPUT = 4 * 2**20
# Seconds since the epoch, from 2017 to 2096, when they are read as milliseconds.
_HOURS_OF_SECONDS = range(1_500_000_000 // _HOUR_MS, 4_000_000_000 // _HOUR_MS)
log = logging.getLogger(__name__)


class EventShaper:
    def __init__(self, models: Mapping[str, ModelSettings], hmac_key: bytes = b"") -> None:
        self._shapers = {name: Shaper(settings, hmac_key) for name, settings in models.items()}
        self._default = self._shapers.get("*") or Shaper(ModelSettings(), hmac_key)
        # An event too broken to name its model could belong to one that is redacted.
        self._redacts = any(settings.redacts for settings in models.values())
        self._forms = LineWriters()
        self._warned_of_seconds = False

    def process(self, records: Sequence[KafkaRecord], sink: Sink) -> int:
        runs: dict[tuple[str, int], Run] = {}
        sampled_out: dict[str, int] = defaultdict(int)
        topic, partition = sink.topic, sink.partition
        shapers, default, forms = self._shapers, self._default, self._forms
        done = output = 0
        for record in records:
            if output > _MAX_OUTPUT:
                break
            done += 1
            model = ""
            try:
                if not (value := record.value):
                    raise Rejected("no_data", "the record has no value")
                event, non_finite = decode_event(value)
                if len(event.model) > _SURELY_SHORT:
                    check_name(event.model, "model's name")
                model = event.model
                shaper = shapers.get(model, default)
                sampler = shaper.sampler
                rate = sampler.rate(event, record, topic, partition) if sampler else event.sample_pct
                if not rate:
                    sampled_out[model] += 1
                    continue
                check_text(value)
                if event.time_ms is None:
                    time_ms = min(max(record.timestamp, 0), MAX_TIME_MS)
                else:
                    time_ms = int(event.time_ms)
                line, extra_rows, outputs = None, 0, event.outputs
                if shaper.allows_fast_path and type(outputs) is dict and (form := forms[tuple(outputs)]):
                    line = form.line(event, outputs, time_ms, rate)
                if line is None:
                    lines, found = shaper.lines(event, time_ms, rate)
                    line, extra_rows, non_finite = b"".join(lines), len(lines) - 1, non_finite + found
                    output += len(line)
            except Exception as error:  # no record may stop the worker
                sink.reject(record, model, *explain(error, "bad_event"), self._redacts)
                continue
            key = model, time_ms // _HOUR_MS
            run = runs.get(key)
            if run is None:
                run = runs[key] = Run(record.offset)
            run.parts.append(line)
            run.times.append(time_ms)
            if extra_rows or non_finite:
                run.extra_rows += extra_rows
                sink.count(model, non_finite=non_finite)
        for (model, hour), run in runs.items():
            sink.write(Route("logs", model, hour), run)
            if hour in _HOURS_OF_SECONDS and not self._warned_of_seconds:
                self._warned_of_seconds = True
                log.warning("Events of %r are dated 1970: is their time_ms in seconds?", model)
        for model, count in sampled_out.items():
            sink.count(model, sampled_out=count)
        return done
