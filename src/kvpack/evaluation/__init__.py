"""Measures what cache formats cost a model in quality, and chooses among them."""
