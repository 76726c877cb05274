"""Gets the answers of both models to the chosen calls: from the logs, from servers or from a file."""

from dataclasses import dataclass

from inferlog.pipeline.compare.answers import AnswerReader
from inferlog.pipeline.compare.calls import WARNING, Calls
from inferlog.pipeline.compare.fairness import redacted_calls
from inferlog.pipeline.compare.options import Options
from inferlog.pipeline.compare.predictions import Predictions, PredictionsFile
from inferlog.pipeline.compare.replay import MAX_AGAIN, Pace, replay
from inferlog.pipeline.compare.requests import write_requests
from inferlog.pipeline.compare.servers import Address
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.selection import SelectedRows

DEFAULT_CALLS = 1000  # that are replayed


@dataclass(frozen=True)
class Answered:
    """The chosen calls, once with each model's answers."""

    sides: list[SelectedRows]  # the current model's, and the candidate's
    current_failures: tuple[int, float]  # calls that the current model failed, and of how many
    second_tries: tuple[int, int] = 0, 0  # the candidate's that failed again, and all of them
    is_served: bool = False  # the candidate's answers are a server's
    is_asked_again: bool = False  # so are the current model's


@dataclass(frozen=True)
class Servers:
    """The candidate's server, and maybe the current model's."""

    candidate: Address
    against: Address | None
    pace: Pace
    rows_from: str | None  # the model's setting

    def choose(self, calls: Calls, options: Options) -> None:
        """Narrow the calls down to those that will be sent."""
        if not (self.against or options.keeps_versions):
            calls.keep_main_version()
        if not self.against:
            calls.leave_out("redacted", redacted_calls(calls))
        calls.draw(DEFAULT_CALLS if options.limit is None else options.limit)
        calls.freeze()

    def answer(self, calls: Calls, options: Options) -> Answered:
        addresses = [*filter(None, [self.against]), self.candidate]
        requests = write_requests(calls, addresses)
        replayed = replay(requests, addresses, self.pace)
        reader = AnswerReader(calls, requests, self.rows_from)
        *again, candidate = (reader.beside_calls(one, at) for at, one in enumerate(replayed))
        calls.leave_out("not_sent", f"SELECT call FROM {calls.view} ANTI JOIN {candidate.view} USING (call)")
        unasked = f"SELECT count(*) FROM {calls.view} ANTI JOIN {candidate.view} USING (n)"
        if added := calls.workspace.row(unasked)[0]:
            calls.note(f"Left out: {counted(added, 'row')} that the current model added to its ranking.")
        # A second try tells a call that the candidate can't answer from one that failed by chance.
        failed = sorted(replayed[-1].failed.difference(*(one.failed for one in replayed[:-1])))[:MAX_AGAIN]
        repeated = reader.count_failed(replay(requests, addresses, self.pace, failed)[0]) if failed else 0
        if not again:
            return Answered([calls.rows, candidate], calls.logged_failures, (repeated, len(failed)), True)
        if len(replayed[0].failed) == calls.count:
            (cause,) = calls.workspace.row(f"SELECT mode(split_part(error, ': ', 1)) FROM {again[0].view}")
            raise SetupError(
                f"the server of --against failed all {counted(calls.count, 'call')}, with {cause}"
            )
        # A call that both fail says nothing of either.
        failures = len(replayed[0].failed - replayed[1].failed), calls.count
        calls.leave_out("current_failed", f"SELECT call FROM {again[0].view} WHERE error NOTNULL")
        return Answered([*again, candidate], failures, (repeated, len(failed)), True, True)


@dataclass
class BatchJob:
    """A file of the candidate's predictions."""

    file: PredictionsFile

    def choose(self, calls: Calls, options: Options) -> None:
        """Narrow the calls down to those that the file has."""
        self._predictions = Predictions(calls, self.file)
        if not options.keeps_versions:
            calls.keep_main_version()
        calls.draw(options.limit or 0)
        calls.freeze()
        if calls.workspace.row(f"FROM ({redacted_calls(calls)}) LIMIT 1"):
            calls.note(
                f"{WARNING} redaction changed some of these calls. If the batch job read them from the "
                "store, the candidate saw less than the current model did."
            )

    def answer(self, calls: Calls, options: Options) -> Answered:
        return Answered([calls.rows, self._predictions.beside_calls(options.is_ranking)], (0, calls.count))
