"""Fused attention against float64 on the same stored bytes."""

import pytest
import torch
from support.paged import PLAIN, STANDARD_FORMATS, Rig, allowed_error, exact_attention, relative_error

from kvpack.backends.call import AttentionOptions
from kvpack.methods.builtin import PACK_METHODS

PACK_FORMATS = [f"pack{bits}" for bits in PACK_METHODS]
FORMATS = STANDARD_FORMATS + PACK_FORMATS
MIXED = ["pack4/pack2", "pack3/fp8", "int8/pack4", "nvfp4/bfloat16", "float16/mxfp4", "pack8+5/pack2+6"]
ONE_OF_EACH_KIND = ["bfloat16", "fp8_e4m3", "int8", "nvfp4", "pack4"]
OPTIONS = {
    "self": AttentionOptions(window=1),
    "window": AttentionOptions(window=400),
    "chunk": AttentionOptions(chunk=170),
    "softcap": AttentionOptions(scale=0.3, softcap=2.0),
    "sinks": AttentionOptions(window=70, sinks=torch.tensor([-2.0, 0.0, 4.0, 9.0])),
}


def filled(bind, name, lengths, kv_heads=2, width=64, **options):
    rig = Rig(bind, name, kv_heads, width, max(lengths) + 64, sequences=len(lengths), **options)
    offset = torch.randn(kv_heads, 1, width)
    keys = [torch.randn(kv_heads, length, width) + offset for length in lengths]
    rig.store(keys, [torch.randn(kv_heads, length, rig.kv.values.width) for length in lengths])
    return rig


def check_attend(rig, name, queries, options=PLAIN):
    outs, lses = rig.attend(queries, options)
    for index, (q, out, lse) in enumerate(zip(queries, outs, lses, strict=True)):
        k, v = rig.stored(index)
        wanted, wanted_lse = exact_attention(q.to(rig.dtype), k, v, k.shape[1] - q.shape[1], options)
        assert relative_error(out, wanted) < allowed_error(name)
        assert (lse - wanted_lse).abs().max() < allowed_error(name)


def check_step(rig, name, q, k, v, options=PLAIN):
    past = [rig.stored(index) for index in range(len(q))]
    outs = rig.step(q, k, v, options)
    for i in (index for index, queries in enumerate(q) if queries.shape[1]):
        keys, values = (torch.cat([old, new[i].to(rig.dtype)], 1) for old, new in zip(past[i], (k, v), strict=True))
        wanted, _ = exact_attention(q[i].to(rig.dtype), keys, values, past[i][0].shape[1], options)
        assert relative_error(outs[i], wanted) < allowed_error(name)


@pytest.mark.parametrize("name", FORMATS + MIXED)
@pytest.mark.parametrize("group", [1, 2, 3, 4])
def test_ragged_sequences_in_shuffled_blocks(bind, name, group):
    rig = filled(bind, name, [1, 3, 64, 131, 450])
    check_attend(rig, name, [torch.randn(2 * group, 1, 64) for _ in range(5)])


@pytest.mark.parametrize("name", ["float16", "fp8_e5m2", "int8", "fp4_mx_block16", *PACK_FORMATS])
@pytest.mark.parametrize("width", [16, 48, 80, 96, 128, 272, 512])
def test_head_sizes(bind, name, width):
    check_attend(filled(bind, name, [400], 1, width), name, [torch.randn(5, 1, width)])


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_many_queries_are_causal(bind, name, dtype):
    rig = filled(bind, name, [300, 150], value_width=32, dtype=dtype)
    check_attend(rig, name, [torch.randn(6, 170, 64), torch.randn(6, 150, 64)])


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(bind, name, options):
    check_attend(filled(bind, name, [665, 20]), name, [torch.randn(4, 9, 64), torch.randn(4, 2, 64)], options)


@pytest.mark.parametrize("name", ["fp8_e4m3", "pack8", "pack6", "pack4", "pack2", "mxfp4"])
def test_split_contexts_from_flat_to_peaked_attention(bind, name):
    rig = filled(bind, name, [6000], kv_heads=1)
    for sharpness in (0.0, 0.3, 1.0, 2.0, 3.0, 5.0, 12.0):
        check_attend(rig, name, [sharpness * torch.randn(8, 1, 64)])


@pytest.mark.parametrize("name", ["pack4", "nvfp4", "bfloat16"])
def test_scores_that_keep_rising_do_not_overflow(bind, name):
    rig = Rig(bind, name, 1, 16, 2000)
    rig.store([torch.linspace(0, 60, 2000)[None, :, None] + torch.randn(1, 2000, 16) / 8], [torch.randn(1, 2000, 16)])
    check_attend(rig, name, [torch.ones(1, 1, 16)])


@pytest.mark.parametrize("name", ["pack4", "nvfp4"])
def test_one_strong_token_does_not_hide_its_faint_neighbours(bind, name):
    """Rounded to a byte, their probabilities would all be zero, though together they weigh a tenth."""
    keys, values = torch.zeros(1, 260, 64), torch.randn(1, 260, 64) / 4 + 1
    keys[0, 100], values[0, 100] = 0.8, -1
    rig = Rig(bind, name, 1, 64, 260)
    rig.store([keys], [values])
    check_attend(rig, name, [torch.ones(1, 1, 64)])


@pytest.mark.parametrize(("name", "largest_codes"), [*((f"pack{bits}", 0xFF) for bits in range(2, 7)), ("nvfp4", 0x77)])
@pytest.mark.parametrize("width", [128, 320])
def test_the_largest_codes_under_the_largest_weights_do_not_overflow(bind, name, largest_codes, width):
    rig = Rig(bind, name, 1, width, 1600)
    rig.store([torch.randn(1, 1600, width)], [torch.ones(1, 1600, width)])
    for pool in (rig.kv.keys, rig.kv.values):
        pool.pages[:-1, :, : 8 * width * int(name[-1])] = largest_codes
    key = rig.stored()[0][:, 100:101]
    # The stored keys are parallel, so a query along them has equal weights in their basis, and attends evenly.
    along = key if rig.kv.balance is None else key / rig.kv.balance[0, :, None] ** 2
    for sign in (1, -1):
        check_attend(rig, name, [sign * 0.3 * width**0.5 * along / (along * key).sum()])


@pytest.mark.parametrize("name", ["fp8_e4m3", "pack8", "pack6", "pack4", "int8", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("shared", [0, 1], ids=["noise", "common part"])
def test_one_token_or_one_value_dominates_each_page(bind, name, shared):
    """The others' weights are then a fraction of one rounding step, in every page alike."""
    keys, values = torch.randn(2, 1, 8192, 64)
    cases = [(gap, 1, slice(None)) for gap in (5.5, 7, 11)]
    cases += [(0, size, channels) for size in (100, 500, 3e4) for channels in (slice(None), slice(5, 6))]
    rig = Rig(bind, name, len(cases), 64, 8192)
    rig.kv.values.scale[:] = 30  # keeps the largest value within the range of nvfp4
    k, v = 0.1 * keys.repeat(len(cases), 1, 1), (values + shared * torch.randn(64)).repeat(len(cases), 1, 1)
    for head, (gap, size, channels) in enumerate(cases):
        k[head, 17::64, 0] += gap
        v[head, 17::64, channels] = size * values[0, 17::64, channels]
    rig.store([k], [v])
    q = torch.zeros(len(cases), 1, 64)
    q[..., 0] = 8
    (out,), _ = rig.attend([q])
    wanted, _ = exact_attention(q, *rig.stored(), 8191)
    assert max(map(relative_error, out, wanted)) < allowed_error(name)


@pytest.mark.parametrize("name", ["fp8_e4m3", "fp8_e5m2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("group", [1, 4])
def test_every_finite_fp8_code_is_read_exactly(bind, name, dtype, group):
    """Each head has one code in all its keys and values, with a query that makes the score 1."""
    codes = torch.arange(256, dtype=torch.uint8)
    numbers = codes.view(torch.float8_e4m3fn if name == "fp8_e4m3" else torch.float8_e5m2).float()
    rows = numbers[numbers.isfinite() & (numbers != 0)][:, None, None].expand(-1, 64, 64)
    rig = Rig(bind, name, len(rows), 64, 64, dtype=dtype)
    rig.kv.keys.scale[:] = rig.kv.values.scale[:] = 1
    rig.store([rows], [rows])
    q = (1 / (8 * rows[:, :1])).to(dtype).repeat_interleave(group, 0)
    (out,), (lse,) = rig.attend([q])
    torch.testing.assert_close(out, rows[:, :1].repeat_interleave(group, 0), rtol=1e-5, atol=0)
    torch.testing.assert_close(lse.double(), exact_attention(q, rows, rows, 63)[1], rtol=1e-5, atol=0)


def test_heads_of_different_widths_are_split_by_their_bytes(bind):
    name = "pack8+2+5/pack6+2+3"
    check_attend(filled(bind, name, [5000], kv_heads=3, width=16), name, [torch.randn(6, 1, 16)])


@pytest.mark.parametrize("name", ["fp8_e4m3", "pack4"])
def test_sequences_share_blocks(bind, name):
    rig = filled(bind, name, [320, 400])
    rig.kv.block_table[1, :3] = rig.kv.block_table[0, :3]
    check_attend(rig, name, [torch.randn(4, 1, 64), torch.randn(4, 1, 64)])


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_blocks_before_the_start_are_never_read(bind, name):
    rig, q = filled(bind, name, [400]), torch.randn(2, 1, 64)
    k, v = rig.stored()
    rig.spans[0], rig.kv.block_table[0, :2] = rig.spans[0]._replace(start=140), -1
    wanted, _ = exact_attention(q, k[:, 140:], v[:, 140:], 259)
    assert relative_error(rig.attend([q])[0][0], wanted) < allowed_error(name)


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_queries_ahead_of_the_cache_see_only_its_tokens(bind, name):
    rig, queries = filled(bind, name, [200, 0]), [torch.randn(4, 40, 64), torch.randn(4, 3, 64)]
    (out, blind), (_, blind_lse) = rig.attend(queries, ahead=True)
    assert relative_error(out, exact_attention(queries[0], *rig.stored(), 200)[0]) < allowed_error(name)
    assert (blind == 0).all() and (blind_lse == -torch.inf).all()


@pytest.mark.parametrize("name", FORMATS + MIXED)
def test_a_step_sees_the_stored_past_and_its_own_exact_chunk(bind, name):
    rig = filled(bind, name, [255, 2, 70])
    for counts in ([1, 1, 0], [3, 70, 1]):
        check_step(rig, name, *([torch.randn(heads, count, 64) for count in counts] for heads in (6, 2, 2)))
    assert rig.canaries_are_whole()


@pytest.mark.parametrize("name", ["fp8_e4m3", "pack4"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_long_chunks_with_options(bind, name, options):
    rig, counts = filled(bind, name, [460, 0, 20], value_width=48, dtype=torch.bfloat16), (63, 150, 31)
    shapes = (4, 64), (2, 64), (2, 48)
    check_step(rig, name, *([torch.randn(heads, n, width) for n in counts] for heads, width in shapes), options)


@pytest.mark.parametrize("name", ["bfloat16", "nvfp4", "pack4"])
@pytest.mark.parametrize("lead", [-80, -8, 0, 8, 80])
def test_a_long_chunk_that_outweighs_a_split_past_or_is_outweighed(bind, name, lead):
    """`lead` is added to the chunk's own scores."""
    rig, (q, k, v) = Rig(bind, name, 1, 64, 4200), torch.randn(3, 1, 40, 64)
    keys = torch.randn(1, 4100, 64)
    keys[..., 0], q[..., 0], k[..., 0] = 0, 1, 8 * lead
    rig.store([keys], [torch.randn(1, 4100, 64)])
    check_step(rig, name, [q], [k], [v])


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("side", [0, 1], ids=["key", "value"])
def test_a_nan_stays_visible_and_in_its_own_sequence(bind, name, side):
    rig, rows = Rig(bind, name, 1, 32, 600, sequences=2), torch.randn(2, 2, 1, 600, 32)
    rows[side, 0, 0, 400, 5] = torch.nan
    rig.store(list(rows[0]), list(rows[1]))
    (spoiled, healthy), _ = rig.attend([torch.randn(2, 1, 32)] * 2)
    assert spoiled.isnan().any(-1).all() and healthy.isfinite().all()


@pytest.mark.parametrize("name", FORMATS)
def test_extreme_inputs_give_finite_results(bind, name):
    signs, ones = torch.randn(1, 200, 32).sign(), torch.ones(1, 200, 32)
    lone = ones.clone()
    lone[0, 50] = -1
    chunks = [0 * ones, 3 * ones, 60000 * signs, 60000 * lone, 1e-7 * signs]
    rig = Rig(bind, name, 1, 32, 200, sequences=len(chunks), dtype=torch.float16)
    rig.store(chunks, chunks, chunks)
    outs, _ = rig.attend([chunk[:, -1:] for chunk in chunks])
    assert all(out.isfinite().all() for out in outs) and (outs[0] == 0).all()
