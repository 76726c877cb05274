"""Everything that talks to Kafka.

The transport uses aiokafka's consumer for group membership, and sends its own fetch requests on one
connection per broker. It changes nothing in the sink. Instead each partition shows a *bookmark*, the offset
to fetch from, and the transport reads ahead from there. After a fencing, a pause or a truncation the
partition shows a new bookmark, and batches fetched for the old one are dropped.

Each commit holds the leader epochs that were read, with the time of each epoch's first batch. Every fetch
names the last epoch, and every new connection checks its first batch. That is how a worker finds where a
truncated log diverges. The records that Kafka lost stay in the store, and the new ones are stored once. A
waiting half that Kafka lost is logged unpaired, or counts as expired if no worker held it.
"""
