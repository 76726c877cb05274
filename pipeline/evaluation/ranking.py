"""NDCG, MRR and recall at k: a figure for each call, and their mean, weighted for sampling.

A label above 0 makes a row relevant, and is its gain. Tied scores count as the mean over all their orders.
A row without a score was not returned, so it adds to what was possible and not to what was reached.
"""

from inferlog.pipeline.query.sql import LABEL_NUMBER
from inferlog.schemas.limits import MAX_ROWS

RANKING_METRICS = ("ndcg", "mrr", "recall_at_k")
RECALL_K = 10  # unless the user gives k
# Retries and shadow versions share an id, and each is a call of its own.
CALL = "hash(id, time, model_version)"
GAIN = f"greatest({LABEL_NUMBER}, 0)"


def ranking_query(judged: str, k: int | None) -> str:
    """Return the query for each group's figures, which are the means of those of `calls_query`."""
    means = (
        f"fsum(weight * {name}) / fsum(weight) FILTER (WHERE {name} NOTNULL) AS {name}"
        for name in RANKING_METRICS
    )
    return f"""
        SELECT part, count(ndcg) AS calls, count(*) - count(ndcg) AS none_relevant, {", ".join(means)}
        FROM ({calls_query(judged, k)}) GROUP BY part
    """


def calls_query(judged: str, k: int | None) -> str:
    """Return the query for each call's figures. `judged` has `part`, `call`, `weight`, `gain` and `scores`.

    With `k`, only the first k places count. A call that has no relevant row has no figure.
    """
    last, last_for_recall = k or MAX_ROWS, k or RECALL_K
    # The chance that the first relevant row of a tie is its nth: C(tied - n, hits - 1) / C(tied, hits).
    chance = """hits / tied * exp(
        lgamma(tied - nth + 1) - lgamma(tied - nth - hits + 2) - lgamma(tied) + lgamma(tied - hits + 1))"""
    return f"""
        WITH graded AS (
            SELECT part, call, weight, gain, (gain > 0)::INTEGER AS hit, scores[1] AS score FROM {judged}),
        placed AS (
            SELECT *, row_number() OVER by_score AS place, rank() OVER by_score AS first_place,
                   sum(hit) OVER by_score AS hits_so_far,
                   count(*) OVER tie AS tied, sum(hit) OVER tie AS hits, avg(gain) OVER tie AS mean_gain,
                   row_number() OVER (PARTITION BY call ORDER BY gain DESC) AS best_place
            FROM graded
            WINDOW by_score AS (PARTITION BY call ORDER BY score DESC NULLS LAST),
                   tie AS (PARTITION BY call, score)),
        counted AS (
            SELECT *, place - first_place + 1 AS nth, score NOTNULL AND place <= {last} AS counts
            FROM placed)
        SELECT part, call, any_value(weight) AS weight,
               fsum(if(counts, mean_gain / log2(place + 1), 0))
                   / nullif(fsum(if(best_place <= {last}, gain / log2(best_place + 1), 0)), 0) AS ndcg,
               fsum(CASE WHEN counts AND hits > 0 AND hits_so_far = hits AND nth <= tied - hits + 1
                         THEN {chance} / place ELSE 0 END) * nullif(max(hit), 0) AS mrr,
               fsum(if(counts AND place <= {last_for_recall}, hits / tied, 0))
                   / nullif(sum(hit), 0) AS recall_at_k
        FROM counted GROUP BY part, call
    """
