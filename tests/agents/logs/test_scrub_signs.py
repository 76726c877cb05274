"""Scrubbing only the text around signs gives what scrubbing all of it does."""

import json
from random import Random

import pytest

from benchmarks.workloads import WORKLOADS
from inferlog.agents.logs import scrub
from inferlog.schemas.json_text import quote_positions, split_strings

PERSONAL = [
    *("jo@example.org", "é.b+c@bücher.example", "lodash@4.17.21", "4111111111111111", "4111 1111 1111 1111"),
    *("3782-822463-10005", "4222222222222", "192.0.2.1", "1.2.3.4", "2001:db8::ff", "fe80::a", "fdab::fe"),
    *("a:b:c:d:e:f:a:b", "+1 202 555 0101", "+49(0)301234567", "(202) 555-0101", "202.555.0101"),
    *("030/1234567", "01 234567", "01 23 45 67 89", "06.12.34.56.78", "secret-7"),
]
BETWEEN = [
    " ",
    " ",
    "word",
    "\n",
    "\\n",
    "\t",
    '"',
    "\\",
    "/",
    "é",
    "\u2019",
    "🙂",
    "7",
    ".",
    ":",
    "-",
    "\b",
    "[",
]


def random_text(rng):
    text = "".join(rng.choice(PERSONAL if rng.random() < 0.2 else BETWEEN) for _ in range(rng.randrange(9)))
    return text if rng.random() < 0.8 else text.replace(rng.choice("0123 ."), rng.choice("0589 .-/"))


def random_json(rng, depth=0):
    def value():
        if depth < 3 and rng.random() < 0.1:
            return random_json(rng, depth + 1).decode()
        return rng.choice([random_text(rng)] * 4 + [4111111111111111, [random_text(rng)], "4111111111111111"])

    members = {rng.choice(["a", "b", "base64", random_text(rng)]): value() for _ in range(3)}
    text = json.dumps(members, ensure_ascii=rng.random() < 0.3)
    letter, escape = rng.choice([("", "")] * 6 + [("/", "\\/"), ("@", "\\u0040"), ("+", "\\u002B")])
    return text.replace(letter, escape).encode()


def results(scrubber, texts):
    found = []
    for text in texts:
        matches = []
        found.append((scrubber.scrubbed(text, {b"4222222222222"}, matches), matches))
    return found


@pytest.mark.parametrize(
    ("kinds", "patterns"),
    [(scrub.KINDS, []), (["phone"], []), (["ip", "card"], []), (scrub.KINDS, [{"2025550101": r"secret-\d"}])],
)
def test_signs_change_no_result(kinds, patterns, monkeypatch):
    rng, scrubber = Random(0), scrub.Scrubber(kinds, patterns)
    texts = [random_json(rng) for _ in range(1000)]
    prose = [f"good day {rng.choice(PERSONAL)}{rng.choice(BETWEEN)}" for _ in range(600)]
    texts += [
        json.dumps(["".join(rng.sample(prose, 2)), random_text(rng)], ensure_ascii=False).encode()
        for _ in prose
    ]
    texts.append(json.dumps(["jo@example.org\n" * 2000]).encode())  # with too many signs to list
    fast = results(scrubber, texts)
    assert 300 < sum(bool(text) for text, _ in fast) < 1590
    monkeypatch.setattr(scrub._signs, "find", lambda text, limit: None)
    assert fast == results(scrubber, texts)


def test_little_of_a_chat_is_searched(monkeypatch):
    searched, applied = [], scrub._applied
    monkeypatch.setattr(scrub, "_applied", lambda *given: searched.append(given[1]) or applied(*given))
    [chat] = WORKLOADS["streamed"].messages(1)
    [(_, matches)] = results(scrub.Scrubber(scrub.KINDS, []), [chat])
    assert len(matches) == 5 and max(map(len, searched)) < len(chat) / 5


def test_the_quotes_that_are_found_bound_the_strings():
    rng = Random(1)
    for text in (random_json(rng) for _ in range(500)):
        quotes = quote_positions(text)
        sizes = [end - start - 1 for start, end in zip(quotes[::2], quotes[1::2], strict=True)]
        assert sizes == list(map(len, split_strings(text)[1::2]))
