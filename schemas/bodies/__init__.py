"""The bodies of requests and responses: one reader per wire format."""
