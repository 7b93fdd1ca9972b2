"""What the commands do with a transformers model: load it, read prompts, and keep them."""
