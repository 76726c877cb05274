"""What a rule takes from a request is not stored in an answer that repeats it."""

import json

import pytest

from inferlog.agents.logs.redaction import pseudonymiser
from tests.agents.logs.running import event, outcome, packed, shape_call
from tests.agents.logs.test_envelope import split, tensors

SECRET = "jo@example.org"
ASKED = [{"user_id": 771_177, "email": SECRET}, {"user_id": 771_178, "email": SECRET}]
ANSWERED = [row | {"risk": 0.25} for row in ASKED]
RANKED = {"results": [{"index": 1, "score": 0.25, "document": {"text": SECRET}}]}


@pytest.mark.parametrize("rule", ["drop_fields", "hmac_fields"])
@pytest.mark.parametrize("layout", ["mly", "rows", "envelope"])
@pytest.mark.parametrize(
    "asked, answered",
    [
        (ASKED[0], ANSWERED[0]),
        (ASKED[0], {"input": {"user_id": "771177", "Email": SECRET}, "risk": 0.25}),
        ({"instances": ASKED}, {"predictions": ANSWERED}),
        ({"instances": ASKED}, {"predictions": ANSWERED[::-1]}),
        ({"dataframe_split": split(ASKED)}, {"predictions": ANSWERED}),
        ({"inputs": tensors(ASKED)}, {"outputs": tensors(ANSWERED)}),
        ({"query": "q", "documents": ["other", SECRET]}, RANKED),
        ({"query": "q", "documents": [{"text": "other"}, {"text": SECRET}]}, RANKED),
        ({"query": "q", "texts": ["other", SECRET]}, [{"index": 1, "score": 0.25, "text": SECRET}]),
    ],
)
def test_an_echo_goes_with_the_field(asked, answered, layout, rule):
    settings = {rule: ["user_id", "email", "documents", "texts"], "layout": layout}
    lines = shape_call(asked, answered, settings)
    if type(answered) is dict and "outputs" not in answered:
        lines += outcome(event(id="a", request=asked, outputs=answered), **settings).lines
    text = json.dumps(lines)
    assert "0.25" in text and SECRET not in text and "77117" not in text


@pytest.mark.parametrize("paths", [["user_id"], ["user_id", "outputs.user_id"], ["**.user_id"]])
def test_an_echo_has_the_pseudonym_of_its_field(paths):
    [line] = shape_call(ASKED[0], ANSWERED[0], {"hmac_fields": paths})
    assert line["request"]["user_id"] == line["outputs"]["user_id"] == pseudonymiser(b"key")(b"771177")


def test_an_echo_in_a_packed_tensor_goes_too():
    outputs = {"user_id": packed([771_177], "int64"), "risk": [0.25]}
    [line] = outcome(event(request=ASKED[0], outputs=outputs), drop_fields=["user_id"]).lines
    assert line["risk"] == 0.25 and "77117" not in str(line)


def test_a_prediction_that_equals_an_input_stays():
    answered = {"label": "not_a_complaint", "churn": 1, "text": "Guten Morgen", "user_id": 8, "rank": 7}
    asked = {"label": "not_a_complaint", "churn": 1, "text": "Good morning", "user_id": 7}
    [line] = shape_call(asked, answered, {"drop_fields": list(asked)})
    assert (line["request"], line["outputs"]) == ({}, answered)
