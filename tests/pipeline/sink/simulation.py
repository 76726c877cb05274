"""Real writers on a store in memory. A seeded scheduler picks who calls next, and what goes wrong."""

import random
from collections import Counter

from greenlet import getcurrent, greenlet

from inferlog.pipeline.errors import Stop
from inferlog.pipeline.sink.writer import Fenced, Writer
from inferlog.pipeline.store.layout import Source
from inferlog.pipeline.store.store import Exists, StoreError
from inferlog.schemas.journal.commit import decode_segment
from inferlog.schemas.journal.commit_pb2 import Commit, File

SOURCE = Source("t", 0)
RECORDS = 10
MODELS = 3


class Violation(AssertionError):
    pass


class Crash(BaseException):
    pass


class Conflict(StoreError):
    pass


def retry(step, *args):
    while True:
        try:
            return step(*args)
        except StoreError:
            pass


class SimulatedStore:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.objects, self.written_at, self.seen = {}, {}, {}
        self.now = 0
        self.late = []  # requests that timed out, and may still arrive
        self.fault_rate = self.random.choice([0.02, 0.1, 0.25])
        self.faults = Counter()
        self.scheduler = getcurrent()

    def call(self, effect):
        if getcurrent() is self.scheduler:
            return effect()
        self.scheduler.switch()
        if self.random.random() >= self.fault_rate:
            return effect()
        fault = self.random.choice(["fail", "lost reply", "late", "crash before", "crash after", "stall"])
        self.faults[fault] += 1
        if fault == "stall":
            self.scheduler.switch(self.random.randrange(20, 200))
            return effect()
        if fault == "late":
            self.late.append(effect)
        elif fault in ("lost reply", "crash after"):
            self.arrive(effect)
        raise Crash if fault.startswith("crash") else StoreError(fault)

    @staticmethod
    def arrive(effect):
        try:
            effect()
        except StoreError:
            return

    def put(self, path, data):
        if path.startswith("logs/") and self.seen.setdefault(path, data) != data:
            raise Violation(f"{path} changed after readers could see it")
        self.objects[path], self.written_at[path] = data, self.now

    def url(self, path):
        return path

    def read(self, path):
        return self.call(lambda: self.objects.get(path))

    def size(self, path):
        return self.call(lambda: len(self.objects[path]) if path in self.objects else None)

    def files(self, folder):
        return self.call(lambda: {p: len(d) for p, d in self.objects.items() if p.startswith(folder + "/")})

    def names(self, folder, prefixes):
        def listing(start):
            return self.call(lambda: [p.rpartition("/")[2] for p in self.objects if p.startswith(start)])

        return [name for prefix in prefixes for name in listing(f"{folder}/{prefix}")]

    def write(self, path, data):
        self.call(lambda: self.put(path, data))

    stage = write

    def settle(self, folder):
        self.call(lambda: None)

    def create(self, path, data):
        def effect():
            if path in self.objects:
                raise Conflict
            self.put(path, data)

        self.call(effect)

    def copy(self, source, path):
        def effect():
            if path in self.objects:
                raise Exists
            if source not in self.objects:
                raise StoreError("not found")
            self.put(path, self.objects[source])

        self.call(effect)

    def delete(self, path):
        self.call(lambda: self.objects.pop(path, None))

    def each(self, call, items):
        numbered = list(enumerate(items))
        self.random.shuffle(numbered)
        results = {number: call(item) for number, item in numbered}
        return [results[number] for number in sorted(results)]


def cut(start, end):
    """The records of a range, in a file per model. Every fifth is sampled out."""
    offsets = {}
    for offset in range(start, end):
        if offset % 5:
            offsets.setdefault(offset % MODELS, []).append(offset)
    files = [File(path=f"logs/{model}/{own[0]}", bytes=len(own)) for model, own in offsets.items()]
    return Commit(start_offset=start, end_offset=end, files=files), [bytes(own) for own in offsets.values()]


def work(store, writer_type, fencings):
    """Each restart cuts at other places, as timers and changed limits make it."""
    while True:
        try:
            writer = writer_type(store, SOURCE, retry)
            position = writer.recover() or 0
            while position < RECORDS:
                end = min(position + store.random.randint(1, 4), RECORDS)
                writer.commit(*cut(position, end))
                position = end
            return
        except Fenced:
            fencings.append(store.now)
        except Stop as stop:
            raise Violation(f"lost or doubled, had it gone on: {stop}") from None
        except Crash:
            if store.random.random() < 0.2:
                return


def simulate(seed, writer_type=Writer, store_type=SimulatedStore):
    """Raises Violation, or returns what happened."""
    store, fencings = store_type(seed), []
    wakes = {
        greenlet(lambda: work(store, writer_type, fencings)): store.random.randrange(30)
        for _ in range(store.random.randint(2, 3))
    }
    while wakes or store.late:
        store.now += 1
        if store.now > 20_000:
            raise Violation("no end")
        if store.late and store.random.random() < 0.05:
            store.arrive(store.late.pop(store.random.randrange(len(store.late))))
        elif awake := [one for one, at in wakes.items() if at <= store.now]:
            one = store.random.choice(awake)
            wakes[one] = store.now + (one.switch() or 0)
            if one.dead:
                del wakes[one]
    work(store, writer_type, fencings)  # one last worker, which meets no faults
    found = sorted(
        offset for path, data in store.objects.items() if path.startswith("logs/") for offset in data
    )
    if found != [offset for offset in range(RECORDS) if offset % 5]:
        raise Violation(f"lost or doubled: {found}")
    return store, fencings


def commits(store):
    names = sorted((p for p in store.objects if p.startswith("_journal/")), key=lambda p: (len(p), p))
    return [commit for name in names for commit in decode_segment(store.objects[name], name)]
