"""The store in a browser. Pages are rendered on the server, from the query layer and the report."""
