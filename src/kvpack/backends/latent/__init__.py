"""`LatentKernels` for each backend: MLA's absorbed attention, and attention to selected tokens.

Each module is named after its backend, and leaves storing to that backend's ordinary kernels. Given a selection, they
also serve a cache of ordinary keys and values.
"""
