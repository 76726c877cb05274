"""Turns other systems' records of a call into halves: one message for the request, one for the response."""
