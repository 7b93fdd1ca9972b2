"""Facts about a checkpoint: its layers, its weights, and the cache that it asks for."""
