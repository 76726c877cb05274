"""Files that a team already has: past predictions and training examples, in CSV, Parquet or libsvm."""
