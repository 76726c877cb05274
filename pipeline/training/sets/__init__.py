"""Training sets from logged calls and their labels."""
