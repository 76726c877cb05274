"""`make chaos` tests the guarantee under faults. docs/guarantee.md has the results.

The first part (callers.py) starts at the caller. Real HTTP calls go through two proxies, the middleware and
the client to real Kafka and several workers. It kills and freezes senders and workers, stalls Kafka for 3 s
or 130 s while killing senders, restarts Kafka, adds partitions and stops MinIO. Each id that a caller
received must then be in the files once, with its own request and response. It takes 16 minutes on two cores.

The second part (run.py) starts at Kafka, with three replicated brokers and MinIO. Its faults are SIGKILL,
SIGSTOP past the session timeout, joins, leaves, store outages, broker restarts, a frozen broker, and unclean
elections that lose committed records. A tenth of the records are captured calls, whose halves wait through
every fault. It counts from the files with its own readers, and takes about 30 minutes on two busy cores.

CI runs a short first part, and 7 faults on one broker. `make slow` runs each fault on three brokers.

Two simulations complement this. One runs two or three real writers through 4,000 seeded schedules, on a store
that can crash, stall, fail, lose a reply or apply a request late at every call. It must catch six versions
that each break one rule. The other runs the real agent and sink on shuffled halves, through 400 assignments
that die at any store call. One contract test also runs on each kind of store.
"""
