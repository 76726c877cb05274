"""The search for parts of the rows in which accuracy, errors or latency got worse."""
