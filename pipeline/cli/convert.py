"""Commands on files: send, shape, encode, cat and journal."""

import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
import typer

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.cli.options import (
    Again,
    BrokerAddress,
    Config,
    InputFile,
    LabelFileFlags,
    ShardOutput,
    check_name,
    split_commas,
    with_flag_groups,
)
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.local.offline import run_offline
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.observe.progress import console
from inferlog.pipeline.settings import Settings, load_settings
from inferlog.pipeline.store.store import open_store
from inferlog.pipeline.store.user_files import (
    check_apart,
    checksum,
    lines_of,
    open_input,
    open_output,
    read_lines,
    without_secrets,
)
from inferlog.pipeline.streams import STREAMS
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.kinds import Kind
from inferlog.schemas.journal import tfrecord
from inferlog.schemas.journal.commit import as_dict, decode_segment

if TYPE_CHECKING:
    from inferlog.pipeline.imports.examples import ExampleFile
    from inferlog.pipeline.imports.table import TableOptions

AnyFile = Annotated[str, typer.Argument(metavar="FILE", help="A path, a URL, or - for standard input.")]
DatasetName = Annotated[
    str | None,
    typer.Option(
        "--dataset", metavar="NAME", callback=check_name, help="The dataset for examples that name none."
    ),
]


def _of_examples(metavar: str | None, text: str, *names: str, **limits: Any) -> Any:
    panel = "Example files"
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=panel, **limits)


def _of_predictions(text: str) -> Any:
    return typer.Option(metavar="A,B", help=text, rich_help_panel="Past predictions in CSV or Parquet")


@dataclass
class ExampleFlags:
    """Which parts of a table's or a libsvm file's rows are their features and labels."""

    features: Annotated[
        str | None,
        _of_examples("A,B", "The CSV or Parquet columns to use as features.", show_default="all others"),
    ] = None
    no_label: Annotated[bool, _of_examples(None, "The rows have no labels.", "--no-label")] = False
    width: Annotated[
        int | None,
        _of_examples(
            "N", "The number of features in a libsvm file.", show_default="the dataset's, or detected", min=1
        ),
    ] = None
    index_base: Annotated[
        int | None,
        _of_examples(
            "0|1", "A libsvm file's first index.", show_default="0 if it occurs, else 1", min=0, max=1
        ),
    ] = None

    def read(
        self,
        stream: io.BufferedReader,
        name: str,
        dataset: str | None,
        settings: Settings,
        table: "TableOptions",
    ) -> "ExampleFile | None":
        """Return the examples of a CSV, Parquet or libsvm file, or None if the file is of another kind."""
        from inferlog.pipeline.imports.examples import KINDS, ExampleFile, ExampleOptions
        from inferlog.pipeline.imports.table import TableOptions, table_kind

        if (kind := table_kind(stream.peek())) not in KINDS:
            if self != ExampleFlags() or table != TableOptions():
                raise DataError(f"{name}: these options need CSV, Parquet or libsvm, but the file is {kind}")
            return None
        if dataset is None:
            raise SetupError(f"{name} is {kind}, which names no dataset; give --dataset")
        options = ExampleOptions(
            table, split_commas(self.features), self.no_label, self.width, self.index_base
        )
        examples = ExampleFile(stream, name, kind, dataset, settings.datasets, options)
        for note in examples.notes:
            console.print(note)
        return examples


def _refuse(why: str, **flags: object) -> None:
    """Raise a usage error if one of these flags was given, since it would do nothing."""
    for name, value in flags.items():
        if value is not None and value is not False:
            raise typer.BadParameter(why, param_hint="--" + name.replace("_", "-"))


@with_flag_groups
def send(
    kind: Annotated[
        Literal["events", "examples", "labels"], typer.Argument(metavar="events|examples|labels")
    ],
    file: AnyFile,
    file_flags: LabelFileFlags,
    example_flags: ExampleFlags,
    outputs: Annotated[
        str | None,
        _of_predictions(
            "Import past predictions, with these columns as the outputs. "
            "Id, time and label columns are used only if flags name them."
        ),
    ] = None,
    text_columns: Annotated[
        str | None, _of_predictions("With --outputs, keep these columns as text.")
    ] = None,
    dataset: DatasetName = None,
    form: Annotated[
        Literal["jsonl", "data-capture"],
        typer.Option(
            "--format",
            metavar="FORMAT",
            help="Use data-capture for SageMaker Data Capture files. Other formats are detected.",
        ),
    ] = "jsonl",
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", callback=check_name, help="The model for predictions and labels that name none."
        ),
    ] = None,
    sample_pct: Annotated[
        float | None,
        typer.Option(metavar="PCT", help="The percentage of calls that SageMaker captured."),
    ] = None,
    again: Again = False,
    broker: BrokerAddress = None,
    config: Config = None,
) -> None:
    """Send a JSONL, CSV or Parquet file to Kafka. Examples may also be in libsvm or a shard."""
    from inferlog.pipeline.capture.files import send_data_capture
    from inferlog.pipeline.evaluation.send import send_labels
    from inferlog.pipeline.imports.predictions import Predictions
    from inferlog.pipeline.imports.table import TableOptions

    if sample_pct is not None and not (form == "data-capture" and 0 < sample_pct <= 100):
        raise typer.BadParameter(
            "it goes with --format data-capture, and is above 0 and at most 100", param_hint="--sample-pct"
        )
    if kind != "examples":
        _refuse("only examples take it", dataset=dataset, **asdict(example_flags))
    if kind != "events" or form != "jsonl" or outputs is None:
        _refuse("it goes with events and --outputs", outputs=outputs, text_columns=text_columns)
    settings, flags = load_settings(config, broker=broker), asdict(file_flags)
    if form == "data-capture":
        if kind != "events" or model is None:
            raise typer.BadParameter("data-capture goes with events and --model", param_hint="--format")
        _refuse("data-capture has no columns", **flags)
        return send_data_capture(settings, read_lines(file, settings.storage), model, sample_pct)
    if kind == "labels" and (labels := file_flags.open(file, settings, model)):
        sent = send_labels(settings, labels)
        return print(f"Sent {counted(sent, 'label')} to {settings.labels.topics[0]}.", *labels.notes())
    shared = "id_column", "label_column", "time_column", "time_format", "decimal", "no_header"
    given = {name.removesuffix("_column"): flags[name] for name in shared}
    table = TableOptions(**given, text=tuple(split_commas(text_columns)))
    _refuse("only labels take it", **{name: value for name, value in flags.items() if name not in shared})
    if kind == "examples":
        _refuse("examples don't take it", model=model, time_column=table.time, time_format=table.time_format)
        _send_examples(settings, file, dataset, example_flags, table, again)
    elif outputs is None:
        _refuse("it goes with --outputs, for past predictions in CSV or Parquet", model=model, **flags)
        _send_events(settings, file, again)
    elif model is None or not split_commas(outputs):
        raise typer.BadParameter("it needs the name of a column, and --model", param_hint="--outputs")
    else:
        predictions = Predictions(file, settings.storage, model, split_commas(outputs), table)
        print(predictions.send(settings, again), *predictions.notes)


def _send_events(settings: Settings, file: str, again: bool) -> None:
    from inferlog.pipeline.imports.table import table_kind

    def lines() -> Iterator[tuple[str, bytes]]:
        with open_input(file, settings.storage) as stream:
            name = without_secrets(file)
            if (kind := table_kind(stream.peek())) in (Kind.CSV, Kind.PARQUET):
                raise DataError(
                    f"{name}: the file is {kind}; for past predictions, give --model and --outputs"
                )
            yield from ((f"line {number}", line) for number, line in lines_of(stream, name))

    _send(settings, "event", lines(), None if again else checksum(file, settings.storage))


def _send_examples(
    settings: Settings,
    file: str,
    dataset: str | None,
    flags: ExampleFlags,
    table: "TableOptions",
    again: bool,
) -> None:
    from inferlog.pipeline.training.shards import read_examples

    with open_input(file, settings.storage) as stream:
        name = without_secrets(file)
        if examples := flags.read(stream, name, dataset, settings, table):
            return _send(
                settings, "example", examples, None if again else examples.checksum, dataset, every=True
            )
        values = read_examples(stream, name, dataset, settings.datasets)
        _send(settings, "example", values, None if again else checksum(file, settings.storage), dataset)


def _send(
    settings: Settings,
    kind: str,
    values: Iterable[tuple[str, bytes]],
    content: str | None,
    dataset: str | None = None,
    every: bool = False,
) -> None:
    """Send events or examples. With `content`, a checksum, workers know them if they are sent again."""
    from inferlog.pipeline.kafka.send import Message, send_all, stamped

    topic = settings.of(next(s.name for s in STREAMS.values() if s.messages == kind + "s")).topics[0]
    messages: Iterator[Message] = (Message(place, value) for place, value in values)
    if content:
        messages = stamped(settings, topic, messages, content, dataset, every=every)
    print(f"Sent {counted(send_all(settings, topic, messages), kind)} to {topic}.")


def shape(file: InputFile, config: Config = None) -> None:
    """Print the log lines that a worker would write for a file of events."""
    from inferlog.agents.logs.shaping import LogShaper

    settings = load_settings(config)
    agent = LogShaper(settings.models, settings.read_hmac_key())
    rejected = run_offline(agent, read_lines(file, settings.storage), sys.stdout.buffer, console.print)
    agent.models.warn_of_idle_rules()
    if rejected:
        raise typer.Exit(1)


@with_flag_groups
def encode(
    file: AnyFile,
    output: ShardOutput,
    flags: ExampleFlags,
    dataset: DatasetName = None,
    label_column: Annotated[
        str | None, _of_examples("NAME", "The column of labels.", show_default="label, or 1 without a header")
    ] = None,
    id_column: Annotated[str | None, _of_examples("NAME", "The column of ids.", show_default="id")] = None,
    decimal: Annotated[
        Literal[".", ","] | None, _of_examples("MARK", "The decimal mark, a point or a comma.")
    ] = None,
    no_header: Annotated[
        bool, _of_examples(None, "The CSV has no header. Columns are named 1, 2, 3…", "--no-header")
    ] = False,
    config: Config = None,
) -> None:
    """Convert examples in JSONL, CSV, Parquet or libsvm to one shard (a RecordIO file for training)."""
    from inferlog.agents.training.examples import ExampleEncoder
    from inferlog.pipeline.imports.table import TableOptions
    from inferlog.pipeline.training.shards import in_dataset

    settings, name = load_settings(config), without_secrets(file)
    check_apart([output], [file], settings.storage)
    table = TableOptions(id_column, label_column, decimal=decimal, no_header=no_header)
    count, unnamed = 0, False

    def lines() -> Iterator[tuple[int, bytes]]:
        nonlocal count, unnamed
        with open_input(file, settings.storage) as stream:
            # A shard names no dataset, so a table needs one only for its settings.
            if examples := flags.read(stream, name, dataset or "*", settings, table):
                numbered: Iterable[tuple[int, bytes]] = enumerate((text for _, text in examples), 1)
            else:
                numbered = in_dataset(lines_of(stream, name), dataset)
            for number, line in numbered:
                count, unnamed = count + 1, b'"dataset"' not in line
                yield number, line

    with nullcontext(sys.stdout.buffer) if output == "-" else open_output(output, settings.storage) as shard:
        rejected = run_offline(ExampleEncoder(settings.datasets), lines(), shard, console.print)
        if rejected == count:
            raise DataError(
                f"{f'all {count} rejected' if count else 'no examples'}, so {output} was left alone"
                + ("; --dataset names the dataset of lines that have none" if unnamed else "")
            )
    if rejected:
        raise DataError(f"{rejected} rejected; the other examples were written")


def cat(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders, URLs, or -.")],
    config: Config = None,
) -> None:
    """Print a store's logs, dead letters, journal files or shards as JSONL."""
    from inferlog.pipeline.admin.cat import print_path

    storage = load_settings(config).storage
    for path in paths:
        print_path(path, storage, sys.stdout.buffer)


def journal(
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="A folder of journal_N files, or a whole store.")
    ],
    as_hex: Annotated[
        bool, typer.Option("--hex", help="Print each record in hex, without decoding it.")
    ] = False,
    config: Config = None,
) -> None:
    """Print the journal, the store's record of commits, as JSONL."""
    catalog = Catalog(open_store(folder, load_settings(config).storage))
    found = catalog.journals() or [catalog.journal_in("")]
    if not any(one.numbers() for one in found):
        raise SetupError(f"{folder} holds no journal_N files, and is no store with a _journal folder")
    for one in found:
        for url, segment in one.segments():
            if as_hex:
                for payload in tfrecord.read_frames(segment, url):
                    print(payload.hex())
            else:
                for commit in decode_segment(segment, url):
                    print(msgspec.json.encode(as_dict(commit)).decode())
