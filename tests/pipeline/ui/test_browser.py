"""The pages in Debian's Chromium, which can reach no host but ours."""

import base64
import io
import re

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.pipeline.admin.erasure.test_erase import erase
from tests.pipeline.evaluation.labelled import label
from tests.pipeline.report.weeks import MONDAY, Weeks
from tests.pipeline.tables.stores import DAY, event
from tests.pipeline.test_files import visit
from tests.pipeline.ui.site import served
from tests.pipeline.ui.test_guards import MARKUP
from tests.servers import program

pytestmark = pytest.mark.tools
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def weeks(tmp_path_factory):
    def make(day, rng):
        team = rng.choice(["Sales", "Care"])
        answer = int(rng.random() < (0.3 if (day, team) == (2, "Sales") else 0.95))
        return {"request": {"team": team, "remark": MARKUP + "long" * 60}, "outputs": {"y": answer}}

    weeks, png = Weeks(tmp_path_factory.mktemp("store")).fill(3, make), io.BytesIO()
    Image.new("RGB", (900, 30), "teal").save(png, "png")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    content = [{"type": "text", "text": MARKUP}, {"type": "image_url", "image_url": {"url": url}}]
    chat = event(
        {"messages": [{"role": "user", "content": content}]}, {"content": "Teal."}, "chat", id="chat"
    )
    weeks.commit(
        [
            chat | {"time_ms": MONDAY + 2 * DAY},
            *visit("Kari", model="photos", day=-24, image=("a.png", png.getvalue())),
        ]
    )
    weeks.label([label(one["id"], 1) for one in weeks.events])
    with served(weeks) as weeks.site:
        yield weeks


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(
            executable_path=program("chromium"),
            args=[rules],
            ignore_default_args=["--disable-back-forward-cache"],
        )


@pytest.fixture
def page(browser, weeks):
    """A page that fails its test on a script's error, a broken policy, or a request to another host."""
    page, faults = browser.new_page(base_url=weeks.site.url), []
    page.set_default_timeout(60_000)
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "status of 404" in message.text or faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(weeks.site.url) or faults.append(request.url))
    yield page
    page.close()
    assert not faults


def tab_to(page, words):
    for _ in range(60):
        page.keyboard.press("Tab")
        focused = "(document.activeElement.closest('label') ?? document.activeElement).innerText"
        if page.evaluate(focused).startswith(words):
            assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") != "none"
            return
    pytest.fail(f"the keyboard doesn't reach {words!r}")


def press_enter(page, path):
    with page.expect_navigation(url=re.compile(path)):
        page.keyboard.press("Enter")


def test_by_keyboard_from_an_incident_to_a_wrong_answer(page):
    page.goto("/")
    expect(page.locator(".js-plotly-plot")).to_have_count(3)
    tab_to(page, "Show the calls")
    press_enter(page, r"/calls\?.*answers=wrong")
    expect(page.locator("td", has_text="Care")).to_have_count(0)
    expect(page.locator("td .tag", has_text="wrong")).to_have_count(50)
    tab_to(page, "Before")
    page.keyboard.type("2026-01-07 01:00")
    press_enter(
        page, r"until=2026-01-07\+01:00&answers=wrong&field=request.team&op=is&value=Sales&show=outputs.y$"
    )
    tab_to(page, "Download CSV")
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    assert len(download.value.path().read_text().splitlines()) == page.locator(".calls tr").count() < 14
    tab_to(page, "2-")
    press_enter(page, r"/call\?")
    expect(page.locator(".label")).to_have_text("Label: 1, so the answer was wrong")


def test_every_page_fits_a_phone_in_the_dark(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    for path, part in {
        "/": ".js-plotly-plot",
        "/model?model=m": ".js-plotly-plot",
        "/calls?model=m": "td",
        "/calls?model=m&version=none": ".empty",
        "/find?id=0-1": ".members",
        "/find?id=chat": ".chat img",
        "/find?id=Kari": ".members img",
    }.items():
        page.goto(path)
        page.locator("body:not([data-busy])").wait_for()
        page.mouse.wheel(0, 900)
        page.locator(part).first.wait_for()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(17, 21, 28)"
        assert page.evaluate("[...document.images].every((one) => one.naturalWidth === 900)")


def test_the_back_button_brings_no_erased_row_back(page, weeks):
    page.goto("/find?id=Kari")
    page.get_by_role("link", name="Calls").click()
    erase(weeks, "--where", "request.user=Kari")
    page.evaluate("history.back()")
    expect(page.locator("h1")).to_have_text("No such call")
