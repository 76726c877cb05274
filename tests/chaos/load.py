"""Traffic that never stops, and the count of what became of it, made from the files alone."""

import threading
import time
from collections import Counter
from dataclasses import dataclass

from tests.e2e.harness import parse_lines, parse_records, request, response

_CHUNK = 2000
_EVENT = b'{"model":"m%d","time_ms":%d,"request":{"n":%d},"outputs":{"y":[[0.5]]}}'
_EXAMPLE = b'{"dataset":"d%d","id":"%d","features":[1,2,3],"label":1}'


class Load(threading.Thread):
    """Each record has a number of its own. A fifth are examples, and one in 500 is broken.

    A tenth are captured calls. One of their halves, now the request and now the response, comes a chunk
    after the other, so that halves wait through every fault.
    """

    def __init__(self, rig, pause):
        super().__init__(daemon=True)
        self._rig, self.pause = rig, pause
        self.sent, self.goal = 0, float("inf")
        self.sending = threading.RLock()
        self._late = []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.goal = 0
        self.join(10)

    def run(self):
        while self.sent < self.goal:
            self.send()
            time.sleep(self.pause)
        self._rig.send_halves(self._late)

    def send(self, calls=True):
        with self.sending:
            numbers = range(self.sent, self.sent + _CHUNK)
            called = [n for n in numbers if n % 10 == 1] if calls else []
            events = [
                _EVENT % (n % 3, n % 2 * 3_600_000, n)
                for n in numbers
                if n % 5 and not (calls and n % 10 == 1)
            ]
            examples = [_EXAMPLE % (n % 2, n) if n % 500 else b"%d" % n for n in numbers if not n % 5]
            if calls:
                pairs = [(request(n), response(n))[:: 1 if n % 3 else -1] for n in called]
                self._rig.send_halves([*self._late, *(first for first, _ in pairs)])
                self._late = [second for _, second in pairs]
            self._rig.send(self._rig.events, events)
            self._rig.send(self._rig.examples, examples)
            self.sent += _CHUNK


@dataclass
class Count:
    sent: int
    files: int
    lost: int
    doubled: int
    partial_files: int
    changed_files: int


def listing(rig):
    """What a reader who simply lists would see now."""
    found = rig.fs.find(rig.store, detail=True)
    paths = {name.partition("/store/")[2]: info["ETag"] for name, info in found.items() if "ETag" in info}
    return {(path, tag) for path, tag in paths.items() if not path.startswith("_")}


def count(rig, sent, ever_seen):
    files, numbers, partial = listing(rig), Counter(), 0
    for path, _ in files:
        data = rig.read(path)
        try:
            if path.startswith("training/"):
                numbers.update(int(record.uid) for record in parse_records(path, data))
            elif path.startswith("logs/captured/"):  # a line without both its halves counts for nothing
                lines = parse_lines(path, data)
                numbers.update(
                    n if (n := line["request"].get("n")) == line["outputs"].get("y") else -1 for line in lines
                )
            else:
                field = "n" if path.startswith("logs/") else "value"
                numbers.update(int(line[field]) for line in parse_lines(path, data))
        except Exception as error:
            print(f"{path}: {error!r}")
            partial += 1
    found = sum(number in numbers for number in range(sent))
    return Count(sent, len(files), sent - found, numbers.total() - found, partial, len(ever_seen - files))
