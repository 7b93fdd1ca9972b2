"""Triton decides when it is first imported whether to interpret, and torch or transformers may import it at any time.

So this is imported before any test. It leaves the environment as it was, which the planner's tests depend on.
"""

import os
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import torch

INSTALLED = find_spec("triton") is not None
INTERPRETED = not torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")

if INSTALLED and INTERPRETED:
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        import_module("kvpack.backends.triton")
