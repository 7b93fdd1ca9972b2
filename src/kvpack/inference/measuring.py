"""The process in which `mixes.checkpoints.measure_mix` has a checkpoint measured."""

import logging
import sys
from pathlib import Path

from kvpack.inference.loading import open_model
from kvpack.integrations.transformers import enable
from kvpack.integrations.transformers.enabling.mixes import measurement_of
from kvpack.mixes.store import write_measurement
from kvpack.plumbing.notices import logger


def main(name: str, revision: str, dtype: str, device: str, output: str) -> int:
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        source = open_model(name, dtype=dtype, device=device, revision=revision or None, tokenizer=False, spread=True)
        model = source.load()
        plan = enable(model, source.plan(source.dtype_name))
        write_measurement(Path(output), "", measurement_of(model, plan))
    except (ValueError, OSError) as error:
        logger.error("%s", error)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
