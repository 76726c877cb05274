import json

import pytest

from tests.pipeline.report.weeks import Weeks


def chats(folder, system, tokens=lambda day: 100, days=6, longer=lambda day: 1):
    def make(day, rng):
        messages = [{"role": "system", "content": system(day, rng)}, {"role": "user", "content": "Hello"}]
        usage = {
            "prompt_tokens": rng.randrange(200, 300) * longer(day),
            "completion_tokens": int(rng.uniform(0.5, 1.5) * tokens(day)),
        }
        choice = {"index": 0, "message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
        answer = {"object": "chat.completion", "model": "gpt-4o-mini", "choices": [choice], "usage": usage}
        return {"request": {"model": "gpt-4o-mini", "messages": messages}, "outputs": answer}

    return Weeks(folder).fill(days, make, 100)


def test_a_new_prompt_and_what_it_costs_are_one_incident(tmp_path):
    weeks = chats(
        tmp_path / "store",
        lambda day, _: f"Be {'planted' if day >= 3 else 'brief'}.",
        lambda day: 100 + 150 * (day >= 3),
    )
    report = weeks.report()
    (incident,) = report["incidents"]
    assert incident["sentence"].startswith("8 Jan: the mean cost of a call rose from $0.0000")
    assert "a new system prompt of 11 characters was sent in 100% of calls" in incident["sentence"]
    prompt = next(one for one in report["findings"] if one["kind"] == "prompt")
    assert weeks.sql(f"SELECT count(*) FROM m WHERE {prompt['where']}") == [(100,)]
    weeks.run("report", "m", "-o", str(page := tmp_path / "page.html"))
    assert "Be planted" not in page.read_text() + json.dumps(report) and "<h3>Cost</h3>" in page.read_text()


@pytest.mark.parametrize(
    "system",
    [
        lambda day, rng: (
            f"Today is {['Monday', 'Tuesday'][day % 2]}, January {5 + day}, 2026 at {rng.randrange(24)}:05."
        ),
        lambda day, rng: f"It is 2026-01-{5 + day:02}T{rng.randrange(24):02}:00:00Z. Be brief.",
        lambda day, rng: f"Answer from this: {rng.random()}",
        lambda day, rng: f"The dish of the day is number {day}.",
        lambda day, rng: rng.choice(["Be brief.", "Be kind."]),
    ],
)
def test_a_prompt_with_a_date_or_a_context_is_not_new(tmp_path, system):
    assert chats(tmp_path, system).found() == []


def test_a_second_rise_in_other_tokens_is_a_finding_of_its_own(tmp_path):
    weeks = chats(
        tmp_path, lambda *_: "Be brief.", lambda day: 100 * (1 + (day >= 6)), 8, lambda day: 1 + (day >= 2)
    )
    assert sorted(date for kind, date, _ in weeks.found() if kind == "cost") == ["2026-01-07", "2026-01-11"]
