"""A CUDA kernel that sweeps pages of integer codes in a decode step. NVRTC compiles it at run time.

It takes the place of Triton's `attend_pages` where it passes its check and is faster. docs/gpu.md describes it.
"""
