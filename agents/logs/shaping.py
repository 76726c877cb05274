"""The way of a record through the logs agent: pair, decode, sample, redact, write."""

from collections.abc import Mapping, Sequence

from inferlog.agents.contract import KafkaRecord, Sink
from inferlog.agents.logs.fast_path import FastPath
from inferlog.agents.logs.models import Model, Models
from inferlog.agents.logs.output import Output
from inferlog.agents.logs.pairing import Halves, paired
from inferlog.agents.logs.sampling import position
from inferlog.agents.logs.settings import ModelSettings, any_redacts
from inferlog.schemas.calls.call import Call
from inferlog.schemas.calls.decoding import call_of_event, call_of_halves
from inferlog.schemas.json_text import check_text
from inferlog.schemas.messages.event import EventMessage, decode_event


class LogShaper:
    """Turns each event or captured call into log lines, a count or a dead letter."""

    def __init__(self, models: Mapping[str, ModelSettings], hmac_key: bytes = b"") -> None:
        self.models, self._fast, self._redacts = Models(models, hmac_key), FastPath(), any_redacts(models)

    def process(self, records: Sequence[KafkaRecord], sink: Sink) -> int:
        """Hand the records to the sink, and return how many: fewer than all if time or memory ran out."""
        output, models, log_fast = Output(sink, self._redacts), self.models, self._fast.log
        for record, halves in paired(records, output):  # 1. pair
            name = ""
            try:
                message = halves or decode_event(record.value)
                model, name = models[message.model], message.model
                if log_fast(message, model, record, output):
                    continue
                call = _decoded(message, model, record, sink)  # 2. decode
                if model.sampler and not model.sampler.keeps(call):  # 3. sample
                    output.sample_out(name, len(halves.records) if halves else 0)
                    continue
                matches = model.redactor.redact(call) if model.redactor else None  # 4. redact
                lines = model.write(call)  # 5. write
                output.add_call(call, lines, matches, record.offset, len(halves.records) if halves else 0)
            except Exception as error:  # no record may stop the worker
                output.reject(halves.records if halves else [record], name, error)
        output.hand_over(models)
        return output.taken


def _decoded(message: EventMessage | Halves, model: Model, record: KafkaRecord, sink: Sink) -> Call:
    if isinstance(message, Halves):
        call = call_of_halves(message.request, message.response)
    else:
        check_text(message.unchecked)
        call = call_of_event(message.event, record.timestamp, needs_object=model.layout != "envelope")
        call.request.non_finite += message.non_finite
    call.rows_from, call.position = model.rows_from, position(record, sink)
    return call
