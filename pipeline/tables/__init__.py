"""A Delta table per model, made from the committed logs. It needs the extra `tables`."""
