"""The runtime's cache as transformers sees it: a padded batch, whose forward passes announce neither start nor end."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvpack.cache.model import INTERRUPTED, ModelCache
from kvpack.cache.table import Paging
from kvpack.integrations.transformers.padding import Columns, after_tokens, of_mask
from kvpack.integrations.transformers.passes import PLANNER, Batch, Caller, Chunk, Observer, OwnPass, Shown
from kvpack.integrations.transformers.recipe import Recipe

# Windows keep this many tokens more than they need, so that the last few can always be cropped.
WINDOW_SLACK = 16


class Hold(Enum):
    """What a batch is in the middle of. Whoever finds it so, and has no part in that, knows that it was interrupted."""

    CHANGE = "a change between passes"
    GRAPH_STEP = "a pass whose layers may run any number of times, or only in a replay"
    FORWARD = "a model's forward, whose recurrent state does not show how far it got"
    CALLED = "such a forward, before it has asked for anything"


class Round(NamedTuple):
    """A change that is made layer by layer, and the layers that have asked for it."""

    change: object = None
    revision: int = -1
    layers: frozenset[int] = frozenset()


class PaddedBatch(Batch):
    """`windows` has an entry for each packed layer. A pass lasts from its first `update` to its last layer."""

    current: OwnPass
    _layouts: dict[int, object]  # of each layer's last chunk, which passed the checks

    def __init__(self, recipe: Recipe, windows: Mapping[int, int | None]) -> None:
        self.recipe, self.windows = recipe, windows
        self.observer: Observer | None = None
        #: Windows keep everything until the next `crop`.
        self.recording = False
        self.reset()

    def reset(self) -> None:
        self.hold: Hold | None = Hold.CHANGE
        self._empty()
        self._announced: Shown | None = None
        self.hold = None

    # A forward pass

    def announce(self, tokens: int, caller: Caller) -> None:
        """Some models ask for their mask again before each layer."""
        self._enter()
        self._finish()
        known = self._announced
        if not self.current.waiting and (known is None or known.tokens != tokens or known.caller < caller):
            self._announced = Shown(caller, self.columns.count, tokens)

    def show_mask(self, attention_mask: Tensor | None, rows: int) -> Shown:
        """Learn which of the announced tokens are padding."""
        if self._announced is None:
            return self.current.shown
        past, tokens = self.columns.count, self._announced.tokens
        shown = Shown(Caller.ENABLED_MODEL, past, tokens, padding := of_mask(attention_mask, rows, past + tokens))
        if past and padding is not None and rows != self.rows:
            raise ValueError(f"The batch has {rows} sequences, but this cache holds {self.rows}.")
        if padding is not None or self.columns.padding is not None:
            dropped = self.columns.flags(self.rows if past else rows, 0, past)
            if padding is None or (dropped & ~padding[:, :past]).any():
                raise ValueError(
                    "The attention_mask shows tokens that were padding when this cache read them, and it did not keep "
                    f"those. Pass a mask that covers the {past} cached columns, with their zeros, and the new ones."
                )
            as_stored = np.array_equal(dropped, padding[:, :past])
            shown = shown._replace(as_stored=as_stored, plain=as_stored and not after_tokens(padding).any())
        self._announced = shown
        return shown

    def take(self, layer: int, keys: Tensor, values: Tensor) -> Chunk:
        """A layer's new keys and values, which wait for their queries."""
        current, layout = self.current, (keys.shape, values.shape, keys.device)
        if current.pending is not None:
            current.store_pending()
        if layout != self._layouts.get(layer):
            self._check_shapes(layer, keys, values)
        rows, _, tokens, _ = layout[0]
        if tokens != current.shown.tokens or (layer not in current.waiting and self.hold is not Hold.GRAPH_STEP):
            if layer in current.waiting and self.model.written:
                before = current.shown.tokens
                raise ValueError(f"Layer {layer} got {tokens} tokens, but the layers before it got {before}.")
            current = self._begin(rows, tokens)
        if layout != self._layouts.get(layer):
            self._open(layer, keys, values)
            self._layouts[layer] = layout
        window, past = self.windows[layer], current.shown.past
        current.waiting.discard(layer)
        chunk = current.pending = Chunk(current, layer, keys, values, max(past - window + 1, 0) if window else 0, past)
        current.lent.append(weakref.ref(chunk))
        return chunk

    @contextmanager
    def graph_step(self, tokens: int) -> Iterator[None]:
        self.settle()
        if not self.continues_plainly:
            raise ValueError("A step in a graph continues a prompt that has been read, with padding only on its left.")
        self._announced = Shown(Caller.ENABLED_MODEL, self.columns.count, tokens)
        current = self._begin(self.rows, tokens)
        current.waiting.add(PLANNER)
        try:
            self.hold = Hold.GRAPH_STEP
            yield
            current.store_pending()
            current.commit()
            self.hold = None
        except BaseException:
            self.hold = Hold.CHANGE  # how far a replay got cannot be known
            current.waiting.clear()
            raise

    @property
    def rows(self) -> int:
        return len(self.model.sequences)

    @property
    def continues_plainly(self) -> bool:
        """Whether it holds a prompt after which a step needs no mask."""
        padding = self.columns.padding
        only_left = padding is None or not after_tokens(padding).any()
        return self.columns.count > 0 and self.current.shown.as_stored and only_left

    @property
    def is_at_rest(self) -> bool:
        return not (self.hold or self._announced or self.current.waiting or self.current.pending or self.model.written)

    def length(self, layer: int) -> int:
        """In the middle of a pass, the layers that have been updated are longer."""
        current = self.current
        updated = layer in self.model.written or (current.pending is not None and current.pending.layer == layer)
        if updated and self.hold is not Hold.GRAPH_STEP:
            return current.shown.past + current.shown.tokens
        return self.columns.count if layer in self.model.stores else 0

    # Changes between passes

    def settle(self) -> None:
        """End the last pass, or refuse if it was cut short."""
        if self.hold not in (None, Hold.CALLED):
            raise RuntimeError(INTERRUPTED)
        self._make_way()
        self.hold = self._announced = None

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Whatever interrupts this block leaves the cache refusing."""
        self.settle()
        self.hold = Hold.CHANGE
        yield
        self.hold = None

    def change_once(self, layer: int, name: object, change: Callable[[], None]) -> None:
        """transformers changes a cache layer by layer. Here the first call changes all layers, and the rest follow."""
        if self.hold is Hold.CHANGE:  # the whole cache makes this change itself
            return
        if self.owed_to(layer) != name:
            with self.changing():
                change()
            self._round = Round(name, self.model.revision)
        self._round = self._round._replace(layers=self._round.layers | {layer})

    def owed_to(self, layer: int) -> object:
        """The change that another layer has made, whose call to this one is still to come."""
        change, revision, layers = self._round
        return change if revision == self.model.revision and layer not in layers else None

    def can_crop(self, columns: int) -> bool:
        self.settle()
        counts = self.columns.tokens_from(self.rows, self.columns.count - columns)
        return all(self.model.droppable(row, count) for row, count in enumerate(counts))

    def crop(self, columns: int) -> None:
        """Call this and `select` while `changing`."""
        kept = max(self.columns.count - columns, 0)
        self.model.drop_last(self.columns.tokens_from(self.rows, kept))
        self.columns.keep(slice(None), kept)
        self.model.slide_windows(WINDOW_SLACK)

    def select(self, rows: Sequence[int]) -> None:
        if self.columns.count:
            self._layouts = {}
            self.model.select(rows)
            self.columns.keep(list(rows), self.columns.count)

    def __deepcopy__(self, memo: dict[int, Any]) -> PaddedBatch:
        self.settle()
        twin = copy.copy(self)
        twin._hold_tokens(self.model.copy(), copy.copy(self.columns), self.current.shown)
        return twin

    def _empty(self) -> None:
        pagings = {layer: Paging.of(self.recipe.format_of(layer), window) for layer, window in self.windows.items()}
        self._hold_tokens(ModelCache(pagings), Columns(), Shown())

    def _hold_tokens(self, model: ModelCache, columns: Columns, shown: Shown) -> None:
        self.model, self.columns, self.current = model, columns, OwnPass(model, shown, columns, self.recipe)
        self._layouts, self._round = {}, Round()

    def _begin(self, rows: int, tokens: int) -> OwnPass:
        if self.hold in (Hold.CHANGE, Hold.GRAPH_STEP):
            raise RuntimeError(INTERRUPTED)
        self._enter()
        self._make_way()
        shown, past = self._announced, self.columns.count
        if shown is None or shown.tokens != tokens:
            shown = Shown(Caller.ANYONE, past, tokens)
        if shown.caller < Caller.ENABLED_MODEL and self.columns.padding is not None:
            padding = self.columns.flags(self.rows, 0, past + tokens)
            shown = shown._replace(padding=padding, plain=not after_tokens(padding).any())
        if not past:
            self._empty()
            self.model.select([None] * rows)
        current = OwnPass(self.model, shown, self.columns, self.recipe, self.observer)
        self.model.begin(Columns(tokens, current.padding).tokens_from(self.rows, 0), tokens)
        current.waiting.update(self.model.stores if past else self.windows)
        self.current, self._announced = current, None
        return current

    def _enter(self) -> None:
        if self.hold is Hold.CALLED:
            self.hold = Hold.FORWARD

    def _finish(self) -> None:
        """End a pass that no layer has joined, or in which some take no part. A model must have reached the last."""
        current, written = self.current, self.model.written
        current.store_pending()
        if not current.waiting or PLANNER in current.waiting:
            return
        if not written:
            current.waiting.clear()
        elif written >= self.model.stores.keys() and (
            current.shown.past or current.shown.caller is Caller.ANYONE or max(self.windows) in written
        ):
            current.commit()

    def _make_way(self) -> None:
        """Before a change, whoever still holds lazy tensors gets their values as they are now."""
        self._finish()
        self.model.check_whole()
        for lent in self.current.lent:
            if (chunk := lent()) is not None:
                self.current.states_of(chunk)
        self.current.lent.clear()
        if not self.recording:
            self.model.slide_windows(WINDOW_SLACK)

    def _check_shapes(self, layer: int, key_states: Tensor, value_states: Tensor) -> None:
        keys, values = key_states.shape, value_states.shape
        if len(keys) != 4 or len(values) != 4 or keys[:3] != values[:3]:
            raise ValueError(
                f"Keys and values must be [batch, heads, tokens, head_dim], not {list(keys)} and {list(values)}."
            )
        if (self.columns.count or self.model.written) and (store := self.model.stores.get(layer)):
            held = (self.rows, store.config.kv_heads, store.config.key_dim, store.config.value_dim)
            if (given := (keys[0], keys[1], keys[3], values[3])) != held:
                shape = "a batch of {} with {} heads, keys of {} and values of {}"
                raise ValueError(f"Layer {layer} holds {shape.format(*held)}, but got {shape.format(*given)}.")

    def _open(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """A layer's first chunk fixes its shapes and its dtype. It follows its keys to their device."""
        store = self.model.stores.get(layer)
        if store is None and (self.columns.count or len(keys) != self.rows):
            raise RuntimeError(
                f"Layer {layer} lacks the tokens that the other layers hold: this cache was interrupted, or its layers "
                "were not updated in turn. Reset it or make a new one."
            )
        if store is None or store.device != keys.device:
            dtype = torch.promote_types(keys.dtype, values.dtype)  # they differ under autocast
            shape = keys.shape[1], keys.shape[3], values.shape[3]
            config = store.config if store else self.recipe.layer_config(layer, shape, dtype)
            self.model.open(config, self.recipe.backend_for(config, keys.device), keys.device)
