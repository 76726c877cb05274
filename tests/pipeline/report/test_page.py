import json
import re
import subprocess

import pytest

from tests.pipeline.report.weeks import Weeks
from tests.servers import program

MARKUP = "</script><img src=x onerror=f()>"


def page_of(weeks, folder):
    """Its path, and its text without the charting library."""
    result = weeks.run("report", "m", "-o", str(path := folder / "report.html"))
    assert result.exit_code == 0, result.output
    assert path.stat().st_size < 3_000_000
    return path, re.sub(r'<script id="plotly".*?</script>', "", path.read_text())


def chromium(path, folder, *more):
    options = ["--headless", "--no-sandbox", f"--user-data-dir={folder}", "--window-size=1300,4000", *more]
    options += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options += ["--enable-logging=stderr", "--virtual-time-budget=20000", "--dump-dom"]
    return subprocess.run(
        [program("chromium"), *options, path.as_uri()], capture_output=True, text=True, check=True
    )


def cards_of(text):
    return json.loads(re.search(r'<script id="data".*?>(.*?)</script>', text)[1])["cards"]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    def make(day, rng):
        request = {
            "plan": rng.choice(["gold", MARKUP if day == 2 else "free"]),
            "city": "planted-rare" if rng.random() < 0.01 else "Oslo",
            "contact": rng.choice(["planted@example.org", "none", "none"]),
            "user_id": rng.choice(["planted-1", "planted-2"]),
            "prompt": "planted",
            "pwd": "planted",
            "votes": {"planted@example.org": "yes" if day == 2 else day},
            "remark": f"planted words {rng.random()}",
            "income": 987_654_321.5 if rng.random() < 0.004 else rng.gauss(5000, 100),
            "scores": {f"planted{rng.randrange(10**6)}": 1} if rng.random() < 0.02 else {},
        }
        outputs = {"finish_reason": "stop", "prompt_tokens": rng.randrange(99), "completion_tokens": 7}
        version = MARKUP if day == 2 else "1"
        return {"request": request, "outputs": outputs, "model_version": version, "eval_duration_us": 900}

    weeks = Weeks((folder := tmp_path_factory.mktemp("chat")) / "store").fill(3, make)
    return weeks, *page_of(weeks, folder)


def test_it_holds_no_persons_value(chat):
    weeks, _, text = chat
    assert "Oslo" in text and "<h3>Tokens</h3>" in text
    assert not re.search("planted|9876|988000", text + json.dumps(weeks.report()))


def test_callers_text_stays_text(chat):
    _, _, text = chat
    assert "&lt;/script&gt;&lt;img src=x onerror=f()&gt;" in text
    assert "<img" not in text and text.count("</script>") == 2


def test_a_constant_is_told_and_not_drawn(chat):
    _, _, text = chat
    assert re.search(r"finish_reason</h3>\s*<p[^>]*>Always &#34;stop&#34;.</p>\s*</div>\s*</article>", text)
    assert "Always 7." in text


def test_ten_calls(tmp_path):
    weeks = Weeks(tmp_path / "store").fill(2, lambda _, rng: {"request": {"pay": 76543, "town": "Hamar"}}, 5)
    _, text = page_of(weeks, tmp_path)
    assert "too little data" in text and "request.town" in text and "Too few calls" in text
    assert not re.search("765[04]|76,5|Hamar", text)


@pytest.mark.slow
def test_500_features_that_all_change(tmp_path):
    def make(day, rng):
        return {"request": {f"feature_{n}": rng.gauss(day > 9, 1) for n in range(500)}}

    weeks = Weeks(tmp_path / "store").fill(14, make, 200)
    _, text = page_of(weeks, tmp_path)
    assert len(weeks.found()) == 500
    assert sum(bool(card["charts"]) for card in cards_of(text)) > 400


@pytest.mark.tools
def test_chromium_draws_every_chart_with_no_error_and_no_request(chat, tmp_path):
    _, path, text = chat
    shown = chromium(path, tmp_path)
    # The page's policy refuses any request, and says so on the console.
    assert "CONSOLE" not in shown.stderr
    assert shown.stdout.count('class="js-plotly-plot"') == sum(len(card["charts"]) for card in cards_of(text))
    assert re.search(r'class="legendtext"[^<]*>&lt;/script&gt;&lt;…', shown.stdout)


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    """Odd keys and values, and on the third day a few very slow calls."""
    values = [f"a-long-name-{end}-that-goes-on-and-on" for end in "12"] + ["東京\u3000都", "क्\u200dष\u00a0x"]

    def make(day, rng):
        request = {
            "R&D <x>": rng.gauss(day == 2, 1),
            "कीमत": rng.gauss(day == 2, 1),
            "place": rng.choice(values),
        }
        return {
            "request": request,
            "eval_duration_us": 90_000 if day == 2 and rng.random() < 0.04 else rng.randrange(900, 999),
        }

    weeks = Weeks((folder := tmp_path_factory.mktemp("names")) / "store").fill(3, make, 900)
    return page_of(weeks, folder)


def test_keys_and_values_are_shown_as_callers_wrote_them(names):
    _, text = names
    assert "<h3>request.R&amp;D &lt;x&gt;</h3>" in text and "7 Jan: कीमत had a median" in text
    (labels,) = (
        chart["x"] for card in cards_of(text) for chart in card["charts"] if chart["type"] == "shares"
    )
    assert {"東京\u3000都", "क्\u200dष\u00a0x"} < set(labels)
    assert sorted(one[:7] for one in labels if "…" in one) == ["…ame-1-", "…ame-2-"]


def test_a_finding_on_slow_calls_links_to_a_chart_of_them(names):
    _, text = names
    card = cards_of(text)[int(re.search(r'href="#c(\d+)">7 Jan: latency was over', text)[1])]
    assert card["charts"][0]["series"] == [["slow", [0, 0, pytest.approx(4, abs=1.5)]]]


@pytest.mark.tools
def test_searching_and_printing(names, tmp_path):
    steps = """<script>setTimeout(() => {
      const box = document.querySelector("input"), seen = {};
      box.value = "nothing";
      box.dispatchEvent(new Event("input"));
      seen.isSaid = !document.getElementById("unmatched").hidden;
      const link = [...document.querySelectorAll("#findings a")].findLast((a) => a.text.includes("median"));
      link.click();
      seen.isReached = !document.querySelector(link.hash).hidden;
      dispatchEvent(new Event("beforeprint"));
      seen.isUnfolded = document.querySelector("details").open;
      seen.isLight = getComputedStyle(document.documentElement).getPropertyValue("--card").trim() === "#fff";
      document.title = JSON.stringify(seen);
    }, 10000)</script>"""
    # The page's policy would refuse this script.
    (path := tmp_path / "page.html").write_text(
        re.sub("<meta http-equiv.*", "", names[0].read_text()) + steps
    )
    shown = chromium(path, tmp_path, "--blink-settings=preferredColorScheme=0").stdout
    assert set(json.loads(re.search("<title>(.*?)</title>", shown)[1]).values()) == {True}
