"""When files close, and what a crash, a freeze or a slow store does to them."""

import asyncio
import itertools
import os
import threading

import pytest

from inferlog.pipeline.errors import Stop
from inferlog.pipeline.sink import budget, filler
from inferlog.pipeline.store.store import StoreError
from tests.e2e.harness import event, example, parse_records
from tests.pipeline.sink.running import (
    HookedStore,
    Killed,
    assigned,
    consume,
    contents,
    give,
    killing_from,
    new_lane,
    numbers,
    numbers_by_file,
    until,
)

MIXED = [event(n, f"m{n % 2}", time_ms=n // 2 % 2 * 3_600_000) for n in range(12)]


def plain(count):
    return [event(n) for n in range(count)]


def noisy(count, models=1):
    return [event(n, f"m{n % models}", request={"n": n, "x": os.urandom(5000).hex()}) for n in range(count)]


@pytest.mark.parametrize("shares", [False, True], ids=["own files", "shared files, and then not"])
def test_a_kill_at_every_store_call_and_a_restart_with_other_limits(tmp_path, shares):
    for fatal in itertools.count():
        root = tmp_path / str(fatal)
        store = HookedStore(root, killing_from(fatal))
        try:
            asyncio.run(consume(new_lane(store, logs={"max_records": 7, "shared_files": shares}), MIXED))
            break
        except Killed:
            before = contents(root)
        asyncio.run(consume(new_lane(HookedStore(root), logs={"max_records": 5}), MIXED))
        assert numbers(root) == list(range(12)), fatal
        assert before.items() <= contents(root).items() and not contents(root, "_staging")
    assert fatal > 25


def test_a_worker_frozen_at_any_step_changes_no_committed_byte(tmp_path):
    async def run(root, step):
        frozen, woken = threading.Event(), threading.Event()

        def freeze(number):
            if number == step:
                frozen.set()
                woken.wait()

        zombie = asyncio.create_task(
            consume(new_lane(HookedStore(root, freeze), logs={"max_records": 7}), MIXED)
        )
        await until(lambda: frozen.is_set() or zombie.done())
        await consume(new_lane(HookedStore(root)), MIXED)
        before = contents(root), contents(root, "_journal")
        woken.set()
        await zombie
        assert (contents(root), contents(root, "_journal")) == before and numbers(root) == list(range(12))
        return zombie.result().fenced if frozen.is_set() else None

    fenced = []
    while (outcome := asyncio.run(run(tmp_path / str(len(fenced)), len(fenced)))) is not None:
        fenced.append(outcome)
    assert len(fenced) > 25 and sum(fenced) > 10


def test_one_record_and_silence_give_a_file_and_a_burst_after_a_lull_gives_one_more(tmp_path):
    async def run():
        async with assigned(new_lane(HookedStore(tmp_path), logs={"max_age": 0.5})) as partition:
            await give(partition, plain(1))
            await until(lambda: partition.committed == 1)
            await asyncio.sleep(0.6)
            for count in range(2, 11):
                await give(partition, plain(count))
            await until(lambda: partition.committed == 10)

    asyncio.run(run())
    assert numbers_by_file(tmp_path) == [[0], list(range(1, 10))]


def test_two_hours_that_interleave_give_two_files(tmp_path):
    asyncio.run(
        consume(new_lane(HookedStore(tmp_path)), [event(n, time_ms=3_599_999 + n % 2) for n in range(500)])
    )
    assert numbers_by_file(tmp_path) == [list(range(0, 500, 2)), list(range(1, 500, 2))]


def test_files_close_at_their_record_count(tmp_path):
    asyncio.run(consume(new_lane(HookedStore(tmp_path), logs={"max_records": 70}), plain(250)))
    assert list(map(len, numbers_by_file(tmp_path))) == [70, 70, 70, 40]


@pytest.mark.parametrize("codec", ["none", "gzip", "zstd"])
def test_logs_close_near_their_size(tmp_path, codec):
    lane = new_lane(HookedStore(tmp_path), logs={"max_bytes": "2MB", "compression": codec})
    asyncio.run(consume(lane, noisy(1500)))
    *full, _ = map(len, contents(tmp_path).values())
    assert (
        len(full) >= 3
        and all(2e6 <= size < 2.3e6 for size in full)
        and numbers(tmp_path) == list(range(1500))
    )


def test_shards_close_near_their_size(tmp_path):
    lane = new_lane(HookedStore(tmp_path), "training", training={"max_bytes": 10_000})
    asyncio.run(consume(lane, [example(n) for n in range(1000)]))
    shards = contents(tmp_path, "training")
    *full, _ = map(len, shards.values())
    assert len(full) >= 3 and all(10_000 <= size < 11_000 for size in full)
    assert [r.uid for item in shards.items() for r in parse_records(*item)] == [f"x{n}" for n in range(1000)]


@pytest.mark.parametrize("delay", [0, 0.008, 0.009, 0.01, 0.011, 0.012, 0.03])
def test_the_timer_and_a_revoke_make_one_commit(tmp_path, delay):
    async def run():
        async with assigned(new_lane(HookedStore(tmp_path), logs={"max_age": 0.01})) as partition:
            await give(partition, plain(1))
            await asyncio.sleep(delay)

    asyncio.run(run())
    assert len(contents(tmp_path, "_journal")) == 1 and numbers(tmp_path) == [0]


def test_open_files_are_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(filler, "MAX_OPEN_FILES", 20)
    asyncio.run(consume(new_lane(HookedStore(tmp_path)), [event(n, f"m{n}") for n in range(50)]))
    assert len(contents(tmp_path, "_journal")) == 3 and numbers(tmp_path) == list(range(50))


def test_a_stalled_store_pauses_all_partitions_within_one_budget(tmp_path):
    working = threading.Event()
    working.set()
    lane, values = new_lane(HookedStore(tmp_path, lambda _: working.wait()), memory="16MiB"), noisy(1500, 50)

    async def run():
        async with assigned(lane, 0) as one, assigned(lane, 1) as two:
            working.clear()
            giving = asyncio.gather(give(one, values), give(two, values))
            await until(lambda: lane.metrics.stalled)
            await asyncio.sleep(0.1)
            held, read = lane.budget.open + lane.budget.in_flight, one.offset + two.offset
            working.set()
            await giving
        assert held < 16 * 2**20 and read < 1500

    asyncio.run(run())
    assert numbers(tmp_path) == sorted([*range(1500)] * 2)
    assert (lane.budget.open, lane.budget.in_flight) == (0, 0)


@pytest.mark.parametrize(("every", "stops"), [(20, False), (5, True)])
def test_the_reject_limit(tmp_path, every, stops):
    values = [event(n) if n % every else b"{" for n in range(2500)]
    work = consume(new_lane(HookedStore(tmp_path), max_reject_pct=10), values)
    if stops:
        with pytest.raises(Stop, match="200 of the last 1000"):
            asyncio.run(work)
    else:
        assert asyncio.run(work).committed == 2500


def test_a_partition_that_the_store_refuses_gives_its_memory_to_the_others(tmp_path, monkeypatch):
    class Refusing(HookedStore):
        refuses = True

        def stage(self, path, data):
            if self.refuses and path.startswith("_staging/inference-events/0/"):
                raise StoreError("refused")
            super().stage(path, data)

    monkeypatch.setattr(budget, "_SHED_SECONDS", 0.1)
    store, values = Refusing(tmp_path), noisy(1500, 20)
    lane = new_lane(store, memory="16MiB")

    async def run():
        async with assigned(lane, 0) as refused:
            giving = asyncio.create_task(give(refused, values))
            await until(lambda: refused.paused_at)
            await consume(lane, values, 1)
            assert refused.was_shed and numbers(tmp_path) == list(range(1500))
            await giving
        async with assigned(lane, 0, on_trial=True) as again:
            giving = asyncio.create_task(give(again, values))
            await until(lambda: again.paused_at)
            assert again.offset <= 100
            store.refuses = False
            await giving

    asyncio.run(run())
    assert numbers(tmp_path) == sorted([*range(1500)] * 2)
