"""Triton kernels for NVIDIA and AMD GPUs, over the same bytes as the codecs. docs/gpu.md says what was checked."""

from kvpack.backends.triton.kernels import bind

__all__ = ["bind"]
