"""A `PackedCache` in a file."""
