"""The HTTP server: a route for each page, whose work is done on a thread."""

import asyncio
import mimetypes
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import filetype
from aiohttp import web
from aiohttp.typedefs import Handler

from inferlog.pipeline.observe.server import binding
from inferlog.pipeline.ui.access import Access, add_headers
from inferlog.pipeline.ui.address import Address
from inferlog.pipeline.ui.call import PICTURES, call_page, stored_file
from inferlog.pipeline.ui.calls import calls_csv, calls_page, find_id
from inferlog.pipeline.ui.failures import refusal_for
from inferlog.pipeline.ui.jobs import Jobs
from inferlog.pipeline.ui.models import Busy, Reports
from inferlog.pipeline.ui.reader import Reader, Reading, Refusal
from inferlog.pipeline.ui.templating import STATIC, render_page

_THREADS, MAX_WAITING = 4, 32
_MAX_URL = 65_536
View = Callable[[Reading, Address], web.Response]


def _html(text: str, status: int = 200) -> web.Response:
    return web.Response(
        body=text.encode(errors="replace"), status=status, content_type="text/html", charset="utf-8"
    )


def _message(refusal: Refusal, address: Address, path: str = "") -> web.Response:
    """Return the page that says why there is no other. It keeps the form, to correct a mistake in."""
    page = render_page(
        "message", refusal=refusal, address=address, path=path, is_busy=isinstance(refusal, Busy)
    )
    return _html(page, refusal.status)


class Site:
    """The pages of one store."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._jobs = reader, Jobs(reader)
        self._reports, self._pool, self._waiting = (
            Reports(self._jobs),
            ThreadPoolExecutor(_THREADS, "page"),
            0,
        )

    def routes(self) -> list[web.RouteDef]:
        reports = self._reports
        views: dict[str, View] = {
            "/": lambda reading, address: _html(reports.all_models(reading, address)),
            "/model": lambda reading, address: _html(reports.one_model(reading, address)),
            "/calls": lambda reading, address: _html(calls_page(reading, reports, address)),
            "/call": lambda reading, address: _html(call_page(reading, reports, address)),
            "/calls.csv": self._csv,
            "/file": self._file,
            "/find": self._find,
        }
        pages = [web.get(path, self._handler(view)) for path, view in views.items()]
        return [*pages, web.get("/static/{name}", _static), web.get("/{other:.*}", _no_page)]

    def close(self) -> None:
        self._jobs.close()
        self._pool.shutdown()

    def _handler(self, view: View) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def handle(request: web.Request) -> web.Response:
            address = Address()
            try:
                address = Address.parse(request.query)
                if any(not value for name, value in request.query.items() if name != "value"):
                    # A form sends its empty boxes too, which would make the URL hard to read and to share.
                    return web.Response(status=303, headers={"Location": address.url(request.path)})
                return await self._in_thread(view, address)
            except Exception as error:
                return _message(refusal_for(error), address, request.path)

        return handle

    async def _in_thread(self, view: View, address: Address) -> web.Response:
        """Return the view's response. If the browser leaves first, its query is stopped."""
        if self._waiting >= MAX_WAITING:
            raise Refusal(503, "The server is busy", "Too many pages are being made. Try again in a moment.")
        reading = Reading(self._reader)
        work = self._pool.submit(view, reading, address)
        self._waiting += 1
        try:
            return await asyncio.wrap_future(work)
        finally:
            while not work.done():
                reading.stop()
                await asyncio.sleep(0.02)
            self._waiting -= 1

    def _csv(self, reading: Reading, address: Address) -> web.Response:
        headers = {"Content-Disposition": 'attachment; filename="calls.csv"'}
        file = calls_csv(reading, self._reports, address)
        return web.Response(body=file, content_type="text/csv", charset="utf-8", headers=headers)

    def _file(self, reading: Reading, address: Address) -> web.Response:
        data, media_type = stored_file(reading, self._reports, address)
        name = f"{address.sha256[:16]}.{filetype.guess_extension(data[:8192]) or 'bin'}"
        disposition = "inline" if media_type in PICTURES else "attachment"
        headers = {
            "Content-Disposition": f'{disposition}; filename="{name}"',
            "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; sandbox",
        }
        return web.Response(body=data, content_type=media_type, headers=headers)

    def _find(self, reading: Reading, address: Address) -> web.Response:
        if len(found := find_id(reading, self._reports, address)) == 1:
            return web.Response(status=303, headers={"Location": found[0][1]})
        return _html(render_page("found", address=address, found=found, notes=reading.notes))


async def _static(request: web.Request) -> web.Response:
    if (name := request.match_info["name"]) not in STATIC:
        return await _no_page(request)
    headers = {"Cache-Control": "private, max-age=31536000, immutable"}
    return web.Response(
        body=STATIC[name], content_type=mimetypes.guess_type(name)[0], charset="utf-8", headers=headers
    )


async def _no_page(_: web.Request) -> web.Response:
    return _message(Refusal(404, "No such page", "Start again from the list of models."), Address())


@asynccontextmanager
async def serving(reader: Reader, access: Access, host: str, port: int) -> AsyncIterator[int]:
    """Serve the pages during the block, and yield the port. With the port 0, a free one is taken."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        return await access.guard(request, handler)

    app, site = web.Application(middlewares=[guard]), Site(reader)
    app.add_routes(site.routes())
    app.on_response_prepare.append(add_headers)
    # There is no log of requests, since a URL can hold a person's id or the token.
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=1, max_line_size=_MAX_URL
    )
    await runner.setup()
    try:
        with binding(host, port, "--port"):
            await web.TCPSite(runner, host, port).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
        site.close()
