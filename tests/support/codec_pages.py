"""Runs a method's codec on numpy arrays of one head: rows are [tokens, width], and pages are [pages, bytes]."""

import numpy as np
import torch

from kvpack import get_kv_cache_quant_method
from kvpack.codecs.base import PageContext


def _context(pages, width, side, scale):
    return PageContext(0, side, width, torch.arange(pages * 64).view(-1, 64), torch.full((1, 1, 1, 1), scale))


def encode(name, rows, side="keys", scale=1.0):
    method, width = get_kv_cache_quant_method(name), rows.shape[1]
    paged = torch.tensor(rows).view(1, -1, 64, width)
    pages = method.encode(paged, _context(paged.shape[1], width, side, scale))[0].numpy()
    assert pages.shape[1] == method.page_bytes(width, side)
    return pages


def decode(name, pages, width, side="keys", scale=1.0):
    rows = get_kv_cache_quant_method(name).decode(torch.tensor(pages)[None], _context(len(pages), width, side, scale))
    return rows.reshape(-1, width).numpy()


def as_rows(numbers, width):
    """Padded with zeros to whole pages."""
    flat = np.asarray(numbers, np.float32).ravel()
    return np.pad(flat, (0, -len(flat) % (64 * width))).reshape(-1, width)


def with_neighbours(numbers):
    """Each number, and the float32 just below and just above it."""
    exact = np.asarray(numbers, np.float32)
    return np.r_[np.nextafter(exact, np.float32(-np.inf)), exact, np.nextafter(exact, np.float32(np.inf))]


def blocks_led_by(leader, numbers, size):
    """Blocks of `size` that hold all the numbers, and that each begin with `leader`, which fixes their scale."""
    rest = np.pad(np.asarray(numbers, np.float32), (0, -len(numbers) % (size - 1))).reshape(-1, size - 1)
    return np.c_[np.full(len(rest), leader, np.float32), rest]
