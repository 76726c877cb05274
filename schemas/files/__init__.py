"""The formats of stored files: shards, dead letters, snapshots and IDX."""
