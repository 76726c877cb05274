"""The programs that are measured. A peer runs in an environment of its own, without inferlog.

- The plain Faust agent has no guarantee, and writes the same lines as inferlog. It uses uvloop, orjson and
  `stream_buffer_maxsize = 131072`.
- Quix Streams with `LocalFileSink` writes the same lines at least once, with all models in one file. Halves
  wait in a dict, which a restart loses. It uses orjson, one RE2 pattern, a checkpoint every 10,000 records
  and `fetch.queue.backoff.ms = 10`.
- Spark Structured Streaming writes the same lines exactly once. It uses only SQL functions, the parallel
  garbage collector, 10,000 records a poll and one micro-batch.
- Kafka Connect's Iceberg sink writes the parsed, unshaped events exactly once, as Parquet with zstd at level
  1. It runs one standalone task with the same collector and poll, and commits every 5 s.
- Kafka Connect's file sink copies each record at least once to one local file, with `StringConverter` and the
  same task, collector and poll.
- The SageMaker SDK consumer has no guarantee, and writes the same shards. It uses confluent-kafka, orjson,
  1,000 rows a call and the same backoff as Quix Streams.
- "aiokafka doing nothing" counts the records of `getmany`, with uvloop and inferlog's garbage collector
  settings. inferlog fetches without aiokafka's per-record objects, so this is not a hard limit.

The peers know where each field is. Lines are gzip at level 1, by zlib for the peers and ISA-L for inferlog.
On chats and packed examples, over half of inferlog's time is C code that moves, compresses and hashes bytes.
"""
