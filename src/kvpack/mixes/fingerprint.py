"""Moved to `kvpack.weights.fingerprint`."""

from kvpack.weights.fingerprint import weights_fingerprint as weights_fingerprint
