"""The commands that answer without loading a model: plan and methods."""
