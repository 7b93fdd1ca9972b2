"""`kvpack serve`, with a module for each engine."""
