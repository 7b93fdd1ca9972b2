"""The rig of `support.triton_rig` with the CUDA kernel sweeping the pages: on a card if there is one, else emulated."""

import pytest

from kvpack.backends.triton import choosing, prepared
from kvpack.backends.triton.runner import card_of
from support.cuda_emulator import emulate_launches
from support.triton_mode import DEVICE, INTERPRETED


def pretend_card(monkeypatch, capability):
    """Returns the capability that is in effect."""
    card = card_of(DEVICE)
    if not INTERPRETED:
        if card.capability is None:
            pytest.skip("needs an NVIDIA card")
        return card.capability
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    emulate_launches(monkeypatch)
    for module in (choosing, prepared):
        monkeypatch.setattr(module, "card_of", lambda device: card._replace(capability=capability))
    return capability


def use_cuda_kernel(monkeypatch, capability):
    monkeypatch.setattr(choosing, "choice", lambda *arguments: "cuda")
    return pretend_card(monkeypatch, capability)
