"""Compares cache formats with the exact model, and says what the figures allow."""
