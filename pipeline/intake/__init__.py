"""Carries the intake agent's records from topic to topic, exactly once."""
