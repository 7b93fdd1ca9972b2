"""Benchmarks. Each speed is a ratio to a peer that ran in turns with it, so that a drifting machine slows both."""
