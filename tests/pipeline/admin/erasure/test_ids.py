import io

import pytest

from inferlog.pipeline.admin.erasure.ids import read_ids
from inferlog.pipeline.errors import SetupError


def read(content):
    notes, data = [], content.encode() if isinstance(content, str) else content
    return read_ids(io.BufferedReader(io.BytesIO(data)), "ids.csv", notes.append), " ".join(notes)


@pytest.mark.parametrize(
    "content",
    [
        "007\nauth0|9",
        "007;;\r\n;;\r\nauth0|9;;\r\n\x1a",
        "\ufeffID\r\n\r\n007\r\nauth0|9\r\n",
        "id\n007\nauth0|9\n".encode("utf-16"),
        'user;Id\nann;="007"\nbob;auth0|9\n',
        ",id\n0,007\n1,auth0|9\n",
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(content):
    assert read(content) == (["007", "auth0|9"], "")


@pytest.mark.parametrize(
    ("content", "ids", "note"),
    [
        ("Export\nid\n7\n", ["7"], "for a title"),
        ("Requests, January\n\nid,user\n7,ann\n", ["7"], "for a title"),
        ("id,user\n7,ann\n,bob\n", ["7"], "1 row with no id"),
        ('id\n7.0\n="8.0"\n', ["7", "7.0", "8.0"], "1 id of the form N.0"),
    ],
)
def test_what_is_skipped_or_converted_is_said(content, ids, note):
    found, notes = read(content)
    assert found == ids and note in notes and "7" not in notes


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("u777,ann\nu778,bob\n", "several columns"),
        ("id,ID\nu777,u778\n", "several columns"),
        ("u777\nu778\nu779\nid\nu770\n", "line 1: this looks like data"),
        ("ann\nbob\nid\nu770\n", "line 1: this looks like data"),
        ("id\nu777\nu778;ann\n", "line 3: there are more cells"),
        ("id\n7.77E+17\n", "line 2: the id was rounded"),
        ('id\n"u777\nu778\n', "unexpected end"),
        ("u777\xe9\n".encode("cp1252"), "not UTF-8"),
        ("u777\n".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_an_error_names_the_cause_and_no_value(content, cause):
    with pytest.raises(SetupError, match=cause) as caught:
        read(content)
    assert "77" not in str(caught.value)
