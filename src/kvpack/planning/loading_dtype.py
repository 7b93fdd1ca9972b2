"""The dtype in which the commands load a model when none is named. They then plan with it, as with any `--dtype`."""

import math
from collections.abc import Callable

import psutil

from kvpack.planning.engines import ENGINES
from kvpack.planning.gathering import gather, weights_in
from kvpack.planning.hardware.devices import Device
from kvpack.planning.model.checkpoint import ModelLike
from kvpack.plumbing.notices import logger

#: The share of the free memory that weights may take when they are widened.
MEMORY_SHARE = 0.6
#: With this share of its weights in 16 bits, a model is hardly larger than in any 16-bit dtype.
NEARLY_ALL = 0.95


def loading_dtype(model: ModelLike, device: Device, narrow_share: Callable[[], float] = lambda: 0) -> str:
    """The plan's dtype for that device. A CPU computes in float32, unless that takes more memory than there is.

    `narrow_share` tells how much of the weights stays in 16 bits even then. It is only asked if memory is short.
    """
    deployment = gather(ENGINES["kvpack"], model, [device])
    planned, saved = deployment.model_dtype, deployment.saved_dtype
    if saved not in (None, planned):
        logger.info("Running in %s on %s, not in the checkpoint's %s. --dtype overrides this.", planned, device, saved)
    if device.vendor != "cpu" or planned == "float32":
        return planned
    weights = weights_in(deployment, "float32")
    room = MEMORY_SHARE * psutil.virtual_memory().available
    wide = math.inf if weights is None else weights.size
    if wide <= room or (share := narrow_share()) >= NEARLY_ALL or wide * (1 - share / 2) <= room:
        return "float32"
    logger.warning(
        f"Running in {planned}, which is slower on most processors, because this model's weights may not fit in memory "
        "with float32 arithmetic. --dtype float32 overrides this."
    )
    return planned
