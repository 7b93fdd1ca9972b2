"""transformers' continuous batching on packed pages."""
