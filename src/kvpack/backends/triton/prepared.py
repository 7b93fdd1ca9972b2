"""Eager calls. The launches for a shape are worked out once, and later calls only put in their tensors."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions, PagedKV
from kvpack.backends.cuda.program import Variant
from kvpack.backends.cuda.sweep import Settings, Sweep, warps_for
from kvpack.backends.triton.launches import Attention, Tensors, store_launches, unpack_launch
from kvpack.backends.triton.runner import Launcher, card_of, on_device

# Prompts come in every length, so the plans are dropped when there are this many.
MAX_PLANS = 64


class Plan(NamedTuple):
    launchers: list[Callable[[Tensors], None]]
    workspace_size: int = 0


class PreparedKernels:
    """No call waits for the device or reads a tensor's values on the host, so each can be captured in a CUDA graph."""

    def __init__(self, kv: PagedKV, with_cuda: bool = False) -> None:
        """`with_cuda` lets the CUDA kernel sweep the pages in decode steps."""
        self.kv, self.with_cuda, self.device = kv, with_cuda, kv.sequences.device
        self.card = card_of(self.device)
        self._plans: dict[Hashable, Plan] = {}
        running = kv.frozen is None and kv.moment is not None
        self._shaping_size = len(kv.sequences) * kv.keys.kv_heads * kv.keys.width**2 if running else 0

    def attend(self, q: Tensor, out: Tensor, lse: Tensor | None, options: AttentionOptions, ahead: bool) -> None:
        self._call(Tensors(q, None, None, out, lse, _dense(options.sinks)), options, ahead)

    def store(self, k: Tensor, v: Tensor, q: Tensor | None) -> None:
        self._call(Tensors(q, k, v), AttentionOptions(), True)

    def step(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: AttentionOptions) -> None:
        self._call(Tensors(q, k, v, out, None, _dense(options.sinks)), options, True)

    def unpack(self, index: int, first: int, last: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The stored keys and values of a sequence in [first, last), as [kv_heads, tokens, width]."""
        k, v = (
            torch.empty(pool.kv_heads, last - first, pool.width, dtype=dtype, device=self.device)
            for pool in (self.kv.keys, self.kv.values)
        )
        with on_device(self.device):
            Launcher(unpack_launch(self.card, self.kv, dtype, index, first, last))(Tensors(k=k, v=v))
        return k, v

    def _call(self, given: Tensors, options: AttentionOptions, ahead: bool) -> None:
        if not (given.k if given.q is None else given.q).numel() or not self.kv.sequences.shape[0]:
            return
        # All that a plan or a compiled kernel depends on.
        layouts = [x is not None and (x.shape, x.stride(), x.dtype, x.data_ptr() % 16) for x in given[:6]]
        key = (*layouts, *options[:4], ahead)
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(given, options, ahead)
        workspace, shaping = self._scratch(plan.workspace_size), None
        if given.k is not None and not self.kv.latent:
            shaping = self._scratch(self._shaping_size) if self.kv.frozen is None else self.kv.frozen.shaping
        given = Tensors(*given[:6], workspace, shaping)
        with on_device(self.device):
            for launcher in plan.launchers:
                launcher(given)

    def _plan(self, like: Tensors, options: AttentionOptions, ahead: bool) -> Plan:
        if like.out is None:
            return Plan([Launcher(launch) for launch in store_launches(self.card, self.kv, like)])
        attention = Attention(self.card, self.kv, like, options, ahead)
        if self.with_cuda and attention.is_decode:
            sweep, splits = _cuda_sweep(attention)
        else:
            splits = attention.own_splits()
            sweep = Launcher(attention.attend_pages(splits))
        rest = [attention.finish_attention(splits)] if like.k is None else attention.rest_of_step(splits)
        return Plan([sweep, *map(Launcher, rest)], attention.workspace_size(splits))

    def _scratch(self, size: int) -> Tensor | None:
        return torch.empty(size, dtype=torch.float32, device=self.device) if size else None


def _cuda_sweep(attention: Attention) -> tuple[Callable[[Tensors], None], int]:
    """A launcher in place of `attend_pages`, and its number of splits."""
    card, kv, q = attention.card, attention.kv, attention.like.q
    assert card.capability is not None
    variant, warps = Variant.of(kv, q.dtype, card.capability), warps_for(attention.queries)
    splits = attention.splits_for(attention.sequences * attention.kv_heads * warps, variant.resident_warps)
    reach = (attention.after_stored, attention.window, attention.chunk, card.architecture.least_share)
    settings = Settings(attention.scale, attention.softcap, attention.tokens, attention.group, *reach)
    sweep = Sweep(variant, kv, q, settings, warps, splits)
    return lambda given: sweep(given.q, given.workspace), splits


def _dense(sinks: Tensor | None) -> Tensor | None:
    return None if sinks is None else sinks.contiguous()
