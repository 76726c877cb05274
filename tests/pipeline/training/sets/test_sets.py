import json
import time
from datetime import UTC, datetime

import numpy as np
import pandas
import pytest
import xgboost

from inferlog import DataError, read_batches
from inferlog.pipeline.errors import SetupError, Stop
from inferlog.pipeline.training.sets import build
from tests.pipeline.admin.erasure.test_erase import GONE, erase, holders, verified
from tests.pipeline.evaluation.labelled import Labelled, call, label
from tests.pipeline.tables.stores import NOON, event
from tests.pipeline.training.sets.sets import Made, store


def calls_of(made):
    return [{uid.partition("#")[0] for uid in made.split(side).ids} for side in ("train", "validation")]


def batches(folder, users):
    logs = Labelled(folder, models={"m": {"layout": "envelope"}})
    requests = [{"user": some, "x": [n] * 3} for n, some in enumerate(users)]
    logs.commit([call(f"b{n}", [0.5] * 3, one, batch_size=3) for n, one in enumerate(requests)])
    return logs.label([label(f"b{n}", [0, 1, 1]) for n in range(len(users))])


def test_xgboost_learns_the_truth_from_a_biased_sample_and_serves_it(tmp_path):
    draw = np.random.default_rng(0)
    plans, ages = draw.choice(["gold", "free"], 1500).tolist(), draw.integers(18, 80, 1500).tolist()
    requests = [
        {"plan": plan, "age": age if age % 7 else None} for plan, age in zip(plans, ages, strict=True)
    ]
    truth = ["churn" if one["plan"] == "free" and (one["age"] or 0) < 50 else "stay" for one in requests]
    logs = Labelled(tmp_path)
    logs.commit([call(n, 0.5, one, sample_pct=10 if n % 3 else 100) for n, one in enumerate(requests)])
    made = Made(logs.label([label(n, one) for n, one in enumerate(truth)]), "--shard-size", "30kB")
    train, validation, features = made.split(), made.split("validation"), made.features
    numbers = [int(uid.partition("#")[0]) for uid in train.ids]
    assert train.weights.tolist() == [10 if n % 3 else 1 for n in numbers]
    data = xgboost.DMatrix(train.features, train.labels, weight=train.weights, feature_names=features.names)
    model = xgboost.train({"objective": "binary:logistic", "nthread": 1}, data, 10)
    assert (model.inplace_predict(validation.features).round() == validation.labels).all()
    served = model.inplace_predict(features.apply([{"plan": "free", "age": 20}, {"plan": "gold"}]))
    assert [features.classes[round(score)] for score in served] == ["churn", "stay"]

    provenance = made.provenance
    assert [shard["records"] for shard in provenance["splits"]["train"]["shards"]] == [300] * 4
    assert (provenance["match_rate"], provenance["labels"]["source"], provenance["weighted"]) == (
        1,
        "store",
        True,
    )
    assert provenance["table_version"] == logs.tables().table("m").version
    assert [channel["ChannelName"] for channel in json.loads(made.result.stdout)] == ["train", "validation"]


def test_a_split_by_time_cuts_no_call_and_takes_each_once(tmp_path):
    logs = store(tmp_path / "single", [{"x": n} for n in range(10)])
    logs.commit([call("c0", request={"x": 0}, time_ms=NOON + 10**6), call("c10", http_status=500)])
    made = Made(logs.label([label("c1", 0), label("c10", 1)]))
    assert calls_of(made) == [{f"c{n}" for n in range(8)}, {"c8", "c9"}]
    assert made.split().labels.tolist() == [0, 0, 0, 1, 0, 1, 0, 1]
    assert made.provenance["left_out"] == {"repeated": 1}
    made = Made(batches(tmp_path / "batches", [[1, 2, 3]] * 3), "--split", "time:50/50")
    assert calls_of(made) == [{"b0"}, {"b1", "b2"}]


def test_a_split_by_key_has_no_key_and_no_call_on_both_sides(tmp_path):
    logs = batches(tmp_path, np.random.default_rng(0).integers(0, 20, (40, 3)).tolist())
    flags = "--split", "key:request.user:60/40", "--features", "user"
    made, loose = Made(logs, *flags), Made(logs, *flags, "--split-batches", name="loose")
    for one in (made, loose):
        assert not set(one.split().features.flat) & set(one.split("validation").features.flat)
    assert not set.intersection(*calls_of(made)) and set.intersection(*calls_of(loose))
    kept = [sum(split["records"] for split in one.provenance["splits"].values()) for one in (made, loose)]
    assert kept == [120 - made.provenance["left_out"]["batch_spans_splits"], 120]


def test_a_label_that_joins_on_a_field_stays_on_one_side(tmp_path):
    logs = store(tmp_path, [{"order": order, "x": 1} for order in (1, 2, 1, 3)], [])
    made = Made(logs.label([label(n, n) for n in (1, 2, 3)]), "--join-on", "order", "--split", "time:50/50")
    assert calls_of(made) == [{"c0", "c1"}, {"c3"}] and made.features.names == ["x"]


def chat(id, text, answer="ok", finish_reason="stop", **request):
    choice = {"message": {"role": "assistant", "content": answer}, "finish_reason": finish_reason}
    request = {"model": "llm", "messages": [{"role": "user", "content": text}]} | request
    return event(request, {"object": "chat.completion", "choices": [choice]}, id=id)


@pytest.mark.parametrize("form", ["recordio", "parquet", "chat"])
def test_as_of_gives_the_same_bytes_whatever_comes_later(tmp_path, form):
    logs = Labelled(tmp_path, models={"m": {"layout": "envelope"}})
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"minimum": 1}}}]
    logs.commit([chat(n, "hi", seed=n, user="ab"[n % 2], tools=tools) for n in range(10)])
    logs.label([label(n, n % 2) for n in range(9)])
    time.sleep(0.01)
    flags = "--format", form, "--as-of", datetime.now(UTC).isoformat()
    first = Made(logs, *flags)
    tools[0]["function"]["parameters"]["minimum"] = 0.5
    logs.commit([chat(3, "reused", seed=0.5, user="c", added=1, tools=tools), chat(10, "late")], partition=1)
    logs.label([label(0, 1), label(9, 1), label(10, 1)])
    assert Made(logs, *flags, name="again").data() == first.data()
    assert Made(logs, *flags[:2], name="now").data() != first.data()


def test_parquet_has_the_values_as_they_are_and_needs_no_labels(tmp_path):
    logs = store(
        tmp_path, [{"id": n, "plan": "ab"[n % 2], "text": f"t{n}", "v": [n, 1]} for n in range(30)], []
    )
    made = Made(logs, "--format", "parquet")
    assert made.result.stdout.split() == [f"file://{made.folder}/{one}/" for one in ("train", "validation")]
    frame = pandas.read_parquet(made.folder / "train")
    assert (
        list(frame) == ["id", "row", "time", "weight", "request.id", "plan", "v", "text"] and len(frame) == 24
    )
    logs.label([label(f"c{n}", ["no", "yes"][n % 2]) for n in range(9)])
    for name, where in (("sql", "label = 'yes' AND request.id < 4"), ("short", "request.id=3.0")):
        made = Made(logs, "--format", "parquet", "--where", where, "--split", "time:100", name=name)
        last = pandas.read_parquet(made.folder / "train").iloc[-1]
        assert (last["id"], last["label"], last["plan"], list(last["v"])) == ("c3", "yes", "b", [3, 1])


@pytest.mark.parametrize("layout", ["mly", "envelope"])
def test_chats_are_as_openai_takes_them(tmp_path, layout):
    parts = [{"type": "text", "text": "look"}]
    calls = [chat("a", "hi"), chat("b", parts), chat("c", "long", finish_reason="length"), call("d")]
    logs = Labelled(tmp_path, models={"m": {"layout": layout}}).commit(calls)
    made = Made(logs, "--format", "chat", "--split", "time:100")
    assert list(map(json.loads, (made.folder / "train.jsonl").read_text().splitlines())) == [
        {"messages": [{"role": "user", "content": said}, {"role": "assistant", "content": "ok"}]}
        for said in ("hi", parts)
    ]
    assert made.provenance["left_out"] == {"cut_short": 1, "no_chat": 1}
    logs.label([label("a", 2), label("b", 5)])
    liked = Made(logs, "--format", "chat", "--split", "time:100", "--where", "label > 3", name="liked")
    assert json.loads((liked.folder / "train.ids").read_text()) == {"id": "b", "row": 0, "weight": 1}


def test_chats_leave_out_the_credentials_that_logs_still_have(tmp_path):
    logs = Labelled(tmp_path, models={"m": {"keep_secrets": True}}).commit([chat("a", "use api_key=abc123")])
    text = (Made(logs, "--format", "chat", "--split", "time:100").folder / "train.jsonl").read_text()
    assert json.loads(text)["messages"][0]["content"] == "use api_key=[secret]"


def test_a_refusal_leaves_nothing_and_a_snapshot_never_changes(tmp_path):
    logs = store(tmp_path, [{"x": 1}])
    for flags, message in [
        ((), "split would be empty"),
        (("--split", "time:80/30"), "shares that make 100"),
        (("--where", "x >"), "--where: "),
        (("--where", "request.x=2"), "no row fits"),
        (("--features", "y"), "no field 'y'"),
        (("--features", "time"), "can't be a feature"),
        (("--format", "chat", "--features", "x"), "does nothing"),
        (("--format", "chat", "--split", "time:100"), "has no chat"),
    ]:
        with pytest.raises((DataError, SetupError), match=message):
            Made(logs, *flags)
        assert not (tmp_path / "manifests/m/v1").exists()
    before = (made := Made(logs, "--split", "time:100")).data()
    with pytest.raises(SetupError, match="never change"):
        Made(logs, "--split", "time:100")
    assert made.data() == before


def test_a_set_on_s3(s3, tmp_path):
    storage = {"endpoint_url": s3.endpoint}
    logs = Labelled(s3.new_bucket() + "/store", storage=storage).commit([call("a"), call("b")])
    (config := tmp_path / "settings.toml").write_text(f'storage.endpoint_url = "{s3.endpoint}"')
    made = Made(logs.label([label("a", 1), label("b", 0)]), "--split", "time:50/50", "--config", config)
    url = json.loads(made.result.stdout)[1]["DataSource"]["S3DataSource"]["S3Uri"]
    assert [batch.ids for batch in read_batches(url, storage_options=storage)] == [["b#0"]]


def test_erase_reaches_labels_and_every_kind_of_set(tmp_path):
    logs = batches(tmp_path, [["ann", GONE, "bob"], [GONE] * 3, ["ann"] * 3])
    logs.commit([chat("c", f"I am {GONE}", user=GONE), chat("d", "hi", user="ann")])
    logs.label(
        [label("c", 1), label("d", 0), label("b0", 0, row=1), label(GONE, 1), label("z", f"by {GONE}")]
    )
    flags = "--split", "time:100", "--where", f"request.user <> '{GONE} '"
    sets = {form: Made(logs, "--format", form, *flags, name=form) for form in ("recordio", "parquet", "chat")}
    assert {path.split("/")[0] for path in holders(logs)} == {"logs", "tables", "labels", "manifests"}
    receipt = erase(logs)
    assert holders(logs) == [] and verified(logs)["ok"]
    assert (receipt["rows"]["labels"], receipt["rows"]["manifests"]) == (6, 11)
    left = ["b0#0", "b0#2", "b2#0", "b2#1", "b2#2", "d#0"]
    assert sets["recordio"].split().ids.tolist() == left
    assert sets["recordio"].features.names[1:4] == ["user=ann", "user=bob", "user=(erased)"]
    assert len(pandas.read_parquet(sets["parquet"].folder / "train")) == len(left)
    assert sets["chat"].provenance["splits"]["train"]["records"] == 1
    again = Made(logs, *flags[:2], name="again").split()
    assert (again.ids.tolist(), again.labels.tolist()) == (left, [0, 1, 0, 1, 1, 0])


def test_erasing_user_7_leaves_the_label_of_call_7(tmp_path):
    logs = Labelled(tmp_path).commit([call(7, request={"user": 8}), call(8, request={"user": 7})])
    erase(logs.label([label(7, 1), label(8, 1)]), "--where", "request.user=7")
    assert [logs.evaluate()[count] for count in ("labels", "matched")] == [1, 1]


def test_a_set_is_given_up_if_an_erasure_overtakes_it(tmp_path, monkeypatch):
    logs, learn = store(tmp_path, [{"user": GONE}, {"user": "ann"}]), build.learn
    monkeypatch.setattr(build, "learn", lambda *given: erase(logs) and learn(*given))
    with pytest.raises(Stop, match="an erasure ran meanwhile"):
        Made(logs, "--split", "time:100")
    assert holders(logs) == []
