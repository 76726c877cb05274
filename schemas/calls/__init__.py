"""What a model call is, how it splits into rows, and how its fields are found. Nothing here does I/O."""
