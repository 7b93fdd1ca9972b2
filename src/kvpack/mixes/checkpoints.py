from kvpack.measuring.mixes.checkpoints import measure_mix, stored_mix

__all__ = ["measure_mix", "stored_mix"]
