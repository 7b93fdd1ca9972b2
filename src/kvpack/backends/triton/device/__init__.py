"""The Triton source. Nothing here touches torch tensors, and `entries` holds all the kernels.

Heads are padded to a power of two in registers, and padded channels are zero in every query. Numbers are narrowed and
widened with integer operations, because Triton's own casts differ between cards and its interpreter gets them wrong.
"""
