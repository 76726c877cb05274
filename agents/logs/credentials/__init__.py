"""Finds passwords, keys and tokens in what is about to be stored, and replaces them by `[secret]`."""
