"""Each kind of card's own tile sizes and software conversions, on whatever runs these tests."""

from dataclasses import replace

import pytest
import torch
from support.paged import Rig
from support.triton_mode import DEVICE, INTERPRETED
from support.triton_rig import GuardedKernels, assert_same_bytes, assert_same_codes, check_attend, filled, store_in_both

from kvpack.backends.triton import prepared
from kvpack.backends.triton.runner import card_of
from kvpack.backends.triton.tuning import ARCHITECTURES, architecture_named


@pytest.fixture
def tiled_as(monkeypatch):
    def choose(target):
        card, wanted = card_of(DEVICE), ARCHITECTURES[target]
        if not INTERPRETED and target != "sm_75":
            pytest.skip("a card runs its own tiling everywhere else, and only Turing's fits all cards")
        real = card.architecture
        operands = tuple(name for name in wanted.operands if name in real.operands)
        mixed = replace(wanted, operands=operands, tf32=False, register_limit=real.register_limit)
        monkeypatch.setattr(prepared, "card_of", lambda device: card._replace(architecture=mixed))

    return choose


@pytest.mark.parametrize("target", ["sm_75", "sm_86", "gfx942"])
@pytest.mark.parametrize(("name", "width"), [("pack3", 272), ("pack2", 128), ("nvfp4", 256), ("pack3/fp8_e4m3", 80)])
def test_attention(tiled_as, target, name, width):
    tiled_as(target)
    check_attend(filled(name, [335], 1, width), [torch.randn(3, 3, width)])


@pytest.mark.parametrize(("name", "width"), [("pack3", 144), ("pack2", 512), ("int8", 256), ("mxfp4", 512)])
def test_writes_in_tiles_that_share_words(tiled_as, name, width):
    tiled_as("sm_75")
    keys, values = (torch.randn(2, 1, 128, width) * 256).round() / 256
    rig = Rig(GuardedKernels, name, 1, width, 128)
    twin = store_in_both(rig, keys, values, cuts=(101,))
    (assert_same_codes if name.startswith("pack") else assert_same_bytes)(rig, twin)


@pytest.mark.parametrize(
    ("name", "entry"), [("sm_72", "sm_75"), ("sm_87", "sm_86"), ("sm_103", "sm_120"), ("gfx1100", "gfx90a")]
)
def test_other_cards_get_a_modest_entry(name, entry):
    assert architecture_named(name) == ARCHITECTURES[entry]
