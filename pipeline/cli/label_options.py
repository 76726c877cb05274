"""The flags that say which calls and labels a command reads, and how an output is compared with a label.

Each class is a group for `with_flag_groups`. What needs `inferlog[tables]` is imported only when it is used.
"""

from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from inferlog.agents.logs.settings import settings_of
from inferlog.pipeline.cli.options import Since, Until, split_commas, time_range
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.tables.extra import require_extra

if TYPE_CHECKING:
    from inferlog.pipeline.evaluation.file import LabelFile
    from inferlog.pipeline.evaluation.rule import OutputHints
    from inferlog.pipeline.query.selection import Selection


def _of_file(metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel="A file of labels")


@dataclass
class LabelFileFlags:
    """How a file of labels names its columns and writes its cells."""

    id_column: Annotated[str | None, _of_file("NAME", "id unless set.")] = None
    row_column: Annotated[str | None, _of_file("NAME", "row unless set.")] = None
    label_column: Annotated[str | None, _of_file("NAME", "label unless set.")] = None
    time_column: Annotated[str | None, _of_file("NAME", "time unless set.")] = None
    time_format: Annotated[
        str | None, _of_file("FORMAT", "For times that are not ISO 8601, such as %d/%m/%Y.")
    ] = None
    decimal: Annotated[Literal[".", ","] | None, _of_file("MARK", "For numbers such as 1,234: . or ,")] = None
    no_header: Annotated[
        bool, _of_file(None, "The CSV has no header: id and label, or columns named 1, 2, 3…", "--no-header")
    ] = False

    def open(self, url: str | None, settings: Settings, model: str | None) -> "LabelFile | None":
        """Return a reader for the file at `url`, or None if there is no URL."""
        from inferlog.pipeline.evaluation.file import FileOptions, LabelFile

        if url is None and any(astuple(self)):
            raise typer.BadParameter("the options for columns, times and numbers need a file of labels")
        return None if url is None else LabelFile(url, settings.storage, model, FileOptions(*astuple(self)))


@dataclass
class SelectionFlags:
    """Which calls are read, and where their labels come from."""

    file_flags: LabelFileFlags
    since: Since = None
    until: Until = None
    labels: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="CSV, JSONL or Parquet, in place of the store's labels."),
    ] = None
    join_on: Annotated[
        str | None,
        typer.Option(
            metavar="FIELD", help="Compare the labels' ids with this field, such as request.order_id."
        ),
    ] = None
    label_field: Annotated[
        str | None, typer.Option(metavar="NAME", help="The member to take, of labels that are objects.")
    ] = None

    def selection(self, model: str, settings: Settings) -> "Selection":
        """Return the model's calls and labels that these flags select."""
        require_extra()
        from inferlog.pipeline.query.labels import LabelSource
        from inferlog.pipeline.query.selection import Selection

        file = self.file_flags.open(self.labels, settings, model)
        labels = LabelSource(
            file, self.join_on, self.label_field, settings_of(settings.models, model).sample_salt
        )
        return Selection(model, time_range(self.since, self.until), labels=labels)


@dataclass
class OutputFlags:
    """Which output is judged, and what its values mean."""

    output: Annotated[
        str | None, typer.Option(metavar="NAME", help="The output to judge, if the model has several.")
    ] = None
    task: Annotated[
        Literal["classes", "scores", "numbers"] | None,
        typer.Option(help="What the output is; told from the values unless set."),
    ] = None
    positive: Annotated[
        str | None, typer.Option(metavar="CLASS", help="The class that a score, precision and recall are of.")
    ] = None
    threshold: Annotated[
        float | None, typer.Option(help="The lowest score that means the positive class; 0.5 unless set.")
    ] = None
    classes: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="In the order of a list of scores; 0,1,2… unless set.")
    ] = None

    def hints(self) -> "OutputHints":
        """Return the flags as `find_rule` takes them."""
        from inferlog.pipeline.evaluation.rule import OutputHints

        classes = tuple(split_commas(self.classes))
        return OutputHints(self.output, self.task, self.positive, self.threshold, classes)
