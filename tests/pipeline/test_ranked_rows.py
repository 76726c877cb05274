"""A ranker's scores reach the right items, in every form and layout, and no other model's rows move."""

import json
import re
from random import Random

import pytest

from inferlog.agents.logs.redaction import pseudonymiser
from tests.agents.logs.running import event, outcome, packed, pairs, run_call, shape_call
from tests.pipeline.admin.erasure.test_erase import holders
from tests.pipeline.rankers import FORMS, as_messages, records, results
from tests.pipeline.test_parts_agree import LAYOUTS, store, table_rows

RULES = {
    "none": {},
    "another field": {"drop_fields": ["price"]},
    "hashed in the request": {"hmac_fields": ["KEY"]},
    "dropped from the request": {"drop_fields": ["KEY"]},
    "hashed in the answer": {"hmac_fields": ["outputs.item_id", "outputs.item_ids", "outputs.id"]},
    "dropped from the answer": {"drop_outputs": ["item_id", "item_ids", "id", "index"]},
    "hashed everywhere": {"hmac_fields": ["**.KEY"]},
}
KEYS = ("item_id", "id", "item_ids", "candidates", "item", "documents")


@pytest.mark.parametrize("rule", RULES)
def test_each_score_reaches_its_item_in_every_form_and_layout(tmp_path, rule):
    rng, messages, expected = Random(rule), [], {}
    for name, form in FORMS.items():
        for number in range(16):
            ids = rng.sample(range(771_177_117_000, 771_177_117_099), rng.choice([1, 2, 3, 6]))
            order = ids if number % 4 == 0 else rng.sample(ids, len(ids))
            best = [(one, 1 - rank / 8) for rank, one in enumerate(order, 1)][: rng.choice([2, 9, 9])]
            spelled = [(str(one), score) for one, score in best] if number % 3 == 0 else best
            request, answer, key = form(ids, spelled)
            # A bare `id` on one or two rows in their order is what any model may repeat.
            is_ranked = key != "id" or len(ids) > 2 or [one for one, _ in best] != ids
            expected[f"{name} {number}"] = key, ids, dict(best), is_ranked
            for layout in LAYOUTS:
                messages += as_messages(request, answer, number % 8 < 4, f"{name} {number}", layout)
    settings = {
        name: list({path.replace("KEY", key) for path in paths for key in KEYS})
        for name, paths in RULES[rule].items()
    }
    logs = store(tmp_path, **settings).commit(messages)
    found = {layout: table_rows(logs, layout) for layout in LAYOUTS}
    hides_items = "request" in rule or "everywhere" in rule
    for call, (key, ids, scores, is_ranked) in expected.items():
        rows = found["envelope"][call]
        assert found["rows"][call] == found["mly"][call] == rows, call
        outputs = [row.get("outputs", {}) for row in rows]
        assert [one.get("score") for one in outputs] == list(map(scores.get, ids)), call
        ranks = {one: rank for rank, one in enumerate(scores, 1) if is_ranked}
        assert [one.get("rank") for one in outputs] == list(map(ranks.get, ids)), call
        if "dropped from the request" not in rule:
            items = [pseudonymiser(b"key")(b"%d" % one) for one in ids] if hides_items else ids
            assert [str(row["request"][key]) for row in rows] == list(map(str, items)), call
    assert bool(holders(logs, "7711771170")) != hides_items


def outputs_of(request, answer):
    return [outputs for _, outputs in pairs(shape_call(request, answer))]


@pytest.mark.parametrize(
    "asked, answered",
    [
        ([{"plan": "a"}, {"plan": "b"}], [{"plan": "b", "score": 0.9}, {"plan": "a", "score": 0.8}]),
        ([{"color": "a"}, {"color": "b"}], [{"color": "b", "score": 0.9}, {"color": "a", "score": 0.8}]),
        ([{"class_id": n} for n in range(9)], [{"class_id": 8 - n, "score": -n} for n in range(9)]),
        ([{"store_id": 1}, {"store_id": 2}], [{"store_id": 2, "p": 0.9}, {"store_id": 1, "p": 0.8}]),
        (
            [{"user_id": 1, "item": 5}, {"user_id": 2, "item": 6}],
            [{"user_id": 1, "item": 6}, {"user_id": 2, "item": 5}],
        ),
        ([{"id": 1}, {"id": 2}], [{"id": "p1", "score": 0.5}, {"id": "p2", "score": 0.6}]),
        ([{"id": 1}, {"id": 2}], [{"id": 1, "risk": 0.6}, {"id": 2, "risk": 0.5}]),
        ([{"id": 1}], [{"id": 1, "score": 0.6}]),
        ([{"id": n} for n in range(9)], [{"id": n, "score": n % 2} for n in range(9)]),
        ([{"sku": "a"}], [{"sku": "a", "demand": 6}]),
        ([{"sku": "a"}, {"sku": "b"}], [{"sku": "b", "p": 0.9}, {"sku": "c", "p": 0.1}]),
        ([{"item_id": 0}, {"item_id": 1}], [{"p": [1, 0.9]}, {"p": [0, 0.1]}]),
        ([{"customer_id": 1}], [{"customer_id": 1, "score": 0.6}]),
        ([{"text": "a"}, {"text": "b"}], [{"index": 1, "score": 0.6}, {"index": 0, "score": 0.5}]),
    ],
)
def test_an_ordinary_model_keeps_its_order_and_gets_no_rank(asked, answered):
    assert outputs_of({"instances": asked}, {"predictions": answered}) == answered


def test_bare_classes_and_lists_that_are_no_candidates_are_not_paired():
    assert outputs_of({"instances": records([0, 1])}, {"predictions": [1, 0]}) == [
        {"predictions": 1},
        {"predictions": 0},
    ]
    for request, answer in (
        ({"history": records([1, 2])}, {"results": results([(2, 0.9), (1, 0.8)])}),
        (
            {"items": [{"sku": 1}, {"sku": 2}]},
            {"fraud": 0.1, "items": [{"sku": 1, "ok": True}, {"sku": 2, "ok": True}]},
        ),
        ({"items": records([1, 2])}, {"forecast": results([(1, 0.9), (1, 0.8), (2, 0.7), (2, 0.6)])}),
        ({"texts": ["a", "b"], "k": 1}, {"top": [{"index": 1, "score": 0.9}, {"index": 0, "score": 0.8}]}),
        ({"items": records([1, 2])}, {"item_id": 2, "p": 0.5}),
        ({"items": records([1, 2])}, {"results": results([(8, 0.9), (9, 0.8)])}),
    ):
        assert pairs(shape_call(request, answer)) == [(request, answer)]


def test_repeated_and_added_items_lose_nothing():
    found = pairs(shape_call({"items": records([5, 6, 5])}, results([(5, 0.9), (99, 0.8), (5, 0.7)])))
    assert [
        (asked.get("price"), answered.get("score"), answered.get("rank")) for asked, answered in found
    ] == [
        (0, 0.9, 1),
        (1, None, None),
        (2, 0.7, 3),
        (None, 0.8, 2),
    ]
    asked = [{"user_id": user, "item_id": item} for user in "ab" for item in (1, 2)]
    answered = [row | {"score": at} for at, row in enumerate(asked)]
    found = outputs_of({"instances": asked}, {"predictions": answered[::-1]})
    assert [one["score"] for one in found] == [0, 1, 2, 3]


def test_other_names_pair_where_chance_is_ruled_out():
    for key, holder, count in (
        ("url", "candidates", 2),
        ("url", "instances", 5),
        ("shop_id", "instances", 2),
    ):
        best = [(f"x{at}", at) for at in reversed(range(count))]
        found = outputs_of({holder: records(sorted(dict(best)), key)}, {"predictions": results(best, key)})
        assert [one["score"] for one in found] == list(range(count))
    assert outputs_of({"items": ["a", "b"]}, {"ranking": ["b", "a"]}) == [
        {"ranking": "a", "rank": 2},
        {"ranking": "b", "rank": 1},
    ]


BEST = [(13, 0.9), (11, 0.5), (12, 0.1)]
BY_INDEX = [{"index": one - 11, "score": score} for one, score in BEST]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "request_, answer, hidden",
    [
        ({"user": "u", "list": [11, 12, 13]}, {"ranking": results(BEST, "itemId")}, "list"),
        ({"user": "u", "list": list("abc")}, {"indices": [2, 0, 1], "score": [0.9, 0.5, 0.1]}, "list"),
        ({"question": "q", "texts": list("abc")}, {"results": BY_INDEX}, "texts"),
        ({"instances": [{"item": {"id": one}} for one in (11, 12, 13)]}, results(BEST), "item.id"),
        ({"items": [11, 12, 13]}, [{"item": {"id": one}, "score": s} for one, s in BEST], "items"),
        ({"instances": records([11, 12, 13])}, {"predictions": BEST}, "item_id"),
        ({"items": [11, 12, 13]}, {"results": BEST}, "items"),
        (
            {"instances": records([11, 12, 13], "txn_id")},
            results([BEST[2], BEST[0], BEST[1]], "txn_id"),
            "txn_id",
        ),
        (
            {"instances": [{"sku": 7, "shop": one} for one in (11, 12, 13)]},
            [{"sku": 7} | row for row in results(BEST, "shop")],
            "shop",
        ),
    ],
)
def test_less_usual_rankers_are_paired_with_or_without_a_rule(request_, answer, hidden, layout):
    for rules in ({}, {"drop_fields": [hidden]}):
        lines = shape_call(request_, answer, {"rows_from": "list", "layout": layout} | rules)
        assert [line.get("outputs", line)["score"] for line in lines] == [0.5, 0.1, 0.9]
        assert not rules or not re.search(r"[ \[]1[123][,}\]]", json.dumps(lines))


def test_candidates_that_are_scored_in_their_order_are_rows_without_a_rank():
    answered = results([(1, 0.1), (2, 0.9), (3, 0.5)])
    assert outputs_of({"items": records([1, 2, 3])}, {"results": answered}) == answered


def test_packed_tensors_are_paired_also_when_the_request_is_hashed():
    outputs = {"item_ids": packed([[3, 1]], "int64"), "score": packed([[0.5, 0.25]], "float32")}
    sink = outcome(event(id="a", request={"item_ids": [1, 2, 3]}, outputs=outputs), hmac_fields=["item_ids"])
    assert [line.get("score") for line in sink.lines] == [0.25, None, 0.5]
    assert sink.lines[0]["item_ids"] == sink.lines[0]["item_ids_"] != 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_fast_paths_write_what_the_plain_one_does(layout):
    for form in FORMS.values():
        request, answer, _ = form([1, 2, 3], [(3, 0.5), (1, 0.25)])
        for rules in ({}, {"drop_fields": ["user"]}, {"hmac_fields": ["item_ids"]}):
            [message] = as_messages(request, answer, False, "a")
            assert outcome(json.dumps(message).encode(), layout=layout, **rules).lines


def test_damaged_rankings_are_logged_all_the_same():
    rng = Random(0)
    odd = [None, True, 1, 1.5, 1e300, "1", "", [], [1], [[1]], {}, {"id": 1}, [{}], [None, 2], 10**30]

    def damaged(value):
        if rng.random() < 0.08:
            return rng.choice(odd)
        if type(value) is dict:
            return {key: damaged(one) for key, one in value.items() if rng.random() > 0.03}
        return list(map(damaged, value)) if type(value) is list else value

    for _ in range(3000):
        request, answer, key = rng.choice(list(FORMS.values()))([1, 2, 3], [(3, 0.5), (1, 0.25), (2, 0.1)])
        rules = rng.choice(
            [{}, {"hmac_fields": [key]}, {"drop_fields": [key, "price"]}, {"drop_outputs": ["*"]}]
        )
        bodies = [json.dumps(damaged(one)).encode() for one in (request, answer)]
        sink = run_call(*bodies, rules | {"layout": rng.choice(LAYOUTS)})
        assert sink.lines and not sink.rejects, bodies


@pytest.mark.parametrize(
    "answer, status",
    [
        ({"results": []}, 200),
        ({"results": None}, 200),
        ({"scores": [0.5]}, 200),
        ({"results": results([("popular", 0.5)])}, 200),
        ({"data": {"results": results([("secret", 0.5)])}}, 200),
        ({"error": "boom"}, 500),
    ],
)
def test_a_rule_reaches_the_items_of_a_call_that_ranked_nothing(answer, status):
    lines = shape_call(
        {"items": records(["secret"])}, answer, {"hmac_fields": ["item_id"]}, http_status=status
    )
    assert lines and "secret" not in str(lines)
