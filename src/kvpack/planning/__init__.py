"""Chooses the cache format and the attention backend. Nothing here imports torch or transformers."""
