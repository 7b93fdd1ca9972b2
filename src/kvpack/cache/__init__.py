"""The runtime: one table of sequences for all layers, and one step for each forward pass. Start at `model.py`."""
