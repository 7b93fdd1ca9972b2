"""One layer of a cache, in plain torch terms. All tensors are [batch, heads, tokens, head_dim]."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kvpack.backends.call import AttentionOptions
from kvpack.backends.selection import MODEL_DTYPES
from kvpack.cache import checks
from kvpack.cache.checks import RefuseGradients
from kvpack.cache.config import LayerCalibration, LayerConfig
from kvpack.cache.model import ModelCache
from kvpack.cache.operators import handle_of, traced_layer
from kvpack.cache.store import backend_on
from kvpack.cache.table import Paging
from kvpack.methods import KVCacheQuantMethodBase, LayerFormat

PLAIN_ATTENTION = AttentionOptions()


class LayerView:
    """Reads one layer of a `ModelCache`."""

    def __init__(self, model: ModelCache, layer: int) -> None:
        self._model, self._layer = model, layer
        self.config, self.device = model.stores[layer].config, model.stores[layer].device

    @property
    def backend(self) -> str:
        return self._model.stores[self._layer].backend.name

    @property
    def lengths(self) -> list[int]:
        """Each sequence's tokens so far, without padding."""
        return [s.length for s in self._model.held_by(self._layer)]

    @property
    def starts(self) -> list[int]:
        """How many of each sequence's first tokens have been freed."""
        return list(self._model.table_of[self._layer].starts)

    @property
    def nbytes(self) -> int:
        """Codes, scales, exact rows, statistics and unused room. Shared pages count once."""
        return self._model.nbytes(self._layer)

    def attend(
        self, q: Tensor, options: AttentionOptions = PLAIN_ATTENTION, *, selected: Tensor | None = None
    ) -> Tensor:
        """Causal attention of queries that are the last stored tokens. Changes nothing."""
        q = checks.checked_tensor("q", q, self.config.query_dim, self.config, self.device)
        if options is not PLAIN_ATTENTION:
            checks.check_options(options, q)
        if selected is not None:
            checks.check_selected(selected, q)
        if q.requires_grad and torch.is_grad_enabled():
            return RefuseGradients.apply(self.attend(q.detach(), options, selected=selected), q)
        return self._model.attend(self._layer, q, options, selected)

    def dequantize(self, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        """The keys and values that `attend` sees, in the cache's dtype unless another is given.

        Sequences end together: shorter ones get zeros on the left.
        """
        checks.check_filled(self.lengths)
        dtype = dtype or self.config.dtype
        return self._model.read(self._layer, "keys", dtype), self._model.read(self._layer, "values", dtype)


class LayerCache(LayerView):
    """Paged keys and values with fused attention: a model cache of one layer.

    `kv_cache_dtype` is a format's name, or `KEYS/VALUES`. The first chunk sets the batch size and, unless `device` is
    given, the device. `max_tokens` allocates that many tokens per sequence at once, and refuses more. With `latent`,
    `head_dim` is the width of MLA's latent and `value_dim` that of its rotary part.
    """

    def __init__(
        self,
        kv_cache_dtype: str | KVCacheQuantMethodBase | LayerFormat,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype = torch.float32,
        *,
        backend: str = "auto",
        device: torch.device | str | None = None,
        max_tokens: int | None = None,
        value_dim: int | None = None,
        layer: int = 0,
        calibration: LayerCalibration | None = None,
        latent: bool = False,
    ) -> None:
        if not isinstance(dtype, torch.dtype) or str(dtype).removeprefix("torch.") not in MODEL_DTYPES:
            raise ValueError(f"dtype must be torch.float32, torch.float16 or torch.bfloat16, not {dtype!r}.")
        self.config = LayerConfig(
            format=_layer_format(kv_cache_dtype, dtype),
            kv_heads=kv_heads,
            key_dim=head_dim,
            value_dim=head_dim if value_dim is None else value_dim,
            dtype=dtype,
            layer=layer,
            max_tokens=max_tokens,
            calibration=calibration or LayerCalibration(),
            latent=latent,
        )
        self._requested_backend, self._follows_input = backend, device is None
        self._handle = handle_of(self)
        self._open(torch.device(device or "cpu"))

    @property
    def nbytes(self) -> int:
        """All memory held: codes, scales, exact rows, statistics and unused room. Shared pages count once."""
        return self._model.nbytes()

    def step(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: AttentionOptions = PLAIN_ATTENTION,
        *,
        padding: Sequence[int] | None = None,
        mask: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        """Attend to the stored past and to this exact chunk, then store the chunk.

        `padding` counts each row's leading tokens that belong to no sequence: they are not stored, and get zeros.
        `mask`, bool [batch, tokens, tokens], replaces causality within the chunk. `selected`, for sparse attention, is
        int32 [batch, tokens, count]: the only positions that each query sees.
        """
        if is_dynamo_compiling():
            return traced_layer(self._handle, 0, self.config.output_dim, (q, k, v), options, padding, mask, selected)
        k, v = self._checked_chunk(k, v)
        q = checks.checked_queries(q, k, self.config, self.device)
        if options is not PLAIN_ATTENTION:
            checks.check_options(options, q)
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            with torch.no_grad():
                out = self.step(q, k, v, options, padding=padding, mask=mask, selected=selected)
            return RefuseGradients.apply(out, q, k, v)
        if mask is not None:
            checks.check_mask(mask, q, self.config)
        if selected is not None:
            checks.check_selected(selected, q, mask)
        batch, heads, tokens, _ = q.shape
        self._begin(batch, tokens, padding)
        if not tokens:
            return q.new_empty(batch, heads, 0, self.config.output_dim)
        out = self._model.run(self._layer, q, k, v, options, mask, selected)
        self._model.commit()
        return out

    @torch.no_grad()
    def append(
        self, k: Tensor, v: Tensor, *, queries: Tensor | None = None, padding: Sequence[int] | None = None
    ) -> None:
        """Store a chunk without attending. With its `queries`, the stored bytes are those that `step` would leave."""
        if is_dynamo_compiling():
            traced_layer(self._handle, 0, 0, (queries, k, v), PLAIN_ATTENTION, padding)
            return
        k, v = self._checked_chunk(k, v)
        q = None if queries is None else checks.checked_queries(queries, k, self.config, self.device)
        self._begin(k.shape[0], k.shape[2], padding)
        if k.shape[2]:
            self._model.append(self._layer, k, v, q)
            self._model.commit()

    def attend(
        self, q: Tensor, options: AttentionOptions = PLAIN_ATTENTION, *, selected: Tensor | None = None
    ) -> Tensor:
        """Causal attention of queries that are the last stored tokens. Changes nothing."""
        if is_dynamo_compiling():
            return traced_layer(self._handle, 0, self.config.output_dim, (q, None, None), options, selected=selected)
        if self._model.written:
            self._model.check_whole()
        return LayerView.attend(self, q, options, selected=selected)

    def operate(self, layer: int, width: int, qkv: tuple[Any, Any, Any], options: AttentionOptions, *rest: Any) -> Any:
        """What a traced call comes to when its graph runs."""
        (q, k, v), (padding, mask, selected) = qkv, rest
        if k is None:
            return self.attend(q, options, selected=selected)
        if width:
            return self.step(q, k, v, options, padding=padding, mask=mask, selected=selected)
        return self.append(k, v, queries=q, padding=padding)

    def drop_last(self, tokens: int | Sequence[int]) -> None:
        """Remove the newest tokens of every sequence, or a number for each. What is kept is not rounded again."""
        lengths, (table,) = self.lengths, self._model.tables
        counts = checks.checked_counts("The tokens to drop", tokens, lengths)
        for row, count in enumerate(counts):
            if not self._model.droppable(row, count):
                raise ValueError(
                    f"Cannot drop {count} tokens: the window would need older ones, which were freed. "
                    f"At most {lengths[row] - table.starts[row] - table.kept} can go."
                )
        self._model.drop_last(counts)

    def keep_last(self, tokens: int) -> None:
        """Free the pages that hold none of each sequence's last `tokens` tokens, for windowed attention."""
        if tokens < 0:
            raise ValueError(f"The tokens to keep must be 0 or more, not {tokens}.")
        with self._model.lock:
            self._model.tables[0].keep_last(self._model.sequences, tokens)

    def select(self, rows: Sequence[int | None] | Tensor) -> None:
        """Make the batch these rows of the present one, or those that a boolean mask keeps.

        Rows may come in any order and with repeats, which share their pages. A row of None is a new sequence.
        """
        if batch := len(self.lengths):
            self._model.select(checks.checked_rows(rows, batch))

    def __deepcopy__(self, memo: dict[int, Any]) -> LayerCache:
        """The copy shares the pages, until either side writes to one."""
        twin = copy.copy(self)
        twin._handle, twin._model = handle_of(twin), self._model.copy()
        return twin

    def _open(self, device: torch.device) -> None:
        config, device = self.config, checks.checked_device(device)
        model = ModelCache({config.layer: Paging.of(config.format)}, config.max_tokens)
        model.open(config, backend_on(config, device, self._requested_backend), device)
        super().__init__(model, config.layer)

    def _checked_chunk(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if not self._model.sequences and self._follows_input and isinstance(k, Tensor) and k.device != self.device:
            self._open(k.device)
        return checks.checked_chunk(k, v, self.config, self.device)

    def _begin(self, batch: int, tokens: int, padding: Sequence[int] | None) -> None:
        counts = [tokens] * batch
        if padding is not None:
            counts = [tokens - pad for pad in checks.checked_counts("padding", padding, counts)]
        if batch != len(self._model.sequences):
            if any(self.lengths):
                checks.check_batch(batch, self.lengths)
            self._model.select([None] * batch)
        self._model.begin(counts, tokens)


def _layer_format(given: str | KVCacheQuantMethodBase | LayerFormat, dtype: torch.dtype) -> LayerFormat:
    if isinstance(given, LayerFormat):
        return given
    if isinstance(given, KVCacheQuantMethodBase):
        return LayerFormat(given, given)
    if not isinstance(given, str):
        raise TypeError(f"kv_cache_dtype must be a name such as 'pack4', not {given!r}.")
    return LayerFormat.parse(str(dtype).removeprefix("torch.") if given.strip().lower() == "auto" else given)
