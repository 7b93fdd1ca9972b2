"""The page geometry that every format and backend shares. `csrc/call.h` repeats it for the native kernels."""

from typing import Literal

Side = Literal["keys", "values"]

PAGE_TOKENS = 64
# Formats with exact rows keep the first tokens, the open page and the page before it unquantized.
SINK_TOKENS = 4
RING_TOKENS = 2 * PAGE_TOKENS
EXACT_ROWS = SINK_TOKENS + RING_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def exact_rows_for(tokens: int) -> int:
    """How many exact rows a CPU holds for a sequence of this length. They grow by half a page."""
    return min(SINK_TOKENS + pages_for(2 * max(tokens, 1)) * PAGE_TOKENS // 2, EXACT_ROWS)


def sealed_tokens(length: int) -> int:
    """How many leading tokens of a sequence have left the exact rows once it is `length` long."""
    return max(length // PAGE_TOKENS - 1, 0) * PAGE_TOKENS
