import pytest

from inferlog.pipeline.admin.replay import Ledger
from inferlog.pipeline.errors import Stop
from tests.pipeline.sink.running import HookedStore


def test_of_two_replays_at_once_only_one_may_send(tmp_path):
    one, other = (Ledger(HookedStore(tmp_path), "dead-letters/t/f") for _ in range(2))
    one.claim([1, 2])
    with pytest.raises(Stop, match="another replay"):
        other.claim([1, 2])
    assert Ledger(HookedStore(tmp_path), "dead-letters/t/f").unsure == {1, 2}
    one.finish([1])
    later = Ledger(HookedStore(tmp_path), "dead-letters/t/f")
    assert (later.sent, later.unsure) == ({1}, set())
