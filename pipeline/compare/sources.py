"""Gets the answers of both models to the chosen calls: from the logs, from servers or from a file."""

from dataclasses import dataclass

from inferlog.pipeline.compare.answers import any_failed, read_answers
from inferlog.pipeline.compare.calls import Calls
from inferlog.pipeline.compare.fairness import redacted_calls
from inferlog.pipeline.compare.predictions import Predictions
from inferlog.pipeline.compare.replay import MAX_AGAIN, Pace, replay
from inferlog.pipeline.compare.requests import write_requests
from inferlog.pipeline.compare.servers import Address
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.store.store import StorageSettings
from inferlog.schemas.files.cells import DecimalMark

DEFAULT_CALLS = 1000  # that are replayed


@dataclass(frozen=True)
class Answered:
    """The chosen calls, once with each model's answers."""

    sides: list[SelectedRows]  # the current model's, and the candidate's
    is_asked_again: bool  # the current model's answers are a server's, and not the logged ones
    failure_repeats: bool  # a failure of the candidate's is known not to be by chance
    current_failures: tuple[int, float]  # calls that the current model failed, and of how many


@dataclass(frozen=True)
class Servers:
    """The candidate's server, and maybe the current model's."""

    candidate: Address
    against: Address | None
    pace: Pace
    times: range  # of the selection
    rows_from: str | None  # the model's setting

    def choose(self, calls: Calls, limit: int | None) -> None:
        """Narrow the calls down to those that will be sent."""
        if not self.against:
            calls.leave_out("redacted", redacted_calls(calls))
        calls.draw(DEFAULT_CALLS if limit is None else limit)
        calls.fix()

    def answer(self, calls: Calls) -> Answered:
        addresses = [*filter(None, [self.against]), self.candidate]
        requests = write_requests(calls, self.times, addresses)
        replayed = replay(requests, addresses, self.pace)
        *again, candidate = (
            read_answers(calls, requests, one, at, self.rows_from) for at, one in enumerate(replayed)
        )
        calls.leave_out("not_sent", f"SELECT call FROM {calls.view} ANTI JOIN {candidate.view} USING (call)")
        (added,) = calls.workspace.row(
            f"SELECT count(*) FROM {calls.view} ANTI JOIN {candidate.view} USING (n)"
        )
        if added:
            calls.note(
                f"Left out: {counted(added, 'row')} of items that the current model added to its ranking."
            )
        # A second try tells a call that the candidate can't answer from one that failed by chance.
        failed = sorted(replayed[-1].failed.difference(*(one.failed for one in replayed[:-1])))[:MAX_AGAIN]
        repeats = bool(failed) and any_failed(
            requests, replay(requests, addresses, self.pace, failed)[0], self.rows_from
        )
        if not again:
            return Answered([calls.rows, candidate], False, repeats, calls.logged_failures)
        # A call that both fail says nothing of either.
        failures = len(replayed[0].failed - replayed[1].failed), calls.count
        calls.leave_out("current_failed", f"SELECT call FROM {again[0].view} WHERE error NOTNULL")
        return Answered([*again, candidate], True, repeats, failures)


@dataclass
class BatchJob:
    """A file of the candidate's predictions."""

    url: str
    storage: StorageSettings
    output: str | None  # the column
    decimal: DecimalMark | None

    def choose(self, calls: Calls, limit: int | None) -> None:
        """Narrow the calls down to those that the file has."""
        self._predictions = Predictions(calls, self.url, self.storage, self.output, self.decimal)
        calls.draw(limit or 0)
        calls.fix()
        if calls.workspace.row(f"FROM ({redacted_calls(calls)}) LIMIT 1"):
            calls.note(
                "Warning: redaction changed some of these calls. If the batch job read them from the store, "
                "the candidate saw less than the current model did."
            )

    def answer(self, calls: Calls) -> Answered:
        return Answered([calls.rows, self._predictions.beside_calls()], False, True, (0, calls.count))
