"""Workers that share partitions, come and go, and run one agent or several."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.e2e.harness import event, example, wait_until


def test_a_rolling_restart_under_load_makes_progress_and_loses_nothing(rig):
    rig.settings["logs"]["max_age"] = 3600  # so only rebalances and SIGTERM commit
    rig.settings["agent"] = "logs"
    done = threading.Event()

    def load():
        for first in itertools.count(0, 100):
            rig.send(rig.events, map(event, range(first, first + 100)))
            if done.wait(0.1):
                return first + 100

    def reading(worker):
        wait_until(lambda: worker.metric("records_read_total"))
        return worker

    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(load)
        try:
            old, stored = reading(rig.worker()), [0]
            for _ in range(2):
                new = reading(rig.worker())
                stored.append(len(rig.numbers()))
                assert old.stop() == 0 and "fenced" not in old.log and "too slow" not in old.log
                old = new
        finally:
            done.set()
    wait_until(lambda: not old.metric("lag_unread_offsets"))
    assert old.stop() == 0 and stored[0] < stored[1] < stored[2]
    rig.drain()
    assert rig.numbers() == list(range(sent.result()))


def test_changing_the_choice_of_agents_and_reading_several_topics(rig):
    second = rig.events + ".eu"
    rig.create_topic(second)
    rig.settings["logs"]["topics"].append(second)
    for step, (agent, lines, records) in enumerate(
        [("logs", 20, 0), ("training", 20, 20), ("logs training", 60, 30)]
    ):
        rig.send(rig.events, map(event, range(20 * step, 20 * step + 10)))
        rig.send(second, map(event, range(20 * step + 10, 20 * step + 20)))
        rig.send(rig.examples, map(example, range(10 * step, 10 * step + 10)))
        rig.drain(*(f"--agent={name}" for name in agent.split()))
        assert rig.numbers() == list(range(lines))
        assert sorted(int(record.uid[1:]) for record in rig.records()) == list(range(records))
    rig.admin(lambda admin: admin.delete_topics([second]))
