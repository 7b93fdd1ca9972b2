"""The CUDA kernel's own source against the torch backend on the same bytes.

Each format, head size, dtype and architecture is a program of its own to build, so the tests share a few.
"""

from dataclasses import replace

import pytest
import torch
from support.cuda_emulator import EmulatedFault
from support.cuda_rig import use_cuda_kernel
from support.paged import Rig, relative_error
from support.triton_mode import INTERPRETED
from support.triton_rig import EVERY_WIDTH, GuardedKernels, assert_close, check_attend, filled

from kvpack.backends import reference
from kvpack.backends.call import AttentionOptions, FrozenStatistics
from kvpack.backends.cuda.sweep import Sweep

HALF = {"dtype": torch.float16}


@pytest.fixture(autouse=True)
def on_hopper(monkeypatch, request):
    """A test in which the kernel never ran would only have tested Triton."""
    launches, launch = [], Sweep.__call__
    monkeypatch.setattr(Sweep, "__call__", lambda *arguments: launches.append(launch(*arguments)))
    use_cuda_kernel(monkeypatch, 90)
    yield
    assert launches or request.session.exitstatus == pytest.ExitCode.INTERRUPTED  # or pytest would lose its summary


@pytest.mark.parametrize(
    ("capability", "name", "width", "value_width", "dtype"),
    [
        (90, EVERY_WIDTH, 64, 256, torch.bfloat16),
        (80, EVERY_WIDTH, 256, 64, torch.float32),
        (75, EVERY_WIDTH, 128, 128, torch.float16),
        (70, EVERY_WIDTH, 64, 128, torch.float16),
        (90, "pack4", 128, 128, torch.bfloat16),
        (90, "int8/pack3", 128, 128, torch.float16),
    ],
    ids=str,
)
def test_every_width_head_size_and_architecture(capability, name, width, value_width, dtype, monkeypatch):
    use_cuda_kernel(monkeypatch, capability)
    heads = 6 if name == EVERY_WIDTH else 2
    rig = filled(name, [200], heads, width, value_width=value_width, dtype=dtype)
    queries = [torch.randn(3 * heads, 1, width)]
    ((out,), _), ((wanted,), _) = (each.attend(queries) for each in (rig, rig.with_reference()))
    assert_close(rig, out.split(3), wanted.split(3))  # head by head


def test_volta_rounds_queries_to_a_byte_beside_narrow_keys(monkeypatch):
    coarse = use_cuda_kernel(monkeypatch, 70) == 70
    rig, queries = filled("pack4", [450], 1, 128, **HALF), [torch.randn(4, 1, 128)]
    ((out,), _), ((wanted,), _) = (each.attend(queries) for each in (rig, rig.with_reference()))
    assert relative_error(out, wanted) < (0.012 if coarse else 0.0015)


@pytest.mark.parametrize(("group", "tokens"), [(1, 1), (2, 1), (5, 1), (8, 1), (16, 1), (1, 8), (3, 3), (7, 4)])
def test_groups_and_speculative_steps(group, tokens):
    rig = filled("pack4", [330], **HALF)
    twin, chunk = rig.with_reference(), [[torch.randn(heads, tokens, 64)] for heads in (group, 1, 1)]
    assert_close(rig, rig.step(*chunk), twin.step(*chunk))


@pytest.mark.parametrize("name", ["pack4", "int8"])
@pytest.mark.parametrize(
    "options",
    [
        AttentionOptions(),
        AttentionOptions(window=1),
        AttentionOptions(window=213),
        AttentionOptions(chunk=170),
        AttentionOptions(scale=0.3, softcap=2.0),
        AttentionOptions(softcap=1000.0),
        AttentionOptions(window=150, sinks=torch.tensor([-2.0, 9.0])),
    ],
    ids=["plain", "self", "window", "chunk", "tight cap", "loose cap", "sinks"],
)
def test_options_over_ragged_and_idle_sequences(name, options):
    queries = [torch.randn(2, count, 64) for count in (4, 0, 2, 1)]
    check_attend(filled(name, [342, 200, 20, 129], **HALF), queries, options)


@pytest.mark.parametrize("name", ["pack4", "int8"])
def test_split_contexts_from_flat_to_peaked_attention(name):
    sharpness = torch.tensor([0.0, 0.3, 1.0, 3.0])[:, None, None]
    check_attend(filled(name, [3000], **HALF), [sharpness * torch.randn(4, 1, 64)], ahead=True)


@pytest.mark.parametrize("slope", [-1, 1])
def test_scores_and_values_that_drift_far_stay_in_range(slope):
    rig, drift = Rig(reference.bind, "pack4", 1, 128, 700, dtype=torch.bfloat16), torch.linspace(-1, 1, 700)[:, None]
    rig.store([20 * slope * drift + torch.randn(1, 700, 128) / 8], [torch.randn(1, 700, 128) * 1e9**drift])
    rig.bind = GuardedKernels
    check_attend(rig, [torch.stack([torch.ones(1, 128), torch.zeros(1, 128)])])


def test_frozen_statistics_and_freed_blocks():
    rig = filled("pack4", [400, 400], kv_heads=2, **HALF)
    frozen = FrozenStatistics(rig.kv.balance[0].clone(), torch.zeros(2, 64, 64))
    rig.kv = replace(rig.kv, balance=None, moment=None, frozen=frozen)
    rig.spans[0], rig.kv.block_table[0, :2] = rig.spans[0]._replace(start=140), -(2**20)
    check_attend(rig, [torch.randn(4, 1, 64)] * 2)


@pytest.mark.parametrize("name", ["pack4", "int8"])
def test_a_nan_stays_visible_and_in_its_own_sequence(name):
    rig, rows = Rig(reference.bind, name, 1, 64, 130, sequences=4, **HALF), torch.randn(3, 4, 1, 130, 64)
    rows[0, 0, 0, 40, 5] = rows[1, 1, 0, 40, 5] = rows[2, 2, 0, 0, 5] = torch.nan
    rig.store(list(rows[0]), list(rows[1]))
    rig.bind = GuardedKernels
    (*spoiled, healthy), _ = rig.attend(list(rows[2, :, :, :1]))
    assert all(out.isnan().any(-1).all() for out in spoiled) and healthy.isfinite().all()


@pytest.mark.parametrize("name", ["pack4", "int8"])
def test_extreme_inputs_give_finite_results(name):
    signs = torch.randn(1, 130, 64).sign()
    chunks = [0 * signs, 60000 * signs, 1e-7 * signs]
    rig = Rig(reference.bind, name, 1, 64, 130, sequences=3, **HALF)
    rig.store(chunks, chunks)
    rig.bind = GuardedKernels
    outs, _ = rig.attend([chunk[:, -1:] for chunk in chunks])
    assert all(out.isfinite().all() for out in outs) and (outs[0] == 0).all()


@pytest.mark.skipif(not INTERPRETED, reason="a card would not survive these")
@pytest.mark.parametrize(("planted", "words"), [("block", "heap-buffer-overflow"), ("offset", "misaligned")])
def test_the_emulator_catches_a_planted_fault(planted, words):
    rig, queries = filled("int8", [100], **HALF), [torch.randn(1, 1, 64)]
    rig.attend(queries)
    if planted == "block":
        rig.kv.block_table[0, 1] = len(rig.kv.keys.pages)
    else:
        rig.kv = replace(rig.kv, keys=replace(rig.kv.keys, pages=rig.memory["keys"].transpose(0, 1)[..., 20:-12]))
    with pytest.raises(EmulatedFault, match=words):
        rig.attend(queries)
