"""One module for each format of a request or response body."""
