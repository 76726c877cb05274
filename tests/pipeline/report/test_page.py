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
    options = ["--headless", "--no-sandbox", f"--user-data-dir={tmp_path}", "--window-size=1300,4000"]
    options += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options += ["--enable-logging=stderr", "--virtual-time-budget=20000", "--dump-dom"]
    shown = subprocess.run(
        [program("chromium"), *options, path.as_uri()], capture_output=True, text=True, check=True
    )
    # The page's policy refuses any request, and says so on the console.
    assert "CONSOLE" not in shown.stderr
    assert shown.stdout.count('class="js-plotly-plot"') == sum(len(card["charts"]) for card in cards_of(text))
    assert re.search(r'class="legendtext"[^<]*>&lt;/script&gt;&lt;…', shown.stdout)
