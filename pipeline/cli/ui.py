"""The command ui, which serves a store in a browser."""

import asyncio
import secrets
import signal
from pathlib import Path
from typing import Annotated

import typer
from yarl import URL

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.cli.options import Config, StoreUrl, read_token
from inferlog.pipeline.observe.progress import console
from inferlog.pipeline.settings import load_settings
from inferlog.pipeline.store.store import open_store
from inferlog.pipeline.tables.extra import require_extra


def ui(
    store: StoreUrl,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes a free one.")] = 8765,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. Any address but loopback needs a token.")
    ] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name that browsers use for this server. It needs a token too."),
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Require this token, in place of a random one.")
    ] = None,
    config: Config = None,
) -> None:
    """Show the store's models, reports and calls in a browser."""
    require_extra()
    from inferlog.pipeline.ui.access import Access, is_loopback
    from inferlog.pipeline.ui.reader import Reader
    from inferlog.pipeline.ui.server import serving

    settings = load_settings(config)
    opened = open_store(store, settings.storage)
    Catalog(opened).required_journals()  # so that a mistyped store is an error here, and not on each page
    reader = Reader(
        opened, settings, (opened.url(), *(("--config", str(config.resolve())) if config else ()))
    )
    made_token = None if token_file or (is_loopback(host) and not allow_host) else secrets.token_urlsafe(24)
    access = Access(read_token(token_file) if token_file else made_token, [host, *(allow_host or ())])

    async def serve() -> None:
        stopped = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
        async with serving(reader, access, host, port) as bound:
            name = allow_host[0] if allow_host else {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
            query = {"token": made_token} if made_token else {}
            print(URL.build(scheme="http", host=name, port=bound, path="/", query=query), flush=True)
            console.print(
                "Open that address in a browser"
                + (", with ?token= and the file's token after it" if token_file else "")
                + ". Ctrl-C stops the server."
            )
            await stopped.wait()

    asyncio.run(serve())
