"""Switching a model over to packed caches, and back."""
