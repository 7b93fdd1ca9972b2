"""Turns the device and dtype names that users type into torch's."""

import torch

from kvpack.methods import get_kv_cache_quant_method
from kvpack.plumbing.text import one_line

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def choose_device(device: str | torch.device = "auto") -> torch.device:
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ValueError(f"Cannot use the device '{one_line(device)}': {cause}. Try 'cpu'.") from error
    if chosen.type == "meta":
        raise ValueError("The device 'meta' holds no data. Try 'cpu'.")
    return chosen


def named_dtype(dtype: str | torch.dtype) -> torch.dtype:
    try:
        return DTYPES[get_kv_cache_quant_method(str(dtype)).name]
    except (KeyError, ValueError):
        raise ValueError(f"Unknown dtype '{one_line(dtype)}'. Available: {['auto', *DTYPES]}") from None
