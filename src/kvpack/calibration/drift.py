"""Tells when later keys have outgrown the channel balance that their sequence is encoded with."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.cache.config import LayerConfig
from kvpack.calibration.trial import trial_error
from kvpack.codecs.statistics import balance_for, balance_loss, centred_power, query_power

#: A cheap estimate of the squared error that the balance adds. Past this, a real trial decides.
SUSPICIOUS_LOSS = 3.0
#: Attention must be off by this much, and by this many times what a fitting balance would give.
NOTABLE_ERROR = 0.1
NOTABLE_FACTOR = 2.0


def drift_errors(
    config: LayerConfig, balance: Tensor, chunk: Sequence[Tensor], options: AttentionOptions
) -> tuple[float, float] | None:
    """The attention error within one sequence's chunk, with `balance` and with one that fits, if they differ much."""
    q, k, _ = chunk
    power = centred_power(k[0])
    fitting = balance_for(power, query_power(q[0], config.kv_heads))
    if not balance_loss(power, balance, fitting).max() > SUSPICIOUS_LOSS:
        return None
    held, possible = (
        trial_error(replace(config, calibration=replace(config.calibration, balance=each)), chunk, options)
        for each in (balance, fitting)
    )
    return (held, possible) if held > max(NOTABLE_ERROR, NOTABLE_FACTOR * possible) else None
