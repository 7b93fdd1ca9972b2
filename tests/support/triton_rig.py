"""The rig of `support.paged` on the triton backend: on a card if there is one, or else in the interpreter."""

import dataclasses

import torch

from kvpack.backends import reference
from kvpack.backends.selection import BACKENDS
from kvpack.codecs.lanes import unpack_codes
from kvpack.methods.pages import PAGE_TOKENS
from support.paged import CANARY, PLAIN, Rig, relative_error
from support.triton_mode import DEVICE

GUARD_BYTES = 4096
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MIXED = ["pack4/pack2", "pack3/fp8_e4m3", "int8/pack4", "nvfp4/bfloat16"]
EVERY_WIDTH = "pack2+3+4+5+6+8/pack8+5+6+2+3+4"
ONE_OF_EACH_KIND = ["bfloat16", "fp8_e4m3", "int8", "nvfp4", "pack4"]


class GuardedKernels:
    """Runs each call on copies that lie on the device between canaries, then copies everything back."""

    def __init__(self, kv):
        self.kv, self.copies = kv, {}

    def __getattr__(self, method):
        def call(*arguments):
            self.copies.clear()
            kv, *moved = self.move((self.kv, *arguments))
            getattr(BACKENDS["triton"].bind(kv), method)(*moved)
            for home, copy in self.copies.values():
                assert (copy[:GUARD_BYTES] == CANARY).all() and (copy[-GUARD_BYTES:] == CANARY).all()
                home.copy_(copy[GUARD_BYTES:-GUARD_BYTES])

        return call

    def move(self, thing):
        if dataclasses.is_dataclass(thing):
            return dataclasses.replace(thing, **{name: self.move(field) for name, field in vars(thing).items()})
        if isinstance(thing, tuple):
            return getattr(thing, "_make", tuple)(map(self.move, thing))
        if not isinstance(thing, torch.Tensor):
            return thing
        home = torch.empty(0, dtype=torch.uint8).set_(thing.untyped_storage())
        guarded = torch.nn.functional.pad(home, (GUARD_BYTES, GUARD_BYTES), value=CANARY).to(DEVICE)
        _, copy = self.copies.setdefault(home.data_ptr(), (home, guarded))
        offset = GUARD_BYTES // thing.itemsize + thing.storage_offset()
        return copy.view(thing.dtype).as_strided(thing.shape, thing.stride(), offset)


def usual_dtype(name):
    """Each format keeps to one dtype unless a test says otherwise, so that a card has few kernels to compile."""
    return getattr(torch, name) if "float" in name and "/" not in name else DTYPES[sum(name.encode()) % 2 + 1]


def filled(name, lengths, kv_heads=1, width=64, **options):
    """Filled by the codecs, with keys that share an offset, and then handed to the kernels."""
    options.setdefault("dtype", usual_dtype(name))
    rig = Rig(reference.bind, name, kv_heads, width, max(lengths) + 192, sequences=len(lengths), **options)
    offset = 2 * torch.randn(kv_heads, 1, width)
    keys = [torch.randn(kv_heads, length, width) + offset for length in lengths]
    rig.store(keys, [torch.randn(kv_heads, length, rig.kv.values.width) for length in lengths])
    rig.bind = GuardedKernels
    return rig


def allowed_error(rig):
    """Only the queries and the weights are rounded: to 8 bits where bfloat16 is multiplied, and otherwise to 11."""
    names = {rig.kv.keys.method.name, rig.kv.values.method.name}
    if names == {"float32"} and rig.dtype == torch.float32:
        return 2e-5
    return 0.004 if rig.dtype == torch.bfloat16 or "bfloat16" in names else 0.0015


def assert_close(rig, outs, wanted_outs):
    for out, wanted in zip(outs, wanted_outs, strict=True):
        assert torch.equal(out, wanted) or relative_error(out, wanted) < allowed_error(rig)


def check_attend(rig, queries, options=PLAIN, ahead=False):
    """Against the torch backend on the same bytes."""
    (outs, lses), (wanted, wanted_lses) = (each.attend(queries, options, ahead) for each in (rig, rig.with_reference()))
    assert_close(rig, outs, wanted)
    torch.testing.assert_close(lses, wanted_lses, atol=allowed_error(rig), rtol=allowed_error(rig) / 4)


def store_in_both(rig, keys, values, queries=None, cuts=()):
    """One sequence, in chunks that end at `cuts`. Returns the twin that the codecs wrote."""
    twin = rig.with_reference()
    for chunk in zip(*(x.tensor_split(cuts, 1) for x in (keys, values, queries) if x is not None), strict=True):
        for each in (rig, twin):
            each.store(*([part] for part in chunk))
    assert rig.canaries_are_whole()
    return twin


def assert_same_bytes(rig, twin):
    torch.testing.assert_close(rig.memory, twin.memory, rtol=0, atol=0)


def assert_same_codes(rig, twin):
    """A tie between two levels or two candidate steps may fall either way, in a few rows."""
    for pool, wanted in ((rig.kv.keys, twin.kv.keys), (rig.kv.values, twin.kv.values)):
        torch.testing.assert_close(pool.exact, wanted.exact, rtol=0, atol=0, equal_nan=True)
        if pool.method.head_bits:
            continue  # their rows are compared below
        side, bits = "keys" if pool is rig.kv.keys else "values", int(pool.method.bits)
        blocks = rig.kv.block_table[0, : rig.spans[0].sealed // PAGE_TOKENS].long()
        codes, wanted_codes = (
            unpack_codes(each.pages[blocks, :, : 8 * bits * pool.width], bits, side, pool.width)
            for each in (pool, wanted)
        )
        assert (codes != wanted_codes).any(-1).float().mean() < 0.02
    for rows, wanted_rows in zip(rig.stored(), twin.stored(), strict=True):
        spread = wanted_rows - wanted_rows.mean(1, keepdim=True)
        assert ((rows - wanted_rows).norm(dim=-1) > 0.005 * spread.norm(dim=-1)).float().mean() < 0.02
