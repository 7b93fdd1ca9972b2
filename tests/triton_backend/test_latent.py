"""Latent attention on Triton, and selections, which it leaves to the reference."""

import pytest
import torch
from support.latent import OPTIONS, LatentRig, random_selection
from support.paged import FORMATS
from support.triton_rig import GuardedKernels

# Tiles, queries and weights are rounded to the model's dtype.
ALLOWED = {torch.float32: 2e-5, torch.float16: 0.002, torch.bfloat16: 0.008}


@pytest.mark.parametrize("name", [*FORMATS, "pack4/bfloat16", "int8/pack2"])
def test_every_format_in_a_ragged_batch(name):
    rig = LatentRig(GuardedKernels, name, [200, 2], widths=(96, 32))
    rig.check_attend(rig.queries(3, [2, 1]), ALLOWED[rig.dtype])


@pytest.mark.parametrize("name", ["pack3", "pack5", "fp8_e4m3/pack4"])
def test_a_step_with_half_a_group(name):
    rig = LatentRig(GuardedKernels, name, [200], widths=(48, 16))
    rig.check_step(rig.queries(3, [2]), ALLOWED[rig.dtype])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_deepseeks_shape_over_a_split_context(dtype):
    rig = LatentRig(GuardedKernels, "pack4", [300], (512, 64), dtype=dtype)
    rig.check_step(rig.queries(16, [1], spread=2), ALLOWED[dtype])


@pytest.mark.parametrize("option", OPTIONS)
def test_options_in_a_chunk_of_several_tiles(option):
    rig = LatentRig(GuardedKernels, "pack4", [260])
    rig.spans[0] = rig.spans[0]._replace(start=70)
    rig.check_step(rig.queries(20, [14]), ALLOWED[rig.dtype], OPTIONS[option])


def test_a_first_chunk_and_queries_that_lie_within_the_pages():
    rig = LatentRig(GuardedKernels, "pack4", [0])
    rig.check_step(rig.queries(2, [200]), ALLOWED[rig.dtype])
    rig.check_attend(rig.queries(2, [200]), ALLOWED[rig.dtype])


def test_a_selection_is_followed_and_said_to_be_slow(caplog):
    rig = LatentRig(GuardedKernels, "pack4", [200], (64, 32), kv_heads=2)
    rig.check_step(rig.queries(6, [2]), ALLOWED[rig.dtype], selected=random_selection([200], [2], 150))
    assert "slow torch backend" in caplog.text
