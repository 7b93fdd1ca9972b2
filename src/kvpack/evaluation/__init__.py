"""Moved to `kvpack.measuring`."""
