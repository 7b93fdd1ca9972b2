"""The Triton source. Nothing here touches torch tensors, and only `attention`, `write` and `statistics` hold kernels.

Heads are padded to a power of two in registers, and padded channels are zero in every query. Numbers are narrowed and
widened with integer operations, because Triton's own casts differ between cards and its interpreter gets them wrong.
"""
