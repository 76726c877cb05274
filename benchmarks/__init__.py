"""Benchmarks: inferlog beside what a user would pick instead. See docs/performance.md.

Input is 8 MiB of seeded messages (workloads.py), repeated, in uncompressed batches of 256 KiB on 4
partitions. A single call has 12 fields, a score and a label. Halves come with 20 calls under way. A stream
has a chunk per word, and is scrubbed of all four kinds of personal data. Events use the mly layout unless a
workload says envelope. The repetition favours Parquet's dictionaries, but not gzip's short window.

CPU time is the user and system time of the process tree. The clock starts when the code is loaded, and the
cost of a run on four records is subtracted. A JVM first drains its topic once, so that it is warm. Peak RSS
is the sum of the processes' high-water marks.

All workloads and contenders run in turns until the time is up, and slow ones run less often. A ratio is the
median over the turns in which both sides ran. Runs last 1 to 4 CPU seconds, but inferlog gets enough single
calls and models to fill its buffers. "Short or uneven" marks a start that took a third of a run, or one of
two workers that did under a quarter of the work.

After every run, the files must hold exactly the expected number of records. The first records of each file,
about 500 in all, must equal by value what a plain implementation produces.

contenders/__init__.py lists each peer's guarantee and settings. The first run builds the peers in
`~/.cache/inferlog-peers`. To measure a part, or a change:

    make bench ARGS="--save --workload single --contender spark"
    make bench ARGS="--workload redacted --against HEAD --scale 0.2"
"""
