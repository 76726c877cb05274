"""What runs on one machine with nothing else: the broker, the demo, and agents on files."""
