"""16-bit weights under float32 arithmetic, on a CPU."""

from kvpack.weights.modules import keep_16bit_weights, load_with_16bit_weights, narrow_share

__all__ = ["keep_16bit_weights", "load_with_16bit_weights", "narrow_share"]
