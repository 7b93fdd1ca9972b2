"""Long chunks over a packed past, which is unpacked in blocks for torch's attention."""

import pytest
import torch
from support.paged import relative_error
from support.triton_mode import DEVICE

from kvpack import LayerCache
from kvpack.backends import prompt
from kvpack.backends.call import AttentionOptions
from kvpack.backends.triton.kernels import TritonKernels


@pytest.mark.parametrize(
    ("name", "options", "unpacks"),
    [
        ("pack4", {}, True),
        ("int8/fp8_e4m3", {"scale": 0.1, "sinks": torch.tensor([2.0, -1.0], device=DEVICE)}, True),
        ("int8", {"window": 100}, False),
    ],
)
def test_a_padded_batch_in_chunks(name, options, unpacks, monkeypatch):
    blocks, unpack = [], TritonKernels.unpack
    monkeypatch.setattr(prompt, "UNPACKING_TOKENS", 64)
    monkeypatch.setattr(prompt, "PAST_AT_ONCE", 100)
    monkeypatch.setattr(TritonKernels, "unpack", lambda *given: blocks.append(given[1:4]) or unpack(*given))
    ours, wanted = (LayerCache(name, 1, 32, torch.float16, backend=backend) for backend in ("triton", "torch"))
    for tokens, padding in ((150, [0, 140]), (70, None)):
        chunk = [torch.randn(2, heads, tokens, 32, device=DEVICE).half() for heads in (2, 1, 1)]
        outs = [each.step(*chunk, AttentionOptions(**options), padding=padding) for each in (ours, wanted)]
        assert outs[0].dtype == torch.float16 and relative_error(*outs) < 0.003
    assert blocks == [(0, 0, 100), (0, 100, 150), (1, 0, 10)] * unpacks


@pytest.mark.parametrize("flash", [True, False])
def test_the_operators_of_a_gpu_accept_our_calls(flash, monkeypatch):
    """On the meta device they check their arguments, and give results of the shapes that a card would."""
    monkeypatch.setattr(prompt, "_can_use_flash", lambda q: flash)
    q, k = (
        torch.empty(heads, tokens, 128, dtype=torch.float16, device="meta") for heads, tokens in ((8, 300), (2, 900))
    )
    out, lse = prompt._attend_fused(q, k, k, causal=False, scale=None)
    assert (out.shape, lse.shape) == ((8, 300, 128), (8, 300))
