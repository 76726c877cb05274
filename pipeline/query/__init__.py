"""The one way from stored tables to SQL, for every command that asks a question about calls."""
