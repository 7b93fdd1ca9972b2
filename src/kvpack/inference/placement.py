"""Which devices a model's layers go to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import torch

from kvpack.backends.torch_names import choose_device
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import quoted

#: Weights that would take more of the first GPU's free memory leave too little for a cache.
MOST_OF_ONE_GPU = 0.8


def named_devices(names: str | torch.device, count: int | None = None) -> tuple[torch.device, ...]:
    """`names` is a torch device, or GPUs as in "cuda:0,cuda:1" or "0,1". `count` asks for so many of the GPUs."""
    words = [word.strip().lower().replace("gpu", "cuda") for word in str(names).split(",")]
    if count is not None and count > 1 and words in (["auto"], ["cuda"]):
        if count > (visible := torch.cuda.device_count()):
            raise ValueError(f"A parallel size of {count} needs {count} GPUs, and torch sees {visible}.")
        words = [f"cuda:{index}" for index in range(count)]
    devices = tuple(choose_device(f"cuda:{word}" if word.isdecimal() else word) for word in words)
    if count is not None and count != len(devices):
        raise ValueError(f"A parallel size of {count} needs {count} GPUs, and --device names {quoted(str(names))}.")
    if len(devices) > 1:
        if len(set(devices)) < len(devices) or any(device.type != "cuda" for device in devices):
            raise ValueError(f"A model spreads only over different GPUs, as in cuda:0,cuda:1, not {quoted(names)}.")
        if find_spec("accelerate") is None:
            raise ValueError("Spreading a model over several GPUs needs accelerate: pip install accelerate")
    return devices


def roomy_devices(first: torch.device, weight_bytes: Callable[[], int]) -> tuple[torch.device, ...]:
    """One GPU is quicker than several that take turns, so the others join only if the weights need them."""
    count = torch.cuda.device_count() if first.type == "cuda" else 1
    if count == 1 or weight_bytes() <= MOST_OF_ONE_GPU * torch.cuda.mem_get_info(first)[0]:
        return (first,)
    logger.info("The weights are too large for one GPU, so their layers spread over all %d. --device chooses.", count)
    return named_devices("cuda", count)


def load_spread(load: Callable[..., Any], devices: Sequence[torch.device]) -> Any:
    """`load` is `from_pretrained`. GPUs get equal shares of the layers, as the plan assumes, where memory allows."""
    model = load(device_map="balanced", max_memory={gpu.index: torch.cuda.mem_get_info(gpu)[0] for gpu in devices})
    # accelerate would leave the rest on disk, and read it again for every token.
    if {"cpu", "disk"} & set(map(str, getattr(model, "hf_device_map", {}).values())):
        raise ValueError("they do not fit in the free memory of these GPUs. Name more with --device.")
    return model
