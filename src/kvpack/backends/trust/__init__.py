"""Kernels that were never run on this machine's hardware are checked there before they are used."""
