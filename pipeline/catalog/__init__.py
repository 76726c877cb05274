"""What is committed in a store, and the one way to read it."""
