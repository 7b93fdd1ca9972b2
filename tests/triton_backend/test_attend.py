"""Attention against the torch backend on the same bytes."""

import pytest
import torch
from support.paged import FORMATS, Rig, relative_error
from support.triton_mode import DEVICE
from support.triton_rig import DTYPES, MIXED, ONE_OF_EACH_KIND, GuardedKernels, assert_close, check_attend, filled

from kvpack.backends import reference
from kvpack.backends.call import AttentionOptions, PagedKV, Pool, Span
from kvpack.backends.triton import bind


@pytest.mark.parametrize("name", FORMATS + MIXED)
def test_decode_of_ragged_sequences_in_shuffled_blocks(name):
    check_attend(filled(name, [3, 131, 450], kv_heads=2), [torch.randn(6, 1, 64) for _ in range(3)])


@pytest.mark.parametrize("name", FORMATS + MIXED)
def test_a_step_sees_the_stored_past_and_its_own_exact_chunk(name):
    rig, counts = filled(name, [254, 70, 0]), [3, 0, 1]
    twin = rig.with_reference()
    q, k, v = ([torch.randn(heads, count, 64) for count in counts] for heads in (2, 1, 1))
    assert_close(rig, rig.step(q, k, v), twin.step(q, k, v))
    assert rig.canaries_are_whole()
    check_attend(rig, q)


@pytest.mark.parametrize(
    ("name", "width", "value_width"),
    [
        *[("pack3", 16, 48), ("pack3", 80, 80), ("pack4", 192, 128), ("pack2", 512, 512), ("pack8", 96, 96)],
        *[("mxfp4", 96, 32), ("nvfp4", 80, 16), ("int8", 48, 272), ("fp8_e5m2", 80, 80), ("float16", 256, 256)],
    ],
)
def test_head_sizes(name, width, value_width):
    check_attend(filled(name, [260], 1, width, value_width=value_width), [torch.randn(5, 1, width)])


@pytest.mark.parametrize("name", ["float16", "bfloat16", "fp8_e4m3", "pack8"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_model_dtypes(name, dtype):
    check_attend(filled(name, [200], dtype=dtype), [torch.randn(4, 1, 64)])


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_many_queries_are_causal(name):
    check_attend(filled(name, [300, 40]), [torch.randn(3, 170, 64), torch.randn(3, 40, 64)])


@pytest.mark.parametrize("name", ["fp8_e4m3", "pack4", "int8/pack4"])
@pytest.mark.parametrize(
    "options",
    [
        AttentionOptions(window=1),
        AttentionOptions(window=200),
        AttentionOptions(chunk=170),
        AttentionOptions(scale=0.3, softcap=2.0),
        AttentionOptions(softcap=1000.0),
        AttentionOptions(window=70, sinks=torch.tensor([-2.0, 9.0])),
    ],
    ids=["self", "window", "chunk", "tight cap", "loose cap", "sinks"],
)
def test_options(name, options):
    check_attend(filled(name, [342, 20]), [torch.randn(2, 4, 64), torch.randn(2, 2, 64)], options)


@pytest.mark.parametrize("options", [AttentionOptions(window=50, softcap=3.0), AttentionOptions(chunk=96)], ids=str)
def test_options_apply_within_a_long_chunk(options):
    rig = filled("pack4", [150])
    twin, chunk = rig.with_reference(), [[torch.randn(heads, 140, 64)] for heads in (2, 1, 1)]
    assert_close(rig, rig.step(*chunk, options), twin.step(*chunk, options))


@pytest.mark.parametrize("name", ["pack4", "mxfp4", "fp8_e4m3"])
def test_split_contexts_from_flat_to_peaked_attention(name):
    sharpness = torch.tensor([0.0, 0.3, 1.0, 3.0])[:, None, None]
    check_attend(filled(name, [1500]), [sharpness * torch.randn(4, 1, 64)])


@pytest.mark.parametrize("name", ["pack4", "int8"])
@pytest.mark.parametrize("slope", [-1, 1])
def test_scores_and_values_that_drift_far_stay_in_range(name, slope):
    rig, drift = Rig(reference.bind, name, 1, 64, 700, dtype=torch.bfloat16), torch.linspace(-1, 1, 700)[:, None]
    rig.store([30 * slope * drift + torch.randn(1, 700, 64) / 8], [torch.randn(1, 700, 64) * 1e9**drift])
    rig.bind = GuardedKernels
    check_attend(rig, [torch.stack([torch.ones(1, 64), torch.zeros(1, 64)])])


@pytest.mark.parametrize("name", ["fp8_e4m3", "pack4"])
def test_shared_blocks_are_read_and_freed_ones_are_not(name):
    rig = filled(name, [400, 400])
    rig.kv.block_table[1, :4] = rig.kv.block_table[0, :4]
    rig.spans[0], rig.kv.block_table[0, :2] = rig.spans[0]._replace(start=140), -(2**20)
    check_attend(rig, [torch.randn(4, 1, 64), torch.randn(4, 1, 64)])


@pytest.mark.parametrize("name", ["int8", "pack4"])
def test_queries_ahead_of_the_cache_see_only_its_tokens(name):
    check_attend(filled(name, [200, 0]), [torch.randn(2, 4, 64), torch.randn(2, 3, 64)], ahead=True)


def test_a_long_ragged_list_in_which_most_sequences_are_idle():
    counts = [{0: 1, 127: 9, 128: 1, 139: 3}.get(index, 0) for index in range(140)]
    check_attend(filled("int8", [10] * 140), [torch.randn(2, count, 64) for count in counts])


@pytest.mark.parametrize("name", ["bfloat16", "fp8_e4m3", "fp8_e5m2", "int8", "nvfp4", "mxfp4", "pack4"])
def test_a_nan_stays_visible_and_in_its_own_sequence(name):
    rig, rows = filled(name, [0, 0, 0]), torch.randn(2, 3, 1, 130, 64)
    rows[0, 0, 0, 40, 5] = rows[1, 1, 0, 40, 5] = torch.nan
    rig.store(list(rows[0]), list(rows[1]))
    (*spoiled, healthy), _ = rig.attend([torch.randn(2, 1, 64)] * 3)
    assert all(out.isnan().any(-1).all() for out in spoiled) and healthy.isfinite().all()


@pytest.mark.parametrize("name", ["float16", "fp8_e5m2", "int8", "fp4_mx_block16", "pack4"])
def test_extreme_inputs_give_finite_results(name):
    signs = torch.randn(1, 130, 64).sign()
    chunks = [0 * signs, 60000 * signs, 1e-7 * signs]
    rig = filled(name, [0, 0, 0], dtype=torch.float16)
    rig.store(chunks, chunks, chunks)
    outs, _ = rig.attend([chunk[:, -1:] for chunk in chunks])
    assert all(out.isfinite().all() for out in outs) and (outs[0] == 0).all()


@pytest.mark.skipif(DEVICE.type != "cuda", reason="it would take the interpreter minutes")
@pytest.mark.parametrize("name", ["pack4", "fp8_e4m3", "int8"])
def test_a_long_context_in_the_shape_of_an_8b_model(name):
    check_attend(filled(name, [32768, 5000], 8, 128), [torch.randn(32, 1, 128) for _ in range(2)])


def test_a_page_beyond_four_gibibytes():
    method = filled("int8", [1]).kv.keys.method
    size = method.page_bytes(64, "keys")
    last = 2**32 // size + 2
    if DEVICE.type == "cuda" and torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("the card has no room for such a pool")
    pages = torch.empty(last + 1, 1, size, dtype=torch.uint8, device=DEVICE)  # a CPU commits only what is touched
    keys, values = (Pool(method, 64, part, torch.ones(1, device=DEVICE)) for part in (pages[:-1], pages[1:]))
    table, spans = (torch.tensor([row], dtype=torch.int32, device=DEVICE) for row in ([last - 1], Span(*[0] * 6, 1)))
    kernels, (k, v, out) = bind(PagedKV(keys, values, table, spans)), torch.randn(3, 1, 1, 1, 64, device=DEVICE)
    pages[last] = 0
    kernels.store(k, v, None)
    spans[0, Span._fields.index("length")] = 1
    kernels.attend(k, out, None, AttentionOptions(), False)
    assert pages[last].any() and relative_error(out, v) < 0.02
