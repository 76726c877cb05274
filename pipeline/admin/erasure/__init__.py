"""Removes one person from a store: from its files, by a rewrite, and then from its tables."""
