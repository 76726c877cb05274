from urllib.parse import unquote

from hypothesis import example, given
from hypothesis import strategies as st

from inferlog.agents.contract import Route
from inferlog.pipeline.store.layout import Source, encode_name, file_origin, folder_of


@given(st.text(min_size=1, max_size=200))
@example("..")
@example("_journal")
@example("é" * 100)
def test_a_name_stays_one_visible_folder_of_its_own(name):
    text = encode_name(name)
    assert "/" not in text and text[0] not in "._" and len(text) <= 240 and text.isascii()
    assert text != encode_name(name + "x")
    assert "~" in text or unquote(text) == name


def test_the_template_is_filled_with_the_event_time():
    route = Route("logs", "{hour}", 491_639)
    assert folder_of(route, "{year}/{month}/{day}/{hour}/m={model}") == "logs/2026/01/31/23/m=%7Bhour%7D"


def test_a_files_name_gives_its_origin():
    assert file_origin(f"logs/x/{Source('a-1', 2, 3).file_stem(45)}.jsonl.zst") == ("a-1~3", 2, 45)
