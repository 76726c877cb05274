"""The way of a record through the logs agent: pair, decode, sample, redact, write."""

from collections.abc import Mapping, Sequence
from itertools import chain

from inferlog.agents.contract import KafkaRecord, Sink
from inferlog.agents.logs.fast_path import FastPath
from inferlog.agents.logs.mixed_output import MixedOutput
from inferlog.agents.logs.models import Model, Models
from inferlog.agents.logs.output import Output
from inferlog.agents.logs.pairing import Halves, overdue, whole
from inferlog.agents.logs.sampling import position
from inferlog.agents.logs.settings import ModelSettings, any_redacts
from inferlog.schemas.calls.call import Call
from inferlog.schemas.calls.decoding import call_of_event, call_of_halves, take_answer
from inferlog.schemas.messages.event import Event, decode_event


class LogShaper:
    """Turns each event or captured call into log lines, a count or a dead letter."""

    def __init__(self, models: Mapping[str, ModelSettings], hmac_key: bytes = b"") -> None:
        self.models, self._redacts = Models(models, hmac_key), any_redacts(models)
        self._fast = FastPath(self.models)

    def process(self, records: Sequence[KafkaRecord], sink: Sink) -> int:
        """Hand the records to the sink, and return how many: fewer than all if time or memory ran out."""
        output = (MixedOutput if sink.shares_files else Output)(sink, self._redacts)
        others = self._fast.log(records, output)  # 1. pair; the usual call takes a short cut
        for record, message in chain(whole(others, output), overdue(records, output)):
            halves = message if type(message) is Halves else None
            name, own, non_finite = "", halves.records if halves else [record], 0
            try:
                if message is None:
                    message, non_finite = decode_event(record.value)
                model, name = self.models[message.model], message.model
                call = _call_of(message, model, record, sink)  # 2. decode
                if model.sampler and not model.sampler.keeps(call):  # 3. sample
                    output.sample_out(name, len(own) if halves else 0)
                    continue
                matches = model.redact(call)  # 4. redact
                files = model.files_of(call, record.offset, sink)
                lines = model.write(call)  # 5. write
                output.add_call(call, lines, matches, own, non_finite)
                output.add_files(files, call.time_ms)
            except Exception as error:  # no record may stop the worker
                output.reject(own, name, error)
        output.mask_credentials(self.models)
        output.hand_over(self.models)
        return output.taken


def _call_of(message: Event | Halves, model: Model, record: KafkaRecord, sink: Sink) -> Call:
    if isinstance(message, Halves):
        call = call_of_halves(message.request, message.response)
    else:
        call = call_of_event(message, record.timestamp, needs_object=model.layout != "envelope")
        # The mly layout keeps an event's outputs as they came, but rules can only be trusted on the one form.
        if model.redactor or model.layout in ("envelope", "rows"):
            take_answer(call)
    call.rows_from = model.rows_from
    if call.id is None or (call.is_captured and model.redactor):  # a rule may drop a captured call's id
        call.position = position(record, sink)
    return call
