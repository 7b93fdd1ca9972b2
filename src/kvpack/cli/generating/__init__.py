"""`kvpack generate`."""
