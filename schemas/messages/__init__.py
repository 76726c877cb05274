"""What producers put on Kafka."""
