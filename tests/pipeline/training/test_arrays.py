"""read_batches and write_shard."""

import gzip
import json
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from scipy import sparse

from benchmarks.peers import PEER_ENVIRONMENT, peer_python
from inferlog import DataError, read_batches, write_shard
from tests.schemas.records import library_frame, numbers, vectors


@pytest.fixture
def shard(tmp_path):
    return tmp_path / "a.pbr"


def whole(source, **options):
    [batch] = read_batches(source, 10**9, **options)
    return batch


def sdk_arrays(case):
    given, labels = case["features"], case["labels"]
    if given["kind"] == "dense":
        features = np.array(numbers(given["rows"]), given["dtype"]).reshape(given["shape"])
    else:
        values, indices = ([n for row in given["rows"] for n in row[part]] for part in ("values", "indices"))
        starts = np.cumsum([0, *(len(row["values"]) for row in given["rows"])])
        features = sparse.csr_array((np.array(values, given["dtype"]), indices, starts), given["shape"])
    return features, labels and np.array(numbers(labels["values"]), labels["dtype"])


@pytest.mark.parametrize("case", vectors("recordio_sdk.jsonl"), ids=lambda case: case["name"])
def test_the_sdks_vectors_are_written_and_read(case, shard):
    features, labels = sdk_arrays(case)
    types = {
        option: "int32" if array.dtype.kind in "iu" else array.dtype.name
        for option, array in (("value_type", features), ("label_type", labels))
        if array is not None
    }
    if case["rule"] == "label_count" or "range" in (case["error"] or "") or "duplicate" in case["name"]:
        with pytest.raises(DataError, match=r"rows of features and \d labels|whole numbers|repeated"):
            write_shard(shard, features, labels, **types)
        assert not list(shard.parent.iterdir())
        return
    write_shard(shard, features, labels, **types)
    if case["rule"] != "rejected_dtype":  # we take these
        assert shard.read_bytes().hex() == case["hex"]
    if not features.shape[0]:
        assert not list(read_batches(shard))
        return
    batch = whole(shard)
    assert batch.features.shape == features.shape and batch.features.dtype == types["value_type"]
    np.testing.assert_array_equal(batch.labels, labels)
    if sparse.issparse(features):
        for part in ("data", "indices", "indptr"):
            np.testing.assert_array_equal(getattr(batch.features, part), getattr(features, part))
    else:
        np.testing.assert_array_equal(batch.features, features)


@pytest.mark.parametrize("kind", [np.asarray, np.asfortranarray, sparse.csc_matrix])
@pytest.mark.parametrize("size", [7, 1000, 2999])
def test_batches_have_the_size_asked_for_across_blocks_and_shards(tmp_path, kind, size):
    rng = np.random.default_rng(0)
    features, labels = rng.integers(0, 3, (3000, 400)), rng.integers(0, 9, (3000, 2))
    for name, rows in (("b", slice(10, None)), ("a/0", slice(10)), ("a/1", slice(0))):
        write_shard(tmp_path / name, kind(features[rows]), labels[rows], ids=range(3000)[rows])
    (tmp_path / "_SUCCESS").write_text("hidden")
    batches = list(read_batches(tmp_path, size))
    assert [len(batch) for batch in batches] == [min(size, 3000 - at) for at in range(0, 3000, size)]
    found = [b.features.toarray() if kind is sparse.csc_matrix else b.features for b in batches]
    assert np.array_equal(np.concatenate(found), features)
    assert np.array_equal(np.concatenate([batch.labels for batch in batches]), labels)
    assert [uid for batch in batches for uid in batch.ids] == list(map(str, range(3000)))


def test_images_are_flattened_and_batches_can_be_changed_in_place(shard):
    write_shard(shard, np.arange(8, dtype=np.uint8).reshape(2, 2, 2))
    batch = whole(shard)
    batch.features[:] *= 2
    assert (batch.features.tolist(), batch.labels) == ([[0, 2, 4, 6], [8, 10, 12, 14]], None)


@pytest.mark.parametrize("rows", [[0, 1, 1], [1, 0, 1], [1, 1, 0], [0], [0, 0]])
def test_an_all_zero_sparse_row_anywhere(shard, rows):
    matrix = np.outer(rows, [0, 2, 0])
    write_shard(shard, sparse.csr_array(matrix), rows)
    batch = whole(shard)
    assert np.array_equal(batch.features.toarray(), matrix) and batch.labels.tolist() == rows


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_follows_the_non_zeros_of_a_wide_matrix(shard):
    matrix = sparse.csr_array((np.ones(1000), np.arange(1000) * 10**9, np.arange(1001)), (1000, 10**12))
    assert peak_bytes(lambda: write_shard(shard, matrix)) < 2**22
    assert peak_bytes(lambda: whole(shard)) < 2**23
    assert np.array_equal(whole(shard).features.indices, matrix.indices)


def test_memory_does_not_grow_with_the_shard(shard):
    features = np.ones((25_000, 1000), np.uint8)
    assert peak_bytes(lambda: write_shard(shard, features)) < 5e6
    assert peak_bytes(lambda: sum(map(len, read_batches(shard)))) < 30e6 < shard.stat().st_size / 3


@pytest.mark.parametrize("key", [-1, 4])
def test_an_index_outside_the_matrix_is_refused(shard, key):
    with pytest.raises(DataError, match="negative or not below 4"):
        write_shard(shard, sparse.csr_array(([1], [key], [0, 1]), (1, 4)))


@pytest.mark.parametrize(("features", "cause"), [([1, 2], "a row for each"), ([["a"]], "real numbers")])
def test_a_failed_write_keeps_the_old_shard(shard, features, cause):
    shard.write_bytes(b"old")
    with pytest.raises(DataError, match=cause):
        write_shard(shard, features)
    assert shard.read_bytes() == b"old"


def test_damage_past_the_first_block_is_named_by_its_position(shard):
    record = library_frame([1] * 1000)
    shard.write_bytes(record * 1000 + b"junk" + record)
    with pytest.raises(DataError, match=f"a.pbr: byte {len(record) * 1000}: expected the recordIO magic"):
        list(read_batches(shard))


def test_shards_of_different_widths_are_refused(tmp_path):
    write_shard(tmp_path / "a.pbr", [[1]])
    write_shard(tmp_path / "b.pbr", [[1, 2]])
    with pytest.raises(DataError, match=r"b\.pbr: byte 0: the row is dense float32 of width 2"):
        list(read_batches(tmp_path))


def test_nothing_to_read_is_an_error(tmp_path):
    for source in (tmp_path, tmp_path / "missing"):
        with pytest.raises(FileNotFoundError, match=str(source)):
            read_batches(source)


def test_a_manifest_from_elsewhere_and_a_gzipped_shard(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(library_frame([1])))
    write_shard(tmp_path / "b[1]", [[2]])
    manifest = tmp_path / "list.json"
    manifest.write_text(json.dumps([{"prefix": f"{tmp_path}/"}, "b[1]", "a.gz"]) + "\r\n", "utf-8-sig")
    assert whole(manifest).features.tolist() == [[2], [1]]
    manifest.write_text('["a.gz"]')
    with pytest.raises(DataError, match="not a manifest"):
        whole(manifest)


def test_a_shard_and_a_folder_on_s3(s3):
    folder, options = s3.new_bucket() + "/data", {"storage_options": {"endpoint_url": s3.endpoint}}
    write_shard(f"{folder}/a.pbr", [[1]], **options)
    write_shard(f"{folder}/a.pbr2", [[2]], **options)
    assert whole(f"{folder}/a.pbr", **options).features.tolist() == [[1]]
    assert whole(f"{folder}/", **options).features.tolist() == [[1], [2]]
    with pytest.raises(FileNotFoundError):
        whole(f"{folder}/none", **options)


def test_the_api_loads_neither_faust_nor_kafka():
    code = (
        "import sys; from inferlog import *; print(sorted({'faust', 'aiokafka', 'scipy'} & {*sys.modules}))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['scipy']\n"


SDK_SIDE = """
import numpy as np
from scipy.sparse import csr_matrix
from sagemaker.amazon import common

for dtype, kind in (("float32", "float32"), ("float64", "float64"), ("int64", "int32")):
    features, labels = (np.load(f"{part}.npy").astype(dtype) for part in ("features", "labels"))
    with open(f"sdk-dense-{kind}", "wb") as dense, open(f"sdk-sparse-{kind}", "wb") as sparse:
        common.write_numpy_to_dense_tensor(dense, features, labels)
        common.write_spmatrix_to_sparse_tensor(sparse, csr_matrix(features), labels)
    for form in ("dense", "sparse"):
        with open(f"our-{form}-{kind}", "rb") as shard:
            records = common.read_records(shard)
        rows = np.zeros((len(records), features.shape[1] + 1))
        for row, record in zip(rows, records):
            tensor = getattr(record.features["values"], f"{kind}_tensor")
            row[list(tensor.keys) if tensor.shape else slice(-1)] = list(tensor.values)
            [row[-1]] = getattr(record.label["values"], f"{kind}_tensor").values
        np.save(f"read-{form}-{kind}", rows)
"""


@pytest.mark.slow
@pytest.mark.tools
@pytest.mark.timeout(900)  # the first run builds the SDK's environment
def test_the_sagemaker_sdk_reads_our_shards_and_we_read_its(tmp_path):
    rng = np.random.default_rng(6)
    features, labels = rng.normal(0, 1e6, (200, 300)) * (rng.random((200, 300)) < 0.2), rng.normal(0, 9, 200)
    features[3] = 0
    np.save(tmp_path / "features", features)
    np.save(tmp_path / "labels", labels)
    cases = [(form, kind) for form in ("dense", "sparse") for kind in ("float32", "float64", "int32")]
    for form, kind in cases:
        rows = features.astype(kind) if form == "dense" else sparse.csr_array(features.astype(kind))
        write_shard(
            tmp_path / f"our-{form}-{kind}", rows, labels.astype(kind), value_type=kind, ids=range(200)
        )
    command = [peer_python("sagemaker"), "-c", SDK_SIDE]
    subprocess.run(command, cwd=tmp_path, env=os.environ | PEER_ENVIRONMENT, check=True)
    for form, kind in cases:
        expected = np.column_stack([features, labels]).astype(kind)
        assert np.array_equal(np.load(tmp_path / f"read-{form}-{kind}.npy"), expected)
        batch = whole(tmp_path / f"sdk-{form}-{kind}")
        rows = batch.features if form == "dense" else batch.features.toarray()
        assert np.array_equal(np.column_stack([rows, batch.labels]), expected)
