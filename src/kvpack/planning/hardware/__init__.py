"""Facts about the devices, and which of them take part."""
