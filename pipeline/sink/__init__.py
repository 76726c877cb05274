"""From what an agent hands over to committed files: buffer, partition, writer.

A *cut* is the set of files that one partition closes together, and that one commit names. A *slice* is the
records that an agent handles before it returns to the event loop: up to 0.1 s, or 4 MiB of output.

Lines are compressed as they arrive, on the event loop, in slices short enough for Kafka's heartbeats. The
memory budget therefore counts compressed bytes, and files are several times larger for the same memory.
Hashing and uploading run on threads. In a shared file, a model's lines count uncompressed until they reach
400 kB (1.4 MB with zstd).

One budget, the `memory` setting, covers all agents. A quarter is set aside for fetched data.

- When waiting halves and the hashes of recent ones pass a quarter, the partition with the most forgets its
  oldest hashes, or moves halves to a temporary file. If that fails, its oldest halves are logged unpaired.
- When open files and halves pass five eighths, the largest partition is cut.
- A partition with 4,096 open files is cut. Two members of a shared file count as one file.
- A partition that has had over two cuts waiting for a second is not fetched until they are committed.
- When files, halves and uploads together pass three quarters, reading waits. A partition that the store has
  refused for 3 s drops what it holds, and reads only 256 KiB again until a commit succeeds.

Heartbeats continue meanwhile, so a slow store causes no rebalance.

A commit lists the offsets of the halves and pieces that still wait, and never their bytes, which are not
redacted yet. The next owner fetches them again, and records any that Kafka has deleted as expired offsets. In
a backlog, waits are timed by the partition's Kafka timestamps, so that nothing times out falsely. Wall time
also counts once the worker has caught up. A replayed half waits from when it is read.
"""
