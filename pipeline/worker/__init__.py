"""Puts the parts together as Faust apps, and runs them.

A *stream* is one kind of record with its topic, agent and folder. A Faust app's id is its consumer group, so
each stream has its own app. A failure in any part crashes its app, which ends the process with a status other
than 0. Only store and broker errors are retried, and they hold up only the partitions that they concern.
"""
