"""One layer's memory, and the kernels that run over it. Lengths and pages belong to whoever makes the `Step`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvpack.backends.call import AttentionOptions, PagedKV, Pool, Span
from kvpack.backends.prompt import PROMPT_TOKENS, attend_prompt, suits_torch
from kvpack.backends.selection import BACKENDS, Backend, Request, select_backend
from kvpack.cache.config import LayerConfig
from kvpack.cache.heap import release_heap_holes
from kvpack.codecs.statistics import fold_moment
from kvpack.methods.pages import EXACT_ROWS, RING_TOKENS, exact_rows_for
from kvpack.plumbing.notices import warn_once

LARGE_CHUNK_BYTES = 2**22
SIDES = ("keys", "values")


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


class LayerStore:
    """`pages` is for the owner of the blocks to set. An engine may put views of its own memory into `slots` too.

    A `compact` store has only the exact rows that `make_room` asks for, in float16 for as long as that suits them.
    """

    pages: tuple[Tensor, Tensor]  # keys and values, each uint8 [blocks, *config.block_shapes[side]]

    def __init__(
        self,
        config: LayerConfig,
        backend: Backend,
        device: torch.device,
        slots: int,
        *,
        encodes_when_full: bool = False,
        compact: bool = False,
    ) -> None:
        if config.format.needs_measuring:
            raise ValueError(
                f"{config.format.name} has no widths until a model has been measured. Call kvpack.enable(model) before "
                "the model is given this cache, or name the widths, as in 'pack4' or 'pack5+4+3'."
            )
        self.config, self.backend, self.device, self.encodes_when_full = config, backend, device, encodes_when_full
        #: True from the first byte that a call writes. Whoever tracks interruptions clears it.
        self.writing, self._output_like_queries = False, config.output_dim == config.query_dim
        self._steps: WeakSet[Step] = WeakSet()  # those that hold kernels bound to this memory
        layout = config.slot_layout
        for side in layout.keys() & SIDES if compact else ():
            dtype, (_, width) = layout[side]
            layout[side] = torch.float16 if dtype == torch.float32 else dtype, (exact_rows_for(0), width)
        with torch.inference_mode(False):
            #: What each sequence holds outside the pools: its exact rows and its running statistics.
            self.slots = {
                name: torch.zeros(slots, config.kv_heads, *shape, dtype=dtype, device=device)
                for name, (dtype, shape) in layout.items()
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

        `mask` is bool [batch, tokens, tokens], in place of causality within the chunk. It excludes `selected`.
        """
        kernels, spans = step.kernels.get(self) or self.bind(step), step.host_spans
        long = q.shape[2] >= PROMPT_TOKENS and not self.config.latent and selected is None
        if spans is not None and (mask is not None or (long and suits_torch(kernels, q, v, spans, options))):
            result = attend_prompt(kernels, spans, q, k, v, options, mask)
            self.append(step, k, v, q)
            out = result if out is None else out.copy_(result)
        else:
            if out is None:
                out = self._new_output(step, q)
            self.writing = True
            try:
                kernels.step(q, k, v, out, options, selected)
            except OverflowError:
                if not self._widen_rows():
                    raise
                return self.run(step, q, k, v, options, mask, out, selected)
        if long and spans and q.is_cpu and q.nbytes >= LARGE_CHUNK_BYTES and not spans[0].length:
            release_heap_holes()
        return out

    def append(self, step: Step, k: Tensor, v: Tensor, q: Tensor | None) -> None:
        kernels = self.bind(step)
        self.writing = True
        try:
            kernels.store(k, v, q)
        except OverflowError:
            if not self._widen_rows():
                raise
            self.append(step, k, v, q)

    def attend(self, step: Step, q: Tensor, options: AttentionOptions, selected: Tensor | None = None) -> Tensor:
        """The queries are the last stored tokens."""
        out = self._new_output(step, q)
        (step.kernels.get(self) or self.bind(step)).attend(q, out, None, options, False, selected)
        return out

    def bind(self, step: Step) -> Any:
        """The backend's kernels over this layer. Binding may compile and check them, so it cannot be captured."""
        if self not in step.kernels:
            step.kernels[self] = self.backend.bind(self.paged(step))
            self._steps.add(step)
        return step.kernels[self]

    def _new_output(self, step: Step, q: Tensor) -> Tensor:
        if self._output_like_queries and not step.padded and q.is_contiguous():
            return torch.empty_like(q)  # in half the time of naming a shape
        return (q.new_zeros if step.padded else q.new_empty)((*q.shape[:3], self.config.output_dim))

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
            key_offsets=slots.get("offsets"),
        )

    def reset_statistics(self, slots: int | slice) -> None:
        balance, moment = self.config.calibration.balance, self.config.calibration.query_moment
        if "balance" in self.slots:
            self.slots["balance"][slots] = 0 if balance is None else balance.detach().to(self.device)
        if "moment" in self.slots:
            self.slots["moment"][slots] = 0 if moment is None else fold_moment(moment.detach()).to(self.device)

    def make_room(self, tokens: int) -> None:
        """In the exact rows, for sequences of this length."""
        for side in self.slots.keys() & SIDES:
            self._lengthen(side, exact_rows_for(tokens))

    def thaw(self) -> None:
        """Give each sequence statistics of its own, which start from the frozen ones."""
        if self.frozen is not None:
            known, self.frozen = self.config.calibration, None
            assert known.query_moment is not None
            start = replace(known, query_moment=known.query_moment * RING_TOKENS, frozen=False)  # it was a mean
            self.config = replace(self.config, calibration=start)
            for name in ("balance", "moment"):
                dtype, shape = self.config.slot_layout[name]
                self._set(name, self.slots["keys"].new_zeros(*self.slots["keys"].shape[:2], *shape, dtype=dtype))
            self.reset_statistics(slice(None))

    def offset_keys(self, pages: int) -> None:
        """From now on, keep a float32 mean beside each of this many pages of keys."""
        if "offsets" not in self.slots:
            self.backend = BACKENDS["torch"]
            self._set("offsets", self.slots["keys"][:, :, :0].float())
            warn_once(
                f"Layer {self.config.layer} goes on with the torch backend, which is the slow path, because its keys "
                "have an offset that the kernels' float16 page means cannot hold."
            )
        self._lengthen("offsets", pages)

    def full_slots(self) -> dict[str, Tensor]:
        """`slots` as `config.slot_layout` has them, and the keys' offsets if there are any."""
        exact = {side: self.slots[side].to(self.config.dtype) for side in self.slots.keys() & SIDES}
        return self.slots | {side: pad(rows, (0, 0, 0, EXACT_ROWS - rows.shape[2])) for side, rows in exact.items()}

    def fill_slots(self, full: Mapping[str, Tensor]) -> None:
        """The inverse of `full_slots`, once there is room. Nothing is rounded."""
        if "offsets" in full:
            self.offset_keys(full["offsets"].shape[2])
        for side in self.slots.keys() & SIDES:
            if not torch.equal(
                full[side].to(self.slots[side].dtype).to(self.config.dtype).nan_to_num(), full[side].nan_to_num()
            ):
                self._widen_rows()
        for name, tensor in self.slots.items():
            tensor.copy_(full[name][:, :, : tensor.shape[2]])

    def _widen_rows(self) -> bool:
        narrow = [side for side in self.slots.keys() & SIDES if self.slots[side].dtype != self.config.dtype]
        for side in narrow:
            self._set(side, self.slots[side].to(self.config.dtype))
        return bool(narrow)

    def _lengthen(self, name: str, count: int) -> None:
        if (room := count - self.slots[name].shape[2]) > 0:
            self._set(name, pad(self.slots[name], (0, 0, 0, room)))

    def _set(self, name: str, tensor: Tensor) -> None:
        with torch.inference_mode(False):
            self.slots[name] = tensor.clone() if tensor.is_inference() else tensor
        for step in self._steps:
            step.kernels.pop(self, None)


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
