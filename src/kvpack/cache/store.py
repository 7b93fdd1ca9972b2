"""One layer's memory, and the kernels that run over it. Lengths and pages belong to whoever makes the `Step`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions, LatentKernels, PagedKV, Pool, Span
from kvpack.backends.prompt import PROMPT_TOKENS, attend_prompt, suits_torch
from kvpack.backends.selection import Backend, Request, select_backend
from kvpack.cache.config import LayerConfig
from kvpack.cache.heap import release_heap_holes
from kvpack.cache.opening import overrule_opening
from kvpack.codecs.statistics import fold_moment
from kvpack.methods.pages import RING_TOKENS
from kvpack.plumbing.notices import warn_once

LARGE_CHUNK_BYTES = 2**22


@dataclass(eq=False)
class Step:
    """What the layers that share a block table are told about a forward pass.

    Its owner rewrites the tensors in place for each pass. Kernels are bound to addresses, so when these tensors or a
    layer's memory move, the owner makes a new `Step`.
    """

    block_table: Tensor  # int32 [sequences, pages]
    spans: Tensor  # int32 [sequences, 7]
    #: The same spans, if the host knows them. Long chunks can then take torch's attention.
    host_spans: list[Span] | None = None
    #: Some tokens belong to no sequence, so a new output must start as zeros.
    padded: bool = False
    kernels: dict[LayerStore, Any] = field(default_factory=dict)
    sparse_kernels: dict[LayerStore, LatentKernels] = field(default_factory=dict)


class LayerStore:
    """`pages` is for the owner of the blocks to set. An engine may put views of its own memory into `slots` too."""

    pages: tuple[Tensor, Tensor]  # keys and values, each uint8 [blocks, *config.block_shapes[side]]

    def __init__(
        self,
        config: LayerConfig,
        backend: Backend,
        device: torch.device,
        slots: int,
        *,
        encodes_when_full: bool = False,
    ) -> None:
        if config.format.needs_measuring:
            raise ValueError(
                f"{config.format.name} has no widths until a model has been measured. Call kvpack.enable(model) before "
                "the model is given this cache, or name the widths, as in 'pack4' or 'pack5+4+3'."
            )
        self.config, self.backend, self.device, self.encodes_when_full = config, backend, device, encodes_when_full
        #: True from the first byte that a call writes. Whoever tracks interruptions clears it.
        self.writing, self._output_like_queries = False, config.output_dim == config.query_dim
        with torch.inference_mode(False):
            #: What each sequence holds outside the pools: its exact rows and its running statistics.
            self.slots = {
                name: torch.zeros(slots, config.kv_heads, *shape, dtype=dtype, device=device)
                for name, (dtype, shape) in config.slot_layout.items()
            }
            self._scales = [scale.to(device) for scale in config.static_scales()]
            self.frozen = config.calibration.frozen_on(device) if config.frozen else None
        self.reset_statistics(slice(None))

    def run(
        self,
        step: Step,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: AttentionOptions,
        mask: Tensor | None = None,
        out: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        """Attend to the past and to this exact chunk, then store the chunk.

        `mask` is bool [batch, tokens, tokens], in place of causality within the chunk. `selected` is as in
        `LatentKernels`, and excludes it.
        """
        kernels, spans = step.kernels.get(self) or self.bind(step), step.host_spans
        tokens = q.shape[2]
        if tokens > RING_TOKENS:
            self._look_ahead(step, k, q)
        long = tokens >= PROMPT_TOKENS and not self.config.latent and selected is None
        if spans is not None and (mask is not None or (long and suits_torch(kernels, q, v, spans, options))):
            result = attend_prompt(kernels, spans, q, k, v, options, mask)
            self.writing = True
            kernels.store(k, v, q)
            out = result if out is None else out.copy_(result)
        else:
            if out is None:
                out = self._new_output(step, q)
            self.writing = True
            if selected is None:
                kernels.step(q, k, v, out, options)
            else:
                self._bind_sparse(step).step(q, k, v, out, options, selected)
        if long and spans and q.is_cpu and q.nbytes >= LARGE_CHUNK_BYTES and not spans[0].length:
            release_heap_holes()
        return out

    def append(self, step: Step, k: Tensor, v: Tensor, q: Tensor | None) -> None:
        kernels = self.bind(step)
        self._look_ahead(step, k, q)
        self.writing = True
        kernels.store(k, v, q)

    def attend(self, step: Step, q: Tensor, options: AttentionOptions, selected: Tensor | None = None) -> Tensor:
        """The queries are the last stored tokens."""
        out = self._new_output(step, q)
        if selected is None:
            (step.kernels.get(self) or self.bind(step)).attend(q, out, None, options, False)
        else:
            self._bind_sparse(step).attend(q, out, None, options, False, selected)
        return out

    def bind(self, step: Step) -> Any:
        """The backend's kernels over this layer. Binding may compile and check them, so it cannot be captured."""
        if self not in step.kernels:
            step.kernels[self] = self.backend.bind(self.paged(step))
        return step.kernels[self]

    def _new_output(self, step: Step, q: Tensor) -> Tensor:
        if self._output_like_queries and not step.padded and q.is_contiguous():
            return torch.empty_like(q)  # in half the time of naming a shape
        return (q.new_zeros if step.padded else q.new_empty)((*q.shape[:3], self.config.output_dim))

    def _look_ahead(self, step: Step, k: Tensor, q: Tensor | None) -> None:
        if step.host_spans is not None and "balance" in self.slots and self.config.calibration.balance is None:
            overrule_opening(self.slots["balance"], step.host_spans, k, q if "moment" in self.slots else None)

    def _bind_sparse(self, step: Step) -> LatentKernels:
        if self not in step.sparse_kernels:
            step.sparse_kernels[self] = self.backend.bind_sparse(self.paged(step))
        return step.sparse_kernels[self]

    def paged(self, step: Step) -> PagedKV:
        config, slots = self.config, self.slots
        return PagedKV(
            Pool(config.format.keys, config.key_dim, self.pages[0], self._scales[0], slots.get("keys")),
            Pool(config.format.values, config.value_dim, self.pages[1], self._scales[1], slots.get("values")),
            step.block_table,
            step.spans,
            balance=slots.get("balance"),
            moment=slots.get("moment"),
            layer=config.layer,
            frozen=self.frozen,
            encodes_when_full=self.encodes_when_full,
            latent=config.latent,
        )

    def reset_statistics(self, slots: int | slice) -> None:
        balance, moment = self.config.calibration.balance, self.config.calibration.query_moment
        if "balance" in self.slots:
            self.slots["balance"][slots] = 0 if balance is None else balance.detach().to(self.device)
        if "moment" in self.slots:
            self.slots["moment"][slots] = 0 if moment is None else fold_moment(moment.detach()).to(self.device)


def backend_on(config: LayerConfig, device: torch.device, name: str = "auto") -> Backend:
    """For a layer that no plan has placed: what the planner would choose for this device, or the backend named."""
    capability = gfx = None
    if device.type == "cuda" and torch.version.hip:
        gfx = torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
    elif device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
    request = Request(config.format, config.key_dim, config.value_dim, device.type, capability, gfx)
    backend, rejections = select_backend(request, name)
    for rejection in rejections:
        warn_once(f"Using the torch backend, which is the slow path, because {rejection}.")
    return backend
