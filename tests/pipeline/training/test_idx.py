import functools
import gzip
import hashlib
import json
import os
import random
import threading
import tracemalloc
from datetime import datetime
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from scipy import sparse

from inferlog import DataError, idx_feature_names, read_batches, read_idx, write_idx, write_shard
from inferlog.agents.training.settings import DatasetSettings
from inferlog.pipeline.store.store import StorageSettings
from inferlog.pipeline.training.idx_files import IdxExamples, open_pair
from tests.agents.training.running import process
from tests.schemas.records import VECTORS, mutated, numbers

IDX = VECTORS / "idx"
EXPECTED = json.loads((IDX / "expected.json").read_text())
SOUND = [case for case in EXPECTED["files"] if "error" not in case and not case["fault"]]
DAMAGED = [case for case in EXPECTED["files"] if case not in SOUND]
PAIRS = [case for case in EXPECTED["pairs"] if "error" not in case]
CAUSES = {
    "bad_dimension_count": "bad dimension count: expected 1 to 127, found",
    "truncated_header": "the header is cut: expected",
    "too_little_data": "too little data: expected",
    "too_much_data": "too much data: expected",
    "bad_shape": "bad shape: expected sizes of 1 to",
    "bad_type": "bad type: expected one of",
    "size_overflow": "too little data: expected",
    "out_of_memory": "too little data: expected",
    "value_not_representable": "can't hold",
    "too_many_dimensions": "bad dimension count: expected 1 to 127, found",
    "wrong_value_count": "needs 4 values, found 3",
}


def content(path):
    data = path.read_bytes()
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


def file_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.get("file") or case["features"])


@file_cases(SOUND)
def test_a_sound_file_is_read_and_written_as_by_tribuo(case, tmp_path):
    rows = np.concatenate([batch.features for batch in read_idx(IDX / case["file"], batch_size=2)])
    values = np.array(numbers(case["values"]), float)
    assert len(rows) == case["shape"][0] and rows.astype(float).tobytes() == values.tobytes()
    write_idx(tmp_path / case["file"], values, case["type"].lower(), shape=case["shape"])
    assert content(tmp_path / case["file"]) == content(IDX / case["file"])
    assert (tmp_path / case["file"]).read_bytes().startswith(b"\x1f\x8b") == case["file"].endswith(".gz")


@file_cases(SOUND)
def test_encode_then_export_gives_back_the_bytes(case, cli, tmp_path):
    source = IDX / case["file"]
    cli("idx", "encode", source, source, "-o", tmp_path / "a.pbr")
    cli("idx", "export", tmp_path / "a.pbr", "-o", tmp_path / "x", "--labels", tmp_path / "y.gz")
    assert (tmp_path / "x").read_bytes() == content(tmp_path / "y.gz") == content(source)


@file_cases(DAMAGED)
def test_a_damaged_file_is_refused_by_name_and_leaves_no_output(case, cli, tmp_path):
    kind = case["error"]["kind"] if "error" in case else case["fault"]
    message = cli("idx", "encode", IDX / case["file"], "-o", tmp_path / "a.pbr", status=1)
    assert f"{case['file']}: {'damaged gzip' if case['gzip'] else CAUSES[kind]}" in message
    assert not list(tmp_path.iterdir())


@file_cases(EXPECTED["pairs"])
def test_pairs_equal_tribuos(case):
    batches = read_idx(IDX / case["features"], IDX / case["outputs"], 1, sparse=True)
    if "error" in case:
        with pytest.raises(DataError, match=r"different counts: .* 3 examples in .* found 1 in"):
            next(batches)
        return
    for batch, expected in zip(batches, case["examples"], strict=True):
        names = idx_feature_names(batch.features.shape[1])
        assert [names[column] for column in batch.features.indices] == list(expected["features"])
        np.testing.assert_array_equal(batch.features.data, numbers(list(expected["features"].values())))
        outputs = [json.loads(text) for text in expected["output"].split(",")]
        assert repr(batch.labels.ravel().tolist()) == repr(outputs)


@pytest.mark.parametrize("case", EXPECTED["rejected_writes"], ids=lambda case: case["error"]["kind"])
def test_writes_that_tribuo_refuses_are_refused(case, tmp_path):
    values = np.array(numbers(case["values"]), float)
    with pytest.raises(DataError, match=CAUSES[case["error"]["kind"]]):
        write_idx(tmp_path / "a.gz", values, case["type"].lower(), shape=case["shape"])
    assert not list(tmp_path.iterdir())


def test_the_type_follows_the_array_and_nothing_is_rounded(tmp_path):
    write_idx(tmp_path / "a", np.array([np.nan], np.float32))
    assert (tmp_path / "a").read_bytes().hex() == "00000d01000000017fc00000"
    with pytest.raises(DataError, match="value 1 is 9007199254740993, which double can't hold"):
        write_idx(tmp_path / "a", [1, 2**53 + 1], "double")
    with pytest.raises(ValueError, match="give an idx_type"):
        write_idx(tmp_path / "a", [1])


@pytest.mark.parametrize("is_sparse", [False, True])
@file_cases(PAIRS)
def test_a_worker_makes_of_the_messages_the_records_that_encode_writes(case, is_sparse):
    rules = {"features_field": "x", "label_field": "y"} if is_sparse else {}
    with open_pair(IDX / case["features"], IDX / case["outputs"], None, StorageSettings()) as pair:
        examples = IdxExamples(pair, is_sparse, None)
        kept = process(examples.messages("d", "test", DatasetSettings(**rules)), {"d": rules})
        assert b"".join(kept.runs["d", "test"].parts) == b"".join(data for _, data in examples.records())


def test_a_download_that_is_a_web_page_or_cut_says_what_was_expected_and_found(tmp_path):
    (tmp_path / "a.gz").write_text("<html>")
    with pytest.raises(DataError, match=r"a.gz: bad magic: expected IDX, but the file is a web page"):
        next(read_idx(tmp_path / "a.gz"))
    (tmp_path / "b").write_bytes((IDX / "ubyte-2d.idx").read_bytes()[:-5])
    with pytest.raises(DataError, match=r"b: too little data: expected 12 bytes .* \[3, 4\], found 7"):
        next(read_idx(tmp_path / "b"))


def test_one_of_eight_int32_label_columns_can_be_chosen(cli, tmp_path):
    write_idx(tmp_path / "y", np.arange(24, dtype=np.int32).reshape(3, 8))
    encode = "idx", "encode", IDX / "ubyte-2d.idx", tmp_path / "y", "-o", tmp_path / "a.pbr"
    cli(*encode, "--label-column", 2)
    assert [json.loads(line)["label"] for line in cli("cat", tmp_path / "a.pbr").splitlines()] == [2, 10, 18]
    cli("idx", "export", tmp_path / "a.pbr", "-o", tmp_path / "x", "--labels", tmp_path / "z")
    assert (tmp_path / "z").read_bytes().hex() == "00000c0100000003000000020000000a00000012"
    cli(*encode, "--value-type", "float32")
    labels = next(read_batches(tmp_path / "a.pbr")).labels
    assert (labels.shape, labels.dtype) == ((3, 8), "float32")
    assert "no label column 8: the labels have 8" in cli(*encode, "--label-column", 8, status=1)


def provenance(cli, source, shard):
    cli("idx", "encode", source, "-o", shard)
    return json.loads(cli("cat", shard).splitlines()[0])["provenance"]["idx"]


def test_records_name_the_file_that_they_came_from(cli, tmp_path):
    source = tmp_path / "images.gz"
    source.write_bytes((IDX / "byte-3d.idx.gz").read_bytes())
    os.utime(source, (0, 86400))
    assert provenance(cli, source, tmp_path / "a.pbr")["features"] == {
        "url": f"file://{source}",
        "sha256": hashlib.sha256(source.read_bytes()).hexdigest(),
        "modified": "1970-01-02T00:00:00.000Z",
        "type": "byte",
        "shape": [3, 2, 5],
    }


class Downloads(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith(("/cut", "/denied")):
            self.do_HEAD()
            self.wfile.write((IDX / "ubyte-2d.idx").read_bytes()[:-5])
        else:
            super().do_GET()

    def do_HEAD(self):
        if self.path.startswith(("/cut", "/denied")):
            self.send_response(200 if self.path.startswith("/cut") else 403)
            self.send_header("Content-Length", "24")
            self.end_headers()
        else:
            super().do_HEAD()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Downloads, directory=IDX)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_web_address_is_read_and_its_secrets_are_not_kept(cli, tmp_path, web):
    name = "byte-3d.idx.gz"
    found = provenance(cli, f"http://me:secret@{web}/{name}?token=secret", tmp_path / "a.pbr")["features"]
    assert found["url"] == f"http://{web}/{name}"
    assert datetime.fromisoformat(found["modified"]).timestamp() == int((IDX / name).stat().st_mtime)


@pytest.mark.parametrize(
    ("name", "cause"), [("none", "no such file"), ("denied", "403"), ("cut", "received 19 of 24 bytes")]
)
def test_a_failed_download_names_the_file_and_the_cause_but_no_secret(cli, tmp_path, web, name, cause):
    url = f"http://me:secret@{web}/{name}?token=secret"
    message = cli("idx", "encode", url, "-o", tmp_path / "a.pbr", status=2)
    assert f"http://{web}/{name}" in message and cause in message and "secret" not in message
    assert not list(tmp_path.iterdir())


def test_shards_from_elsewhere_export_as_asked_or_not_at_all(cli, tmp_path):
    write_shard(tmp_path / "in/a.pbr", sparse.csr_array([[0, 1, 0, 2]]), [300])
    export = "idx", "export", tmp_path / "in", "-o", tmp_path / "out/x", "--labels", tmp_path / "out/y"
    assert "300.0, which ubyte can't hold" in cli(*export, "--label-type", "ubyte", status=1)
    assert "doesn't fit rows of 4" in cli(*export, "--shape", "3,2", status=1)
    assert "bad shape" in cli(*export, "--shape", "-2,-2", status=1)
    assert not list(tmp_path.glob("out/*"))
    cli(*export, "--type", "ubyte", "--shape", "2,2")
    assert (tmp_path / "out/x").read_bytes().hex() == "0000080300000001000000020000000200010002"
    assert (tmp_path / "out/y").read_bytes().hex() == "00000d010000000143960000"


def test_memory_does_not_follow_the_file_or_its_header(cli, tmp_path):
    write_idx(tmp_path / "big.gz", np.zeros((6000, 1000), np.float64))
    tracemalloc.start()
    cli("idx", "encode", tmp_path / "big.gz", "-o", tmp_path / "a.pbr")
    cli("idx", "export", tmp_path / "a.pbr", "-o", tmp_path / "again")
    cli("idx", "encode", IDX / "damaged-size-huge.idx", "-o", tmp_path / "b.pbr", status=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "again").stat().st_size / 2


def test_mutated_files_give_rows_or_our_own_error(tmp_path):
    rng, refused = random.Random(8), 0
    seeds = [(IDX / name).read_bytes() for name in ("short-3d.idx", "ubyte-1d.idx.gz", "float-1d.idx")]
    for _ in range(600):
        (tmp_path / "a").write_bytes(mutated(rng, rng.choice(seeds)))
        try:
            list(read_idx(tmp_path / "a"))
        except DataError:
            refused += 1
    assert 200 < refused < 600
