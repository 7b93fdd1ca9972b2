"""Until the Triton kernels import `backends.reference`."""

from kvpack.backends.reference import bind as bind
