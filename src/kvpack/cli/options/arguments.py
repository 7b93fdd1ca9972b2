"""Argument types that several commands share."""

import argparse
import os
import re

from kvpack.planning.planner import MAX_COUNT
from kvpack.plumbing.text import quoted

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


def token_count(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,12}|[0-9]{1,3}(?:[,_][0-9]{3}){1,3})\s*([km]?)", text.strip().lower())
    count = int(match[1].replace(",", "")) * {"": 1, "k": 2**10, "m": 2**20}[match[2]] if match else 0
    if not 0 < count <= MAX_COUNT:
        raise argparse.ArgumentTypeError(f"expected a count such as 4096 or 32k, up to {MAX_COUNT}, not {quoted(text)}")
    return count
