"""The layouts: each is a way to write a call as log lines."""
