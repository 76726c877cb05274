"""Tells consumers of each published commit."""
