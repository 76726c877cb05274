"""The command that removes a person from a store."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from inferlog.agents.logs.settings import tables_of
from inferlog.pipeline.admin.erasure.ids import read_ids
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

if TYPE_CHECKING:
    from inferlog.pipeline.admin.erasure.erasure import Erasure


def erase(
    store: StoreUrl,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=VALUE", help="Such as request.user_id=u17. Repeat it for more values."),
    ] = None,
    ids: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Ids of calls or examples: a list, or CSV."),
    ] = None,
    model: Models = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask.")] = False,
    receipt: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the receipt there, as JSON.")
    ] = None,
    no_key: Annotated[
        bool, typer.Option("--no-key", help="The field's values look like HMACs, but are not ours.")
    ] = False,
    broker: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Count the records that are not yet committed.")
    ] = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Remove matching rows for good from logs, tables, dead letters, shards and snapshots."""
    require_extra()
    from inferlog.pipeline.admin.erasure.erasure import Erasure, make_receipt
    from inferlog.pipeline.admin.erasure.search import Search
    from inferlog.pipeline.admin.erasure.target import Target
    from inferlog.pipeline.query.tables import Tables

    settings = load_settings(config, broker=broker)
    holders = [path for one in settings.models.values() if (path := getattr(one, "rows_from", None))]
    target = Target(*_wanted(where or [], ids, settings), settings.read_hmac_key(if_given=True), holders)
    if receipt and (receipt.is_dir() or not receipt.parent.is_dir()):
        raise typer.BadParameter("expected a file in a folder that exists", param_hint="--receipt")
    tables = Tables(open_store(store, settings.storage), settings.storage, console.print)
    bar = progress("files")
    task = bar.add_task("searching", total=None)
    models = tables.models(_spellings(model, tables.models())) if model else []
    search = Search(target, models, tables.store.read)
    erasure = Erasure(tables, search, lambda n: bar.advance(task, n))
    with bar:
        if not dry_run:
            erasure.prepare()
        erasure.find()
    earlier = tables.catalog.rewrites.done
    is_first = all(one.field != target.field for one in earlier)
    _check_search(erasure, no_key, is_first, is_typed=bool(where))
    uncommitted = _uncommitted(settings, erasure)
    made = make_receipt(erasure, tables.store.url(), None, [])
    if not dry_run:
        if made.rows and not yes:
            _confirm(list(made.summary()))
        bar.reset(task, description="erasing")
        with bar:
            done = [rewrite for rewrite in (erasure.resumed, erasure.rewrite()) if rewrite]
            made = make_receipt(erasure, made.store, done, erasure.clean_tables())
    made.uncommitted_records = uncommitted
    text = msgspec.json.format(msgspec.json.encode(made)).decode()
    verdict = ("Would erase:" if dry_run else "Erased:") if made.rows else "Nothing matches."
    print(text if as_json else "\n  ".join([verdict, *made.summary()]))
    if not (made.rows or is_first):
        number = max(at for at, one in enumerate(earlier) if one.field == target.field)
        url = tables.store.url(f"{REWRITES}/{number}.json")
        console.print(
            f"If an earlier run erased these rows: {url} lists the files of the last by this field."
        )
    for line in made.limits():
        console.print(line)
    if receipt:
        receipt.write_text(text + "\n")


def _spellings(names: list[str], stored: list[str]) -> Iterator[str]:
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
        if is_first:  # else an earlier run may have erased all that had it
            raise SetupError(f"no log line has the field {target.field}; is it spelled as in the table?")
        console.print(f"No log line has the field {target.field}.")


def _uncommitted(settings: Settings, erasure: "Erasure") -> int | None:
    from inferlog.pipeline.kafka.offsets import partition_lags

    if "broker" not in settings.model_fields_set:
        return None
    try:
        unread = sum(max(lag.behind, 0) for lag in partition_lags(settings, erasure.last_commits))
        return unread + sum(len(commit.waiting) for commit in erasure.last_commits)
    except EXPECTED as error:  # the store can be cleaned all the same
        console.print(f"Kafka could not be asked: {error}")
        return None


def _confirm(lines: list[str]) -> None:
    console.print("\n  ".join(["This erases for good, also from the tables and their old versions:", *lines]))
    console.print("Go on? [y/N] ", end="")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Stop("nothing was erased; --yes erases without asking")
