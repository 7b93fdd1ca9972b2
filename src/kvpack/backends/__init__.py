"""Kernels over paged keys and values. `selection` imports no torch, so the planner can ask it too."""
