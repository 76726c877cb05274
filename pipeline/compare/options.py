"""What the user says about a comparison's calls and outputs, and about how they are judged."""

from dataclasses import dataclass, field, replace

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation.metrics import metric_names
from inferlog.pipeline.evaluation.rule import OutputHints, Rule
from inferlog.pipeline.observe.counts import listed


@dataclass(frozen=True)
class Options:
    hints: OutputHints = field(default_factory=OutputHints)
    candidate_output: str | None = None
    candidate_threshold: float | None = None
    k: int | None = None
    metrics: tuple[str, ...] = ()  # that decide, in place of the task's own
    tolerance: float = 0.01
    limit: int | None = None
    trained_on: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()  # outputs
    keeps_versions: bool = False  # all of them, and not only the main one

    @property
    def candidate_hints(self) -> OutputHints:
        own = self.candidate_threshold
        return self.hints if own is None else replace(self.hints, threshold=own)

    @property
    def is_ranking(self) -> bool:
        return self.hints.task == "ranking"

    def check(self, rule: Rule | None, has_labels: bool, is_chat: bool) -> None:
        """Raise SetupError for an option that would do nothing."""
        hints = self.hints
        of_labels = {
            "--metric": self.metrics,
            "--k": self.k,
            "--positive": hints.positive,
            "--classes": hints.classes,
        }
        if not has_labels and (flag := next((name for name, value in of_labels.items() if value), None)):
            raise SetupError(f"{flag} does nothing, as these calls have no labels")
        if is_chat and (
            hints != OutputHints() or self.candidate_output or self.candidate_threshold is not None
        ):
            raise SetupError("for chats, the options for an output need --output, such as --output content")
        if rule and (odd := [name for name in self.metrics if name not in metric_names(rule)]):
            raise SetupError(
                f"--metric {odd[0]} is none of {rule.output}'s: {listed(metric_names(rule), 10)}"
            )
