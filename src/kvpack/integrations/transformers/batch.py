"""The runtime's cache as transformers sees it: a padded batch, whose forward passes announce neither start nor end."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.cache.checks import RefuseGradients, check_options
from kvpack.cache.layer import LayerView
from kvpack.cache.model import INTERRUPTED, ModelCache
from kvpack.cache.table import Paging
from kvpack.integrations.transformers import padding as pads
from kvpack.integrations.transformers.padding import Flags
from kvpack.integrations.transformers.passes import Chunk, LayerCall, Observer, Pass, ShownMask
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.plumbing.notices import warn_once

STOCK_ATTENTION = (
    "This model's own attention is reading a PackedCache, which is correct but slow: every step dequantizes the cache. "
    "Call kvpack.enable(model) for the fused kernels."
)
# Windows keep this many tokens more than they need, so that the last few can always be cropped.
WINDOW_SLACK = 16


class Batch:
    """`windows` has an entry for each packed layer. A pass lasts from its first `update` to its last layer."""

    def __init__(self, recipe: Recipe, windows: Mapping[int, int | None]) -> None:
        self.recipe, self.windows = recipe, dict(windows)
        self.observer: Observer | None = None
        #: Windows keep everything until the next `crop`.
        self.recording = False
        #: Rises with every change. The lazy tensors that are `lent` can be computed until then.
        self.epoch = 0
        self.lent: list[weakref.ref[Chunk]] = []
        self._clear()

    def _clear(self) -> None:
        self.model = ModelCache({i: Paging.of(self.recipe.format_of(i), w) for i, w in self.windows.items()})
        self.columns = 0
        self.padding: Flags | None = None
        self.current: Pass | None = None
        self.pending: Chunk | None = None
        self.mask = ShownMask()
        #: A recurrent state does not show how far a pass got, so an enabled model ends this one itself.
        self.watched = False
        self._layouts: dict[int, object] = {}  # of each layer's last chunk, which passed the checks
        self._changing = False

    # A forward pass

    def announce(self, tokens: int) -> Pass:
        """Some models ask for their mask again before each layer."""
        self.store_pending()
        if self.model.written and not self.watched:
            self._finish()
        current = self.current
        if current is None or not (self.model.written or current.held or current.tokens == tokens):
            current = self.current = Pass(tokens)
        current.announced = True
        return current

    def show_mask(self, attention_mask: Tensor | None, rows: int) -> ShownMask:
        """Learn which of the announced tokens are padding."""
        current, past = self.current, self.columns
        assert current is not None
        current.stock_model = False
        if current.held or self.model.written:
            return self.mask
        shown = pads.of_mask(attention_mask, rows, past + current.tokens)
        if past and shown is not None and rows != self.rows:
            raise ValueError(f"The batch has {rows} sequences, but this cache holds {self.rows}.")
        current.padding, current.begun, mask = None, False, ShownMask()
        if shown is not None or self.padding is not None:
            dropped = pads.between(self.padding, self.rows if past else rows, 0, past)
            if shown is None or (dropped & ~shown[:, :past]).any():
                raise ValueError(
                    "The attention_mask shows tokens that were padding when this cache read them, and it did not keep "
                    f"those. Pass a mask that covers the {past} cached columns, with their zeros, and the new ones."
                )
            current.padding = shown[:, past:] if shown[:, past:].any() else None
            as_stored = np.array_equal(dropped, shown[:, :past])
            mask = ShownMask(shown, as_stored, as_stored and not pads.after_tokens(shown).any())
        self.mask = mask
        return mask

    def take(self, layer: int, keys: Tensor, values: Tensor) -> Chunk:
        """A layer's new keys and values, which wait for their queries."""
        if self.pending is not None:
            self.store_pending()
        current, layout = self.current, (keys.shape, values.shape, keys.device)
        if layout != self._layouts.get(layer):
            self._check_shapes(layer, keys, values)
        rows, _, tokens, _ = layout[0]
        if current is None or not current.begun or tokens != current.tokens or layer in self.model.written:
            self.begin(rows, tokens, layer)
        if layout != self._layouts.get(layer):
            self._open(layer, keys, values)
            self._layouts[layer] = layout
        window, past = self.windows[layer], self.columns
        self.pending = Chunk(self, layer, keys, values, max(past - window + 1, 0) if window else 0, past)
        return self.pending

    def begin(self, rows: int, tokens: int, layer: int | None = None) -> Pass:
        current, written = self.current, self.model.written
        if current is not None and current.held and current.tokens == tokens:
            return current
        if current is not None and written:
            if layer is not None and layer not in written:
                raise ValueError(f"Layer {layer} got {tokens} tokens, but the layers before it got {current.tokens}.")
            self._finish()
        self.check_whole()
        self._recall_lent()
        current = self.current if self.current is not None and self.current.tokens == tokens else Pass(tokens)
        if not self.columns:
            mask, watched = self.mask, self.watched
            self._clear()
            self.mask, self.watched = mask, watched
            self.model.select([None] * rows)
        self.current = current
        self.model.begin(pads.token_counts(current.padding, self.rows, 0, tokens), tokens)
        current.begun = True
        return current

    def attend(
        self,
        chunk: Chunk,
        query: Tensor,
        options: AttentionOptions,
        mask: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        """Fused attention for the newest chunk, which is stored on the way unless an earlier layer did that."""
        if torch.is_autocast_enabled(device_type := "cpu" if query.is_cpu else query.device.type):
            with torch.autocast(device_type, enabled=False):
                return self.attend(chunk, query, options, mask, selected)
        layer, model, current = chunk.layer, self.model, self.current
        if chunk is not self.pending:
            return self.attend_stored(layer, query, options, selected)
        assert current is not None
        q, k, v, dtype = query, chunk.keys, chunk.values, model.stores[layer].config.dtype
        differentiated = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
        alike = q.dtype is k.dtype is v.dtype is dtype and q.stride(3) == k.stride(3) == v.stride(3) == 1
        if differentiated or not alike:
            q, k, v = (x.detach().to(dtype).contiguous() for x in (q, k, v))
        self.pending = None
        if current.tokens == 1:
            out = model.run(layer, q, k, v, options, mask, selected)
        else:
            out = self._attend_many(layer, q, k, v, options, mask, selected)
        if differentiated:
            out = RefuseGradients.apply(out, query, chunk.keys, chunk.values)
        if self.observer is not None:
            out = self._observed(
                LayerCall(layer, self.view(layer), query, chunk.keys, chunk.values, options, out, selected)
            )
        if len(model.written) == len(model.stores if self.columns else self.windows):
            self._end()
        return out if alike else out.to(query.dtype)

    def attend_stored(
        self, layer: int, query: Tensor, options: AttentionOptions, selected: Tensor | None = None
    ) -> Tensor:
        view = self.view(layer)
        if options.sinks is not None:
            options = options._replace(sinks=options.sinks.to(view.device))
        out = view.attend(query.to(view.device, view.config.dtype), options, selected=selected)
        if self.observer is not None:
            out = self._observed(LayerCall(layer, view, query, None, None, options, out, selected))
        return out.to(query.device, query.dtype)

    def store_pending(self, queries: Tensor | None = None) -> None:
        """Store a chunk that no fused step came for."""
        if (chunk := self.pending) is None or (current := self.current) is None:
            return
        dtype = self.model.stores[chunk.layer].config.dtype
        keys, values = (x.detach().to(dtype).contiguous() for x in (chunk.keys, chunk.values))
        if current.padding is not None:
            keys, values = pads.padding_first(keys, current.padding), pads.padding_first(values, current.padding)
        self.pending, current.fused = None, False
        with torch.autocast(keys.device.type, enabled=False):
            self.model.append(chunk.layer, keys, values, queries)
        if len(self.model.written) == len(self.model.stores if self.columns else self.windows):
            self._end()

    def commit(self) -> None:
        current = self.current
        assert current is not None
        self._changing = True
        self.model.commit()
        self.padding, self.columns = self._padding_with(current), self.columns + current.tokens
        self.current, self._changing = None, False
        # Otherwise lazy tensors may still have to read the past.
        if current.fused and not self.recording and not self.recipe.shares_layers:
            self.model.slide_windows(WINDOW_SLACK)

    def end_pass(self) -> None:
        self.store_pending()
        if self.model.written:
            self._finish()
        else:
            self.current = None
        self.watched = False

    # Reading

    @property
    def rows(self) -> int:
        return len(self.model.sequences)

    @property
    def pending_layer(self) -> int | None:
        return None if self.pending is None else self.pending.layer

    def view(self, layer: int) -> LayerView:
        return LayerView(self.model, layer)

    def length(self, layer: int) -> int:
        """In the middle of a pass, the layers that have been updated are longer."""
        current = self.current
        if current is not None and not current.held and (layer in self.model.written or layer == self.pending_layer):
            return self.columns + current.tokens
        return self.columns if layer in self.model.stores else 0

    def holds(self, layer: int, column: int) -> bool:
        """Whether a window has not yet freed it."""
        before = pads.token_counts(self.padding, self.rows, 0, min(column, self.columns))
        return all(start <= count for start, count in zip(self.model.table_of[layer].starts, before, strict=True))

    def read(self, layer: int, first: int, last: int) -> tuple[Tensor, Tensor]:
        """The keys and values of these columns, with zeros for padding."""
        view, record, end = self.view(layer), self.padding, self.columns
        if self.current is not None:
            if self.current.stock_model:
                warn_once(STOCK_ATTENTION)
            if layer in self.model.written:
                record, end = self._padding_with(self.current), end + self.current.tokens
        with torch.autocast(view.device.type, enabled=False):
            keys, values = view.dequantize() if any(view.lengths) else self.no_rows(layer)
        padding = pads.between(record, self.rows, first, end)
        return pads.spread(keys, padding)[:, :, : last - first], pads.spread(values, padding)[:, :, : last - first]

    def no_rows(self, layer: int) -> tuple[Tensor, Tensor]:
        config, device = self.model.stores[layer].config, self.model.stores[layer].device
        keys = torch.zeros(self.rows, config.kv_heads, 0, config.key_dim, dtype=config.dtype, device=device)
        return keys, keys.new_zeros(*keys.shape[:3], config.value_dim)

    # Changes between passes

    def refuse(self) -> None:
        """From now on, until `reset`."""
        self._changing, self.current = True, None

    def check_whole(self) -> None:
        if self._changing:
            raise RuntimeError(INTERRUPTED)
        self.model.check_whole()

    def settle(self) -> None:
        """End the last pass, or refuse if it was cut short."""
        if self.current is not None and (self.watched or self.current.held):
            raise RuntimeError(INTERRUPTED)
        self.end_pass()
        self.check_whole()
        self._recall_lent()
        self.current = None

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Whatever interrupts this block leaves the cache refusing."""
        self.settle()
        self._changing = True
        yield
        self._changing = False

    def can_crop(self, tokens: int) -> bool:
        self.settle()
        return all(self.model.droppable(row, count) for row, count in enumerate(self._last_tokens(tokens)))

    def crop(self, tokens: int) -> None:
        """Call this and `select` while `changing`."""
        self.model.drop_last(self._last_tokens(tokens))
        self.columns = max(self.columns - tokens, 0)
        if self.padding is not None:
            self.padding = pads.trimmed(self.padding[:, : self.columns])
        self.model.slide_windows(WINDOW_SLACK)

    def select(self, rows: Sequence[int]) -> None:
        if self.columns:
            self._layouts = {}
            self.model.select(rows)
            if self.padding is not None:
                self.padding = pads.trimmed(self.padding[list(rows)])

    def reset(self) -> None:
        try:
            self.settle()
        except RuntimeError:  # an interrupted cache can be reset too
            self.epoch += 1
        self._clear()

    def __deepcopy__(self, memo: dict[int, Any]) -> Batch:
        self.settle()
        twin = copy.copy(self)
        twin.model, twin.lent, twin._layouts = self.model.copy(), [], {}
        return twin

    def _attend_many(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, mask: Any, selected: Any
    ) -> Tensor:
        check_options(options, q)
        if self.recipe.by_token and mask is None:
            out = self.model.run_by_token(layer, q, k, v, options, selected)
        else:
            out = self.model.run(layer, q, k, v, options, mask, selected)
        if self.recipe.ruin_check is not None and mask is None and not self.model.stores[layer].config.latent:
            padding = None if self.current is None or self.current.padding is None else self.current.padding.sum(1)
            self.recipe.ruin_check.observe(self.view(layer), q, k, v, options, None if padding is None else [*padding])
        return out

    def _observed(self, call: LayerCall) -> Tensor:
        assert self.observer is not None
        return call.out if (out := self.observer(call)) is None else out

    def _end(self) -> None:
        if not self.watched and self.current is not None and not self.current.held:
            self.commit()

    def _finish(self) -> None:
        """Commit a pass in which some layers take no part. A model's pass must have reached the last one."""
        current, written = self.current, self.model.written
        if current is None or current.held or not written >= self.model.stores.keys():
            return
        if self.columns or not current.announced or max(self.windows) in written or self.watched:
            self.commit()

    def _recall_lent(self) -> None:
        """Before a change, whoever still holds lazy tensors gets their values as they are now."""
        for lent in self.lent:
            if (chunk := lent()) is not None and chunk.epoch == self.epoch and self.holds(chunk.layer, chunk.first):
                chunk.materialize()
        self.lent, self.epoch = [], self.epoch + 1
        if not self.recording:
            self.model.slide_windows(WINDOW_SLACK)

    def _check_shapes(self, layer: int, key_states: Tensor, value_states: Tensor) -> None:
        keys, values = key_states.shape, value_states.shape
        if len(keys) != 4 or len(values) != 4 or keys[:3] != values[:3]:
            raise ValueError(
                f"Keys and values must be [batch, heads, tokens, head_dim], not {list(keys)} and {list(values)}."
            )
        if (self.columns or self.model.written) and (store := self.model.stores.get(layer)):
            held = (self.rows, store.config.kv_heads, store.config.key_dim, store.config.value_dim)
            if (given := (keys[0], keys[1], keys[3], values[3])) != held:
                shape = "a batch of {} with {} heads, keys of {} and values of {}"
                raise ValueError(f"Layer {layer} holds {shape.format(*held)}, but got {shape.format(*given)}.")

    def _open(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """A layer's first chunk fixes its shapes and its dtype. It follows its keys to their device."""
        store = self.model.stores.get(layer)
        if store is None and (self.columns or len(keys) != self.rows):
            raise RuntimeError(
                f"Layer {layer} lacks the tokens that the other layers hold: this cache was interrupted, or its layers "
                "were not updated in turn. Reset it or make a new one."
            )
        if store is None or store.device != keys.device:
            dtype = torch.promote_types(keys.dtype, values.dtype)  # they differ under autocast
            shape = keys.shape[1], keys.shape[3], values.shape[3]
            config = store.config if store else self.recipe.layer_config(layer, shape, dtype)
            self.model.open(config, self.recipe.backend_for(config, keys.device), keys.device)

    def _padding_with(self, current: Pass) -> Flags | None:
        if current.padding is None:
            return self.padding
        return pads.trimmed(np.hstack([pads.between(self.padding, self.rows, 0, self.columns), current.padding]))

    def _last_tokens(self, columns: int) -> list[int]:
        return pads.token_counts(self.padding, self.rows, max(self.columns - columns, 0), self.columns)
