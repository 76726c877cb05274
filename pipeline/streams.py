"""What a stream is. All that differs between streams outside their agents is in this table."""

from dataclasses import dataclass
from typing import Literal

from inferlog.schemas.errors import Reason


@dataclass(frozen=True)
class Stream:
    name: str  # of its agent's folder, its settings, its folder in the store, and the end of its group's id
    messages: str  # what its records are called
    topic: str  # the default
    subject: str  # what its files are grouped by
    suffix: str
    reasons: tuple[Reason, ...]  # for which its agent rejects a record, the usual one first
    is_optional: bool = False  # unless `agent` names it, a worker that can't read it runs without it

    @property
    def agent_module(self) -> str:
        """Named and not imported, since only a worker needs Faust."""
        return f"inferlog.agents.{self.name}.agent"

    @property
    def holds_lines(self) -> bool:
        return self.suffix == ".jsonl"


_EVENT_REASONS: tuple[Reason, ...] = ("bad_event", "no_data", "no_end", "bad_request", "missing_batch_size")
LOGS = Stream("logs", "events", "inference-events", "model", ".jsonl", _EVENT_REASONS)
TRAINING = Stream("training", "examples", "training-examples", "dataset", ".pbr", ("bad_example",))
LABELS = Stream("labels", "labels", "inference-labels", "model", ".jsonl", ("bad_label",), is_optional=True)
STREAMS = {stream.name: stream for stream in (LOGS, TRAINING, LABELS)}
AgentName = Literal["logs", "training", "labels"]
# The kind and the folder of the files that hold what any stream rejected.
DEAD_LETTERS = "dead-letters"
