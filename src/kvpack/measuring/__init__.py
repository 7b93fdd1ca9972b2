"""Runs text through a model to measure it: mixes, scales and quality. A host takes part by giving a `Reader`."""
