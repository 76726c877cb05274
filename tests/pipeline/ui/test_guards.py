"""Who may see the pages, and what neither a URL nor a caller's text can make them do."""

import base64
import hashlib
import signal
import subprocess

import pytest
import urllib3

from inferlog.pipeline.store.store import StoreError
from inferlog.pipeline.ui.access import Access
from inferlog.pipeline.ui.address import Address
from tests.agents.logs.running import Captured, half_records
from tests.e2e.harness import COMMAND
from tests.pipeline.admin.erasure.test_erase import erase
from tests.pipeline.evaluation.labelled import Labelled, call, label
from tests.pipeline.report.weeks import Weeks
from tests.pipeline.tables.stores import NOON
from tests.pipeline.test_files import picture, visit
from tests.pipeline.ui.site import served

MARKUP = "\"'></script><img src=x onerror=f()>{{7*7}}"
SVG = b'<svg xmlns="http://www.w3.org/2000/svg"><script>f()</script></svg>'


@pytest.fixture
def logs(tmp_path):
    return Labelled(tmp_path / "store").commit([call(1)])


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def test_only_this_machine_may_be_the_host(logs):
    with served(logs) as site:
        for host in ("localhost", "LOCALHOST:9000", "127.0.0.1:1", "[::1]:8765"):
            assert site.once("/calls", {"Host": host}, model="m").status == 200
        for host in (
            "rebound.test",
            "localhost.rebound.test",
            "127.0.0.1.test",
            "a@localhost",
            "192.0.2.1",
            "",
            "[",
        ):
            assert site.once("/calls", {"Host": host}, model="m").status in (400, 421), host
        foreign = {"Sec-Fetch-Site": "cross-site"}
        assert site.once("/calls", foreign | {"Sec-Fetch-Dest": "image"}, model="m").status == 403
        assert site.once("/calls", foreign | {"Sec-Fetch-Dest": "document"}, model="m").status == 200
        assert site.once("/calls", method="POST", model="m").status == 405


def test_a_token_guards_every_page_and_leaves_the_url(logs):
    with served(logs, Access("sésame", ["Box.test"])) as site:
        for path in ("/", "/calls.csv?model=m", "/static/ui.js", "/other", "/?token=wrong", "/?token="):
            assert site.once(path).status == 403
        moved = site.once("/calls", model="m", token="sésame")
        assert moved.headers["Location"] == "/calls?model=m" and "HttpOnly" in moved.headers["Set-Cookie"]
        cookie = {"Cookie": moved.headers["Set-Cookie"].partition(";")[0]}
        port = site.url.rpartition(":")[2]
        for host, status in {"box.test": 200, "192.0.2.1": 200, "rebound.test": 421}.items():
            assert site.once("/calls", cookie | {"Host": f"{host}:{port}"}, model="m").status == status
        assert site.once("//rebound.test/", token="sésame").headers["Location"] == "/rebound.test/"


def test_the_command_makes_a_token_once_others_can_reach_it(logs):
    command = [*COMMAND, "ui", logs.url, "--port", "0", "--allow-host", "localhost"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            url, _, token = server.stdout.readline().strip().replace("localhost", "127.0.0.1").partition("?")
            assert urllib3.request("GET", url).status == 403 and len(token) > 30
            assert urllib3.request("GET", f"{url}?{token}", redirect=False).status == 303
        finally:
            server.send_signal(signal.SIGINT)
        assert token not in server.stderr.read() and server.wait() == 0


@pytest.mark.parametrize(
    ("host", "needs_token"), [("127.0.0.1", False), ("::1", False), ("0.0.0.0", True), ("", True)]
)
def test_any_other_address_needs_a_token(logs, monkeypatch, host, needs_token):
    def serving(reader, access, *address):  # so that the test binds to nothing but loopback
        raise SystemExit(3 + bool(access.token))

    monkeypatch.setattr("inferlog.pipeline.ui.server.serving", serving)
    monkeypatch.setattr("asyncio.unix_events._UnixSelectorEventLoop.add_signal_handler", lambda *_: None)
    assert logs.run("ui", "--host", host).exit_code == 3 + needs_token


def test_no_parameter_is_sql_or_a_path(logs, tmp_path):
    (secret := tmp_path / "secret.csv").write_text("planted\n")
    logs.label([label(1, 1)]).run("table sync")
    before = logs.contents()
    reading = f"(SELECT content FROM read_text('{secret}'))"
    attacks = [reading, f"' OR {reading} = '", f"\0'); COPY (SELECT 1) TO '{tmp_path}/made'; --"]
    names = [name for name in vars(Address()) if name != "tests"]
    with served(logs) as site:
        for text in attacks:
            queries = [{name: text} for name in names] + [{"field": text, "op": "is", "value": "1"}]
            queries += [{"field": "x", "op": op, "value": text} for op in ("is", "contains", "from", text)]
            for query in queries:
                page = site.calls(**query)
                assert page.status < 500 and "planted" not in page.html, query
                if query.keys() & {"id", "version", "label", "value"}:
                    assert not page.ids, query
            judged = [
                site.get("/model", model="m", **{name: text}) for name in ("output", "positive", "join_on")
            ]
            assert all(page.status < 500 and "planted" not in page.html for page in judged)
        assert site.get("/static/..%2Fserver.py").status == 404
    changed = {path for path, _ in logs.contents().items() ^ before.items()}
    assert not (tmp_path / "made").exists() and all(path.startswith("tables/") for path in changed)


def test_text_stays_text(tmp_path):
    messages = [
        {"role": MARKUP, "content": MARKUP, "tool_calls": [{"id": MARKUP, "function": {"name": MARKUP}}]}
    ]
    pictures = [f"data:image/svg+xml;base64,{base64.b64encode(SVG).decode()}", "http://127.0.0.1:9/far.png"]
    messages += [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}} for url in pictures]}
    ]
    own = {"model": MARKUP, "model_version": MARKUP, "route": MARKUP}
    request = {MARKUP: MARKUP, "messages": messages, "formula": "=1+1", "logo": pictures[0]}
    logs = Labelled(tmp_path).commit(
        [call(MARKUP, MARKUP, request, **own), call("failed", error=MARKUP, **own)]
    )
    with served(logs.label([label(MARKUP, MARKUP, model=MARKUP)])) as site:
        pages = [site.get("/"), site.get("/find", id=MARKUP), site.get("/find", id="failed")]
        pages += [site.get(path, model=MARKUP) for path in ("/model", "/calls")]
        pages += [site.calls(model=MARKUP, field=MARKUP, op="is", value=MARKUP, label=MARKUP)]
        assert pages[-1].ids == [MARKUP]
        for page in [*pages, site.calls(model=MARKUP, since=MARKUP), site.get("/", **{MARKUP: 1})]:
            assert page.status in (200, 400) and "{{7*7}}" in page.text and "<img" not in page.html
            assert "script-src 'self';" in page.headers["Content-Security-Policy"]
        assert site.csv(Address(MARKUP).url("/calls"))[-1]["request.formula"] == "'=1+1"


def test_only_a_calls_own_files_are_served_and_only_pictures_inline(tmp_path):
    (tmp_path / "secret").write_bytes(b"planted")
    logs = Labelled(tmp_path / "store")
    logs.store.write("other/secret", b"planted")
    forged = ("../secret", "files/../../secret", "other/secret", str(tmp_path / "secret"))
    request = {
        "all": [
            {"bytes": 7, "sha256": sha256(b"planted"), "type": "image/png", "path": one} for one in forged
        ]
    }
    page = b"<html><script>f()</script>\xff"
    logs.commit(
        [
            *visit("ann"),
            *visit("page", image=("page.png", page, "image/png")),
            *half_records(Captured(SVG, "image/svg+xml"), {"y": 1}, 200, id="svg", time_us=NOON * 1000),
            call("forged", request=request),
        ]
    )
    with served(logs) as site:

        def file(id, data):
            return site.get("/file", model="m", id=id, time=NOON, sha256=sha256(data))

        assert '<img src="/file?' in site.get("/find", id="ann").html
        assert (own := file("ann", picture("ann"))).data == picture("ann")
        assert own.headers["Content-Type"] == "image/png"
        for id, data in (("svg", SVG), ("page", page)):
            assert (other := file(id, data)).data == data and "sandbox" in other.headers[
                "Content-Security-Policy"
            ]
            assert other.headers["Content-Type"] == "application/octet-stream"
            assert other.headers["Content-Disposition"].startswith("attachment")
        assert file("forged", b"planted").status == file("svg", picture("ann")).status == 404


def test_an_erased_person_is_gone_at_the_next_click(tmp_path):
    weeks = Weeks(tmp_path).fill(1, lambda _, rng: {"request": {"who": rng.choice(["Kari", "Ola"])}}, 90)
    weeks.commit(visit("Kari", id="upload"))
    file = {"model": "m", "id": "upload", "time": NOON, "sha256": sha256(picture("Kari"))}
    with served(weeks) as site:

        def pages():
            paths = ("/model?model=m", "/calls?model=m", "/calls.csv?model=m", "/find?id=upload")
            return [*map(site.get, paths), site.get("/file", **file)]

        assert all("Kari" in page.html and page.headers["Cache-Control"] == "no-store" for page in pages())
        for field in ("who", "user"):
            erase(weeks, "--where", f"request.{field}=Kari")
        assert not any("Kari" in page.html for page in pages())
        weeks.store.write("_rewrites/killed.begun", b"")
        assert all(page.status == 503 and "erasure is under way" in page.text for page in pages())


def test_with_no_right_to_write_it_says_that_it_is_behind(logs, monkeypatch):
    def refuse(*_):
        raise StoreError("access denied")

    write = logs.store.write
    with served(logs) as site:
        monkeypatch.setattr(logs.store, "write", refuse)
        assert "has no table yet" in site.calls().text
        monkeypatch.setattr(logs.store, "write", write)
        assert logs.run("table sync").exit_code == 0 and logs.commit([call(2)])
        monkeypatch.setattr(logs.store, "write", refuse)
        assert (page := site.calls()).ids == ["1"] and "1 log line behind" in page.text
