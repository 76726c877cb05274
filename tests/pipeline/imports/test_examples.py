"""Examples in CSV, Parquet and libsvm become the right records, or the error names the cause."""

import gzip
import io
import json
import random

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

from inferlog import read_batches
from inferlog.pipeline.imports.examples import ExampleFile, ExampleOptions
from inferlog.pipeline.imports.table import TableOptions
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.kinds import Kind, kind_of


@pytest.fixture
def encode(cli, tmp_path):
    """Returns the examples as `cat` prints them, or the message of a failure."""

    def run(content, *options, settings="", status=0):
        (tmp_path / "in").write_bytes(content.encode() if type(content) is str else content)
        (tmp_path / "c.toml").write_text(f'[datasets."*"]\n{settings}')
        run.shard = tmp_path / "out"
        cli(
            "encode",
            tmp_path / "in",
            "-o",
            run.shard,
            "--config",
            tmp_path / "c.toml",
            *options,
            status=status,
        )
        run.notes = cli.messages
        if status:
            assert not run.shard.exists()
            return run.notes
        return [json.loads(line) for line in cli("cat", run.shard).splitlines()]

    return run


FRAME = pd.DataFrame({"a": [0.5, 1200.25], "b": [True, False], "label": [1, 0]}, index=[5, 3])


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (FRAME.to_csv(), ""),
        (FRAME.to_parquet(), ""),
        (gzip.compress(FRAME.to_csv(index=False).encode()), ""),
        (pd.DataFrame({"v": [[0.5, 1], [1200.25, 0]], "y": [1, 0]}).to_parquet(), "--label-column y"),
        (
            "\ufeffTitle\r\nname;A;B;Is Spam\r\nx;0,5;1;TRUE\r\ny;1.200,25;0;FALSE\r\n",
            "--label-column is_spam --features a,b",
        ),
        ("1,0.5,1\n0,1200.25,0\n", ""),
        ("1,0;0,5;1,0\n0,0;1200,25;0,0\n", ""),
        ("0.5,1,1\n1200.25,0,0\n", "--label-column 3"),
        ("0,1,2\n0.5,1,1\n1200.25,0,0\n", "--label-column 2"),
    ],
    ids=range(9),
)
def test_each_form_of_a_table_gives_the_same_records(encode, content, options):
    found = [(one["features"], one["label"]) for one in encode(content, *options.split())]
    assert found == [([0.5, 1], 1), ([1200.25, 0], 0)]


def test_ids_gaps_and_no_labels(encode):
    encode("ID,a,b,label\n007,,inf,0\n8,1,2,1\n9,0,1,2\n")
    batch = next(read_batches(encode.shard))
    assert list(batch.ids) == ["007", "8", "9"]
    np.testing.assert_array_equal(batch.features[0], [np.nan, np.inf])
    assert encode("Title\n\na,b\n1,2\n", "--no-label") == [{"dataset": "out", "features": [1, 2]}]
    assert encode("label,a,b\n0,1,2\n")[0]["features"] == [1, 2]


def test_matrices_and_sparks_vectors(encode):
    [found] = encode(pd.DataFrame({"m": [[[1, 2], [3, 4]]], "label": [[0, 1]]}).to_parquet())
    assert found["features"] == {"shape": [2, 2], "values": [1, 2, 3, 4]} and found["label"] == [0, 1]
    sparse = {"type": 0, "size": 2, "indices": [1], "values": [5.0]}
    dense = {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0]}
    found = encode(pd.DataFrame({"features": [sparse, dense], "label": [0, 1]}).to_parquet())
    assert [one["features"] for one in found] == [
        {"shape": [2], "indices": [1], "values": [5]},
        {"shape": [2], "indices": [0, 1], "values": [1, 2]},
    ]


@pytest.mark.parametrize("zero_based", [True, False])
def test_libsvm_gives_what_scikit_learn_wrote(encode, zero_based):
    draw = np.random.default_rng(3)
    features, labels = draw.normal(size=(50, 9)) * (draw.random((50, 9)) < 0.3), draw.integers(-1, 2, 50)
    features[0] = features[:, 0] = 0  # so that only the comment tells where the indexes start
    dump_svmlight_file(features, labels, file := io.BytesIO(), zero_based=zero_based, comment="a, b")
    encode(file.getvalue(), settings="value_type = 'float64'")
    batch = next(read_batches(encode.shard))
    np.testing.assert_allclose(batch.features.toarray(), features, rtol=1e-15)
    assert batch.labels.tolist() == labels.tolist()


def test_libsvms_weights_queries_comments_and_width(encode):
    text = "\ufeff+1:0.5\tqid:7\t3:1 1:2e-1 # a, b\r\n\r\n1,2 2:1\r\n 2:1\r\n"
    first, second, third = encode(text)
    assert first["features"] == {"shape": [3], "indices": [0, 2], "values": [0.2, 1]}
    assert (first["label"], first["provenance"]) == (1, {"qid": 7, "weight": 0.5})
    assert second["label"] == [1, 2] and "label" not in third
    assert "--index-base 0" in encode.notes and "The width is 3" in encode.notes
    expected = {"shape": [9], "indices": [2], "values": [1]}
    assert encode(text, "--index-base", "0", settings="width = 9")[1]["features"] == expected
    assert encode("3:1\n", "--no-label", "--width", "9")[0]["features"] == expected
    assert kind_of(b"1,2026-01-31 10:00\n2,2026-01-31 11:00\n") is Kind.CSV


@pytest.mark.parametrize(
    ("content", "options", "settings", "message"),
    [
        ("a,target\n1,2\n", "", "", "no column is named 'label', only 'a', 'target'; give --label-column"),
        ("a,label\n1,2\nx,3\n", "", "", "line 3: the cell in the column 'a' is not a number"),
        ("a,label\n1,2\n1,cat\n", "", "", "line 3: the cell in the column 'label' is not a number"),
        ("a,label\n1,2\n1,\n", "", "", "line 3: the row has no label"),
        ("0,1,2\n3,4,5\n", "", "", "may be the header"),
        ("a,label\n1,2\n", "", "width = 2", "line 2: the dataset is 2 wide"),
        ("a,label\n1,2\n0.5,1\n", "", "value_type = 'int32'", "line 3: "),
        (
            pd.DataFrame({"v": [[1], [1, 2]], "label": [0, 1]}).to_parquet(),
            "",
            "",
            "row 2: the row has 2 features",
        ),
        (pd.DataFrame({"v": ["a"], "label": [0]}).to_parquet(), "", "", "row 1: the column 'v' doesn't hold"),
        ("1 1:1\n1 2:x\n", "", "", "line 2: expected index:value at character 3"),
        ("1 1:1\ncat 2:1\n", "", "", "line 2: the line doesn't start with a number"),
        ("1 1:1 # a\r0 2:1\r", "", "", "line 1: lines end with CR alone"),
        ("id,a,label\nx,1,1\nTotal,1,1\n", "", "", "line 3: the last row looks like the totals"),
        ("1 1:1 1:2\n", "", "", "line 1: an index is repeated"),
        ("1 1:1\n1 5:1\n", "--width 4", "", "line 2: an index is not from 1 to 4"),
        ("1 0:1\n", "--index-base 1 --width 4", "", "line 1: an index is not from 1"),
        ('{"features": [1]}', "--label-column y", "", "these options need CSV, Parquet or libsvm"),
    ],
    ids=range(17),
)
def test_the_cause_is_named_and_nothing_is_written(encode, content, options, settings, message):
    assert message in encode(content, *options.split(), settings=settings, status=1)


@pytest.mark.parametrize(
    ("kind", "whole"),
    [
        (Kind.LIBSVM, b"# note\n+1:0.5 qid:7 3:1 1:2e-1 # a\n1,2 2:nan 10:.5\n0\n"),
        (Kind.CSV, b'id,a,v,label,split\n1,0.5,"[1, 2]",1,train\n2,,[3 4],0,test\n'),
        (Kind.CSV, b"1,0.5,2\n0,,3\n"),
    ],
)
def test_a_damaged_file_is_read_or_refused(kind, whole):
    draw, refused = random.Random(4), 0
    for _ in range(2000):
        data = bytearray(whole)
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(data))
            data[at : at + draw.randint(0, 2)] = draw.choice(
                [draw.randbytes(1), b"9" * 19, *b': , . - # e [ ] {} "'.split(), b" ", b"\n"]
            )
        try:
            stream = io.BufferedReader(io.BytesIO(data))
            file = ExampleFile(stream, "in", kind, "d", {}, ExampleOptions(TableOptions()))
            assert all(json.loads(text)["dataset"] == "d" for _, text in file)
        except DataError:
            refused += 1
    assert 0 < refused < 2000


@pytest.mark.parametrize("header", ["label,a,b\n", ""])
def test_a_number_may_have_leading_zeros(encode, header):
    found = encode(header + "01,07,-00.5\n0,12,00\n")
    assert [(one["features"], one["label"]) for one in found] == [([7, -0.5], 1), ([12, 0], 0)]


def test_sparks_vector_may_stand_beside_other_features(encode):
    sparse = {"type": 0, "size": 2, "indices": [1], "values": [5.0]}
    [found] = encode(pd.DataFrame({"a": [3], "v": [sparse], "label": [0]}).to_parquet())
    assert found["features"] == [3, 0, 5]
