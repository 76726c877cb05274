import csv
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from inferlog.pipeline.errors import SetupError
from inferlog.schemas.errors import DataError
from tests.pipeline.evaluation.labelled import label
from tests.pipeline.report.weeks import Weeks


def customer(rng, years=40):
    return {
        "Age (years)": round(rng.gauss(years, 9)),
        "plan": rng.choice(["gold", "free", "free", None]),
        "zip": rng.choice(["007", "010"]),
        "rate": rng.choice([0.1, 0.3, 1 / 3]),
        "vip": rng.random() < 0.3,
    }


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=";")
            writer.writeheader()
            writer.writerows(rows)
    return str(path)


def trained(count=1000, **more):
    rng = random.Random(2)
    return [customer(rng) | {"churned": rng.randrange(2)} | more for _ in range(count)]


@pytest.fixture(scope="module")
def first_day(tmp_path_factory):
    return Weeks(tmp_path_factory.mktemp("first")).fill(1, lambda _, rng: {"request": customer(rng, 50)}, 500)


@pytest.mark.parametrize("name", ["train.csv", "train.parquet"])
def test_skew_shows_on_the_first_day(first_day, tmp_path, name):
    report = first_day.report("--baseline", write(tmp_path / name, trained()))
    (finding,) = report["findings"]
    assert (finding["kind"], finding["date"], finding["column"]) == (
        "shift",
        "2026-01-05",
        "request.Age_years",
    )
    assert finding["sentence"].endswith("up from 40 in the training data.")
    assert "In the training data, but in no request: churned." in report["notes"]
    assert (
        first_day.run(
            "report", "m", "--baseline", str(tmp_path / name), "-o", str(tmp_path / "m.html")
        ).exit_code
        == 0
    )
    assert '["training data",' in (tmp_path / "m.html").read_text()


def test_another_type_and_a_new_category(first_day, tmp_path):
    found = first_day.found("--baseline", write(tmp_path / "t.csv", trained(rate="low", zip="007")))
    assert {(kind, column) for kind, _, column in found} >= {
        ("type", "request.rate"),
        ("category", "request.zip"),
    }


def test_what_is_no_baseline_is_refused(first_day, tmp_path):
    with pytest.raises(DataError, match="no column is an input of the model"):
        first_day.run("report", "m", "--baseline", write(tmp_path / "t.csv", [{"a": 1, "b": 2}]))
    with pytest.raises(SetupError, match="is no file, no training set of 'm' and no time"):
        first_day.run("report", "m", "--baseline", "2026-01-55")


@pytest.mark.parametrize("form", ["recordio", "parquet"])
def test_a_set_of_our_own(tmp_path, form):
    weeks = Weeks(tmp_path).fill(4, lambda day, rng: {"request": customer(rng, 55 if day == 3 else 40)}, 500)
    weeks.label([label(one["id"], at % 2) for at, one in enumerate(weeks.events)])
    assert weeks.run("dataset", "m", "--name", "v1", "--until", "2026-01-07", "--format", form).exit_code == 0
    for baseline in ("v1", f"{tmp_path}/manifests/m/v1", f"{tmp_path}/manifests/m/v1/train.manifest"):
        assert weeks.found("--baseline", baseline, "--since", "2026-01-07") == [
            ("shift", "2026-01-08", "request.Age_years")
        ]


def test_columns_are_the_items_of_a_lone_list(tmp_path):
    weeks = Weeks(tmp_path / "store").fill(
        1, lambda _, rng: {"request": {"v": [rng.random(), rng.random() + 1]}}
    )
    rng = random.Random(2)
    rows = [{"a": rng.random(), "b": rng.random(), "label": 1} for _ in range(500)]
    assert weeks.found("--baseline", write(tmp_path / "t.csv", rows)) == [
        ("shift", "2026-01-05", "request.v[1]")
    ]


def test_a_hashed_field_is_not_compared_with_its_plain_values(tmp_path):
    (key := tmp_path / "key").write_text("k" * 32)
    weeks = Weeks(
        tmp_path / "store", models={"m": {"layout": "envelope", "hmac_fields": ["zip"]}}, hmac_key_file=key
    )
    weeks.fill(1, lambda _, rng: {"request": customer(rng)}, 500)
    assert weeks.found("--baseline", write(tmp_path / "t.csv", trained())) == []


def test_an_input_that_no_request_has(first_day, tmp_path):
    rows = [{"label": row.pop("churned")} | row for row in trained(tickets=1, customer_id=7)]
    found = first_day.sentences("--baseline", write(tmp_path / "t.csv", rows))
    assert found[0] == "5 Jan: no request had tickets, which the training data has."


def test_a_folder_of_parquet_files_with_objects_and_dates(tmp_path):
    weeks = Weeks(tmp_path / "store").fill(1, lambda _, rng: {"request": {"who": customer(rng, 50)}}, 500)
    rng = random.Random(2)
    rows = [
        {"who": customer(rng), "label": 1, "snapshot_date": "2025-12-01", "fold": n % 2} for n in range(900)
    ]
    pq.write_to_dataset(pa.Table.from_pylist(rows), folder := tmp_path / "parts", ["fold"])
    (folder / "_SUCCESS").touch()
    report = weeks.report("--baseline", str(folder))
    assert [one["column"] for one in report["findings"]] == ["request.who.Age_years"]
    assert "5 inputs are compared with 900 rows of parts." in report["notes"]
    lacking = write(tmp_path / "t.parquet", [one | {"who": one["who"] | {"pets": 1}} for one in rows])
    assert "no request had who.pets" in weeks.sentences("--baseline", lacking)[0]
    write(folder / "other.parquet", trained())
    with pytest.raises(DataError, match="same columns"):
        weeks.report("--baseline", str(folder))
    with pytest.raises(SetupError, match="is a folder"):
        weeks.report("--baseline", str(tmp_path / "store" / "logs"))
