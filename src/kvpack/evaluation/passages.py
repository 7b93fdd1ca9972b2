from kvpack.measuring.passages import Text

__all__ = ["Text"]
