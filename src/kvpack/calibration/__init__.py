"""What is known about a model's keys and values: static scales, head statistics, and whether a format holds them."""

from kvpack.calibration.load import load_calibration
from kvpack.calibration.ruin import RuinCheck

__all__ = ["RuinCheck", "load_calibration"]
