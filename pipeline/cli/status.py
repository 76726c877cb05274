"""The status command."""

import time
from typing import Annotated

import typer

from inferlog.pipeline.cli.options import AsJson, Config, LagBroker, Since, StoreUrl, Until, time_range
from inferlog.pipeline.observe.progress import progress
from inferlog.pipeline.settings import load_settings

_DAY_MS = 86_400_000
_WATCH_SECONDS = 5
_PIPE_COLUMNS = 1000  # a row that is folded can't be found by grep


def status(
    store: StoreUrl,
    since: Since = None,
    until: Until = None,
    broker: LagBroker = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until Ctrl-C.")] = False,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Show what was committed per model and dataset, in the last 24 hours unless set."""
    from rich.console import Console
    from rich.live import Live

    from inferlog.pipeline.admin.status import Status, as_tables, json_text
    from inferlog.pipeline.kafka.offsets import partition_lags
    from inferlog.pipeline.store.store import open_store

    settings, now_ms = load_settings(config, broker=broker), int(time.time() * 1000)
    if since is None:
        since = max((now_ms if until is None else min(until, now_ms)) - _DAY_MS, 0)
    elif since > now_ms:
        raise typer.BadParameter("--since lies in the future")
    found = Status(open_store(store, settings.storage), time_range(since, until))
    with progress("commits") as bar:
        task = bar.add_task("Reading the journals", total=None)
        found.refresh(lambda: bar.advance(task))
    output = Console()
    if not output.is_terminal:
        output.width = _PIPE_COLUMNS
    live = Live(console=output, auto_refresh=False)
    try:
        while True:
            lags = partition_lags(settings, found.last_commits.values()) if broker else None
            if as_json:
                print(json_text(found, lags), flush=True)
            elif watch and output.is_terminal:
                live.start()
                live.update(as_tables(found, lags, output.width), refresh=True)
            else:
                output.print(as_tables(found, lags, output.width))
            if not watch:
                return
            time.sleep(_WATCH_SECONDS)
            found.refresh()
    except KeyboardInterrupt:
        if not watch:
            raise
    finally:
        live.stop()
