"""The latent form and selections through `LayerCache`."""

import pytest
import torch
from support.paged import relative_error

from kvpack import LayerCache


def latent_cache(name, latent=64, rotary=16, **options):
    return LayerCache(name, 1, latent, value_dim=rotary, latent=True, **options)


def attention(q, keys, values, visible):
    scores = (q.double() @ keys.double().mT * q.shape[-1] ** -0.5).masked_fill(~visible, -torch.inf)
    return scores.softmax(-1) @ values.double()


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_padded_prompt_and_steps(backend):
    layer, q, rows = latent_cache("float32", backend=backend), torch.randn(2, 4, 90, 80), torch.randn(2, 1, 90, 80)
    outs = [
        layer.step(q[:, :, part], *rows[:, :, part].split([64, 16], -1), padding=padding)
        for part, padding in ((slice(80), [0, 30]), (slice(80, 89), None), (slice(89, 90), None))
    ]
    for row, first in enumerate((0, 30)):
        held, visible = rows[row, :, first:], torch.ones(90 - first, 90 - first).tril().bool()
        wanted = attention(q[row, :, first:], held, held[..., :64], visible)
        assert relative_error(torch.cat(outs, 2)[row, :, first:], wanted) < 1e-5


@pytest.mark.parametrize("latent", [True, False])
def test_a_selection_in_a_long_chunk_and_over_the_past(latent):
    layer = LayerCache("float32", 1, 32, latent=latent)
    q, (k, v) = torch.randn(1, 2, 50, 64 if latent else 32), torch.randn(2, 1, 1, 50, 32)
    selected = (torch.arange(50)[:, None] - torch.tensor([0, 3, 7])).int()[None]
    visible = (selected[0, :, :, None] == torch.arange(50)).any(1)
    wanted = attention(q, *((torch.cat([k, v], -1), k) if latent else (k, v)), visible)
    assert relative_error(layer.step(q, k, v, selected=selected), wanted) < 1e-5
    assert relative_error(layer.attend(q[:, :, -2:], selected=selected[:, -2:]), wanted[:, :, -2:]) < 1e-5
    with pytest.raises(ValueError, match="selected"):
        layer.step(q, k, v, selected=selected.long())


def test_pack4_takes_at_most_four_and_a_half_bits_at_32k():
    layer, rows = latent_cache("pack4", 512, 64), torch.randn(1, 1, 4096, 576).split([512, 64], -1)
    for _ in range(8):
        layer.append(*rows)
    assert 8 * layer.nbytes / (32768 * 576) <= 4.5


def test_queries_do_not_push_the_rounding_into_the_values():
    """They all lie in eight directions, so shaped rounding would spare those at the cost of all others."""
    q, rows = torch.randn(1, 4, 400, 8) @ torch.randn(8, 80), torch.randn(1, 1, 400, 80).split([64, 16], -1)
    latent, shaped = latent_cache("pack4"), LayerCache("pack4", 1, 64, value_dim=16)
    latent.step(q, *rows)
    shaped.step(q[..., :64], *rows)
    ours, theirs = (relative_error(each.dequantize()[0], rows[0]) for each in (latent, shaped))
    unwatched = latent_cache("pack4")
    unwatched.append(*rows)
    assert ours == relative_error(unwatched.dequantize()[0], rows[0]) < theirs
