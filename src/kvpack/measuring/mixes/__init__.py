"""Finds the heads that a model looks things up with, and spends the cache's bits on them."""
