"""A ranker's call in each usual form. `ids` are the candidates, and `best` has (id, score), best first."""

from tests.agents.logs.running import half_records
from tests.agents.logs.test_envelope import columns, split, tensors
from tests.pipeline.tables.stores import NOON, event


def records(ids, key="item_id"):
    return [{key: one, "price": at} for at, one in enumerate(ids)]


def results(best, key="item_id"):
    return [{key: one, "score": score} for one, score in best]


def row_tensors(**lists):
    return [
        {"name": name, "shape": [1, len(values)], "datatype": "BYTES", "data": values}
        for name, values in lists.items()
    ]


def parallel(best, key="item_ids"):
    return {key: [one for one, _ in best], "score": [score for _, score in best]}


# Each gives the request, the answer, and the key of the item in a row's request.
FORMS = {
    "instances": lambda ids, best: ({"instances": records(ids)}, {"predictions": results(best)}, "item_id"),
    "a frame": lambda ids, best: (
        {"dataframe_split": split(records(ids, "id"))},
        {"predictions": results(best, "id")},
        "id",
    ),
    "columns": lambda ids, best: ({"inputs": columns(records(ids))}, parallel(best, "item_id"), "item_id"),
    "tensors": lambda ids, best: (
        {"inputs": tensors(records(ids))},
        {"outputs": tensors(results(best))},
        "item_id",
    ),
    "tensors of one row": lambda ids, best: (
        {"inputs": row_tensors(user=["u"], item_ids=ids)},
        {"outputs": row_tensors(**parallel(best))},
        "item_ids",
    ),
    "items": lambda ids, best: (
        {"user": "u", "items": records(ids)},
        {"results": results(best), "took": 3},
        "item_id",
    ),
    "candidates": lambda ids, best: ({"user": "u", "candidates": ids}, results(best, "id"), "candidates"),
    "parallel lists": lambda ids, best: (
        {"user": "u", "item_ids": ids, "price": list(range(len(ids)))},
        parallel(best),
        "item_ids",
    ),
    "a stated batch": lambda ids, best: (
        {"batch_size": len(ids), "user": ["u"], "item": ids},
        parallel(best, "items"),
        "item",
    ),
    "rerank": lambda ids, best: (
        {"query": "q", "documents": ids},
        {
            "id": "r",
            "results": [{"index": list(map(str, ids)).index(str(one)), "score": s} for one, s in best],
        },
        "documents",
    ),
}


def as_messages(request, answer, is_captured, id, model="m", time_ms=NOON):
    if is_captured:
        return half_records(request, answer, 200, model=model, id=id, time_us=time_ms * 1000)
    if type(answer) is dict and "outputs" in answer:
        answer = answer["outputs"]
    return [event(request, answer, model, id=id, time_ms=time_ms)]


def ranking(id, scores, top=None, user="u", **more):
    """An event whose candidates have these scores, by id."""
    best = sorted(scores.items(), key=lambda pair: -pair[1])[:top]
    return event({"user": user, "items": records(scores)}, {"results": results(best)}, id=id, **more)
