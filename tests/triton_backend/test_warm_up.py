"""A server compiles every kernel before its first request."""

from dataclasses import replace

import pytest
import torch
from support.paged import PLAIN
from support.triton_mode import DEVICE, INTERPRETED
from support.triton_rig import GuardedKernels, filled
from triton._C.libtriton import native_specialize_impl
from triton.backends.amd.compiler import HIPBackend

from kvpack.backends.triton import bind, choosing, prepared, runner
from kvpack.backends.triton.launches import pools_of
from kvpack.backends.triton.tuning import ARCHITECTURES
from kvpack.backends.trust.trial import PROMPT, Subject, empty_cache
from kvpack.methods import LayerFormat

HEADS, WIDTH = 8, 64


@pytest.fixture
def binaries(monkeypatch):
    """Gathers what Triton would tell its compiled kernels apart by, on AMD's rules, which have all of NVIDIA's."""
    seen = set()

    def record(launcher, tensors):
        launch = launcher.launch
        plain = launch.kernel.kwargs["do_not_specialize"] if INTERPRETED else launch.kernel.do_not_specialize
        key = [
            value
            if "constexpr" in str(launch.kernel.fn.__annotations__[name])
            else native_specialize_impl(HIPBackend, value, False, name not in plain, True)
            for name, value in zip(launch.kernel.arg_names, launch.arguments(tensors), strict=True)
        ]
        seen.add((launch.kernel.fn.__name__, repr(key), repr(launch.options)))

    card = runner.card_of(DEVICE)._replace(architecture=ARCHITECTURES["sm_90"])
    for module in (choosing, prepared):
        monkeypatch.setattr(module, "card_of", lambda device: card)
    monkeypatch.setattr(runner.Launcher, "__call__", record)
    return seen


def cache(sequences, latent=False):
    subject = Subject(LayerFormat.parse("pack4"), WIDTH, WIDTH, torch.float16, statistics="frozen", latent=latent)
    return empty_cache(subject, sequences, 640, DEVICE)


@pytest.mark.parametrize("latent", [False, True])
def test_no_call_needs_a_kernel_that_the_warm_up_left_out(binaries, latent):
    assert bind(cache(1, latent)).warm_up(HEADS, torch.float16)
    warmed, kv = set(binaries), cache(20, latent)
    for rows, tokens, sequences in [
        *((3, tokens, 3) for tokens in range(1, 10)),
        *((1, tokens, sequences) for tokens in (5, 16, 19, 40, 300) for sequences in (1, 2, 19)),
    ]:
        # An engine hands over slices of its tables, which lie at any address.
        part = replace(kv, sequences=kv.sequences[1 : 1 + sequences], block_table=kv.block_table[1 : 1 + sequences])
        shapes = (HEADS, WIDTH * (1 + latent)), (kv.keys.kv_heads, WIDTH), (HEADS, WIDTH)
        q, k, out = (torch.zeros(rows, tokens, *shape, device=DEVICE).half().transpose(1, 2) for shape in shapes)
        kernels = bind(part)
        kernels.step(q, k, k, out, PLAIN._replace(window=100, sinks=torch.zeros(HEADS + 1, device=DEVICE)[1:]))
        kernels.attend(q, out, torch.zeros(q.shape[:3], device=DEVICE), PLAIN, False)
        kernels.store(k, k, q)
        if tokens == 300 and not latent:
            kernels.attend(q, out.float(), None, PLAIN, True)
            kernels.unpack(0, 64, 200, torch.float16)
    assert binaries == warmed


def test_on_amd_cards_a_small_pool_runs_the_code_of_a_large_one():
    keys, _ = pools_of(runner.card_of(DEVICE), kv := cache(1), torch.float16)
    assert HIPBackend.is_within_2gb(kv.keys.pages) and not any(map(HIPBackend.is_within_2gb, (keys.pages, keys.exact)))


def test_the_warm_up_leaves_a_cache_as_it_is():
    rig = filled("pack4", [191], width=32)
    rig.describe([torch.empty(1, 1)], writing=True)
    twin = rig.with_reference()
    GuardedKernels(rig.kv).warm_up(2, rig.dtype)
    ours, wanted = ((each.memory, each.kv.keys.exact, each.kv.moment, each.kv.sequences) for each in (rig, twin))
    torch.testing.assert_close(ours, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("failing", "capturable"), [(PROMPT, True), (range(3, 5), False)])
def test_it_says_whether_decode_steps_can_be_captured(binaries, failing, capturable, monkeypatch):
    monkeypatch.setattr(choosing, "choice", lambda subject, *_: None if subject.tokens == failing else "triton")
    assert bind(cache(1)).warm_up(HEADS, torch.float16) == capturable
