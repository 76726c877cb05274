"""Capture sources for servers that are not changed: a proxy, and a collector of CloudEvents."""
