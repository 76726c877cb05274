"""The command that removes a person from a store."""

import functools
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from inferlog.agents.logs.settings import tables_of
from inferlog.pipeline.admin.erasure.ids import read_ids
from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.catalog.rewrites import REWRITES
from inferlog.pipeline.cli.failures import EXPECTED
from inferlog.pipeline.cli.options import AsJson, Config, StoreUrl
from inferlog.pipeline.cli.tables import Models
from inferlog.pipeline.errors import SetupError, Stop
from inferlog.pipeline.observe.progress import console, progress
from inferlog.pipeline.settings import Settings, load_settings
from inferlog.pipeline.store.store import open_store
from inferlog.pipeline.store.user_files import open_input, without_secrets
from inferlog.pipeline.tables.extra import require_extra
from inferlog.schemas.journal.commit_pb2 import Commit

if TYPE_CHECKING:
    from inferlog.pipeline.admin.erasure.erasure import Erasure, Receipt


def erase(
    store: StoreUrl,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=VALUE",
            help="Erase matching rows, such as request.user_id=u17. Repeat it for more values.",
        ),
    ] = None,
    ids: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Erase the calls or examples whose ids this file lists."),
    ] = None,
    model: Models = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and erase nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask for confirmation.")] = False,
    block: Annotated[
        bool | None,
        typer.Option(
            "--block/--unblock",
            help="Keep future matching calls out too, or stop doing so.",
            show_default=False,
        ),
    ] = None,
    receipt: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a JSON record of the erasure.")
    ] = None,
    no_key: Annotated[
        bool,
        typer.Option("--no-key", help="Run without the HMAC key, because inferlog did not hash this field."),
    ] = False,
    broker: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Also count the records in Kafka that are not yet stored."),
    ] = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Permanently remove matching rows from logs, tables, labels and training sets, and keep them out."""
    require_extra()
    from inferlog.pipeline.admin.erasure.erasure import Erasure, make_receipt
    from inferlog.pipeline.admin.erasure.search import Search
    from inferlog.pipeline.admin.erasure.target import Target
    from inferlog.pipeline.query.tables import Tables

    settings = load_settings(config, broker=broker)
    holders = [path for one in settings.models.values() if (path := getattr(one, "rows_from", None))]
    field, values = _wanted(where or [], ids, settings)
    if not values or "" in values:
        raise SetupError("there is no value to erase, or an empty one")
    target = Target(field, values, key := settings.read_hmac_key(if_given=True), holders)
    if receipt and (receipt.is_dir() or not receipt.parent.is_dir()):
        raise typer.BadParameter("expected a file in a folder that exists", param_hint="--receipt")
    catalog = Catalog(open_store(store, settings.storage))
    tables = functools.cache(lambda: Tables(catalog.store, settings.storage, console.print))
    bar = progress("files")
    task = bar.add_task("searching", total=None)
    is_empty, named = not catalog.journals(), tuple(sorted(set(model or ())))
    models = tables().models(_spellings(named, tables().models())) if named and not is_empty else list(named)
    erasure = Erasure(
        catalog, tables, Search(target, models, catalog.store.read), key, lambda n: bar.advance(task, n)
    )
    erasure.log.refresh()
    if key:  # hashes under a second key would stop every worker
        erasure.log.check_key()
    unblocks = dict(erasure.log.blocks(target, named)) if block is False else {}
    if block is False and not unblocks:
        raise SetupError("no block has these values; give the field, --model and the key as for the block")
    with bar:
        if not dry_run:
            erasure.prepare()
        erasure.find()
    earlier = catalog.rewrites.done
    is_first = all(one.field != target.field for one in earlier)
    _check_search(erasure, no_key, is_first, is_typed=bool(where))
    if is_empty:
        console.print(f"No worker has committed anything to {catalog.store.url()}. Is it the right store?")
    made = make_receipt(erasure, catalog.store.url(), None, [])
    if not dry_run:
        if (made.rows or block or is_empty) and not yes:
            _confirm(
                [*made.summary(), f"what workers have yet to commit, up to {'--unblock' if block else 'now'}"]
            )
        bar.reset(task, description="erasing")
        with bar:
            erasure.begin(named, bool(block), unblocks)
            done = [rewrite for rewrite in (erasure.resumed, erasure.rewrite()) if rewrite]
            cleaned = erasure.clean_tables()
            erasure.end()
        made = make_receipt(erasure, made.store, done, cleaned)
    made.uncommitted_records = _uncommitted(settings, list(erasure.last_commits.values()))
    text = msgspec.json.format(msgspec.json.encode(made)).decode()
    print(text if as_json else "\n  ".join([_verdict(made), *made.summary()]))
    if not (made.rows or is_first or made.unfinished):
        number = max(at for at, one in enumerate(earlier) if one.field == target.field)
        url = catalog.store.url(f"{REWRITES}/{number}.json")
        console.print(
            f"If an earlier run erased these rows: {url} lists the files of the last by this field."
        )
    for line in made.limits():
        console.print(line)
    if any(erasure.log.blocks(target, named)):
        console.print("Later calls are blocked too, until this is run with --unblock.")
    if receipt:
        receipt.write_text(text + "\n")


def _verdict(made: "Receipt") -> str:
    verdict = ("Would erase:" if made.dry_run else "Erased:") if made.rows else "Nothing matches."
    if not made.unfinished:
        return verdict
    warning = "An earlier erasure is unfinished, so rows may be left. If it is not running, run it again."
    return warning if made.dry_run and not made.rows else f"{warning}\n{verdict}"


def _spellings(names: Sequence[str], stored: list[str]) -> Iterator[str]:
    """Yield the stored models that each name means, as in redaction: `churn` also means `Churn`."""
    for name in names:
        yield from [one for one in stored if tables_of([name], one, loosely=True)] or [name]


def _wanted(where: list[str], ids: str | None, settings: Settings) -> tuple[str, list[str]]:
    """Return the field to erase by, and its values. No message quotes a value."""
    if bool(where) == bool(ids):
        raise typer.BadParameter("give either --where or --ids")
    if ids:
        with open_input(ids, settings.storage) as file:
            return "id", read_ids(file, without_secrets(ids), console.print)
    pairs = [text.partition("=") for text in where]
    if not all(sign for _, sign, _ in pairs):
        raise typer.BadParameter("expected FIELD=VALUE", param_hint="--where")
    if len({field.strip() for field, _, _ in pairs}) > 1:
        raise typer.BadParameter(
            "one erasure takes one field; run it again for the next", param_hint="--where"
        )
    return pairs[0][0].strip(), [value for _, _, value in pairs]


def _check_search(erasure: "Erasure", no_key: bool, is_first: bool, is_typed: bool) -> None:
    """Refuse, or warn, where a search that found nothing could pass for a complete erasure."""
    search = erasure.search
    target, found = search.target, erasure.matches or erasure.table_rows
    given_hashed = all(re.fullmatch("[0-9a-f]{64}", value) for value in target.values)
    if search.looks_hashed and not (target.has_key or no_key or given_hashed):
        raise SetupError(
            f"{target.field} holds HMACs, so the erasure needs the workers' key: set INFERLOG_HMAC_KEY or "
            "hmac_key_file. If they are not inferlog's, give --no-key."
        )
    if is_typed and any(re.search(r"""^[\s='"]|\s$""", value) for value in target.unseen):
        raise SetupError(
            "a value that no row has begins with a quote, a space or `=`, or ends with a space, so nothing "
            "was erased. These count as part of it: write FIELD=VALUE, not SQL."
        )
    if search.looks_hashed and target.has_key and not (found or erasure.resumed):
        console.print(
            f"{target.field} holds HMACs. Under another key than the workers', nothing would match."
        )
    if not (search.field_seen or found or target.field == "id"):
        # An earlier run may have erased all that had it, and with no logs at all it may be yet to come.
        if is_first and (erasure.log_files or search.expired):
            raise SetupError(f"no log line has the field {target.field}; is it spelled as in the table?")
        console.print(f"No log line has the field {target.field}.")


def _uncommitted(settings: Settings, last_commits: list[Commit]) -> int | None:
    from inferlog.pipeline.kafka.offsets import partition_lags

    if "broker" not in settings.model_fields_set:
        return None
    try:
        unread = sum(max(lag.behind, 0) for lag in partition_lags(settings, last_commits))
        return unread + sum(len(commit.waiting) for commit in last_commits)
    except EXPECTED as error:  # the store can be cleaned all the same
        console.print(f"Kafka could not be asked: {error}")
        return None


def _confirm(lines: list[str]) -> None:
    console.print("\n  ".join(["This erases for good, also from the tables and their old versions:", *lines]))
    console.print("Go on? [y/N] ", end="")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Stop("nothing was erased; --yes erases without asking")
