"""`inferlog ui` on a thread, and its pages as text."""

import asyncio
import csv
import html
import io
import re
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from urllib.parse import urlencode

import urllib3

from inferlog.pipeline.ui.access import Access
from inferlog.pipeline.ui.reader import Reader
from inferlog.pipeline.ui.server import serving


class Page:
    def __init__(self, response):
        self.status, self.headers, self.data = response.status, response.headers, response.data
        self.html = self.data.decode(errors="replace")
        words = re.sub(r"(?s)<script.*?</script>|<[^>]*>", " ", self.html.replace("<wbr>", ""))
        self.text = " ".join(html.unescape(words).split())

    def links(self, words):
        return [html.unescape(url) for url in re.findall(rf'href="([^"]*)"[^>]*>{words}</a>', self.html)]

    @property
    def ids(self):
        return [
            html.unescape(one) for one in re.findall(r'<th scope="row"><a[^>]*><bdi>(.*?)</bdi>', self.html)
        ]

    @property
    def commands(self):
        return [html.unescape(one) for one in re.findall(r'<pre class="command"[^>]*>(.*?)</pre>', self.html)]


class Site:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def once(self, path, headers=None, method="GET", **query):
        url = self.url + path + (f"?{urlencode(query, doseq=True)}" if query else "")
        return Page(urllib3.request(method, url, headers=headers, redirect=False, retries=False, timeout=120))

    def get(self, path, **query):
        """Follow redirects, and ask again while the page is busy, as a browser does."""
        page = self.once(path, **query)
        if page.status == 303:
            return self.get(page.headers["Location"])
        return self.get(path, **query) if "<body data-busy" in page.html else page

    def calls(self, **query):
        return self.get("/calls", **{"model": "m"} | query)

    def csv(self, calls_url):
        page = self.get(calls_url.replace("/calls?", "/calls.csv?"))
        assert page.status == 200, page.text
        return list(csv.DictReader(io.StringIO(page.html)))


@contextmanager
def served(logs, access=None):
    started = Future()

    async def serve():
        async with serving(
            Reader(logs.store, logs.settings, (logs.url,)), access or Access(), "127.0.0.1", 0
        ) as port:
            started.set_result((port, asyncio.get_running_loop(), stop := asyncio.Event()))
            await stop.wait()

    (thread := threading.Thread(target=asyncio.run, args=(serve(),))).start()
    port, loop, stop = started.result(30)
    try:
        yield Site(port)
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
