"""The options that say which labels are read, and how an output is compared with them."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from inferlog.pipeline.settings import Settings

if TYPE_CHECKING:
    from inferlog.pipeline.evaluation.file import LabelFile


def _of_file(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="A file of labels")


LabelsFile = Annotated[
    str | None,
    typer.Option("--labels", metavar="FILE", help="CSV, JSONL or Parquet, in place of the store's labels."),
]
JoinOn = Annotated[
    str | None,
    typer.Option(metavar="FIELD", help="Compare the labels' ids with this field, such as request.order_id."),
]
LabelField = Annotated[
    str | None, typer.Option(metavar="NAME", help="The member to take, of labels that are objects.")
]
Output = Annotated[
    str | None, typer.Option(metavar="NAME", help="The output to judge, if the model has several.")
]
Task = Annotated[
    Literal["classes", "scores", "numbers"] | None,
    typer.Option(help="What the output is; told from the values unless set."),
]
Positive = Annotated[
    str | None, typer.Option(metavar="CLASS", help="The class that a score, precision and recall are of.")
]
Threshold = Annotated[
    float | None, typer.Option(help="The lowest score that means the positive class; 0.5 unless set.")
]
Classes = Annotated[
    str | None, typer.Option(metavar="A,B,C", help="In the order of a list of scores; 0,1,2… unless set.")
]
IdColumn = Annotated[str | None, _of_file("NAME", "id unless set.")]
RowColumn = Annotated[str | None, _of_file("NAME", "row unless set.")]
LabelColumn = Annotated[str | None, _of_file("NAME", "label unless set.")]
TimeColumn = Annotated[str | None, _of_file("NAME", "time unless set.")]
TimeFormat = Annotated[str | None, _of_file("FORMAT", "For times that are not ISO 8601, such as %d/%m/%Y.")]
DecimalMark = Annotated[Literal[".", ","] | None, _of_file("MARK", "For numbers such as 1,234: . or ,")]


def label_file(url: str | None, settings: Settings, model: str | None, *spelling: Any) -> "LabelFile | None":
    """`spelling` has the six options above, in their order."""
    from inferlog.pipeline.evaluation.file import LabelFile, Spelling

    if url is None and any(spelling):
        raise typer.BadParameter("the options for columns, times and numbers need a file of labels")
    return None if url is None else LabelFile(url, settings.storage, model, Spelling(*spelling))


def listed(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]
