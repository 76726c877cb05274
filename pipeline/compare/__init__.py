"""Tries a candidate model on logged calls, and says whether it is safe to ship."""
