"""Argument types that several commands share."""

import argparse
import os

# Far more threads than processors can crash OpenMP, and are surely a slip.
THREADS_PER_CPU = 16


def positive_int(text: str) -> int:
    try:
        number = int(text)
    except ValueError:
        number = 0
    if number < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return number


def thread_count(text: str) -> int:
    if (count := positive_int(text)) > (limit := THREADS_PER_CPU * (os.cpu_count() or 1)):
        raise argparse.ArgumentTypeError(f"expected at most {limit} on this machine, not {count}")
    return count
