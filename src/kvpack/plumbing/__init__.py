"""What any program needs, and nothing about caches: files, messages, plots and optional dependencies."""
