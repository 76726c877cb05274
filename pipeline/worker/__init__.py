"""Puts the parts together as Faust apps, and runs them."""
