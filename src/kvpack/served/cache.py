"""One rank's layers under a scheduler: their statistics, each running request's exact rows, and the step."""

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.codecs.statistics import HeadStatistics, freeze
from kvpack.measuring.passages import SAMPLE_PASSAGE_TOKENS, sample_passages
from kvpack.measuring.tokens import Tokenizer
from kvpack.methods.pages import EXACT_ROWS, PAGE_TOKENS, SINK_TOKENS, pages_for
from kvpack.methods.spec import name_layers
from kvpack.planning.capacity import KEPT_SINKS, exact_bytes, page_bytes
from kvpack.plumbing.notices import logger
from kvpack.served import memory
from kvpack.served.layers import ServedLayer
from kvpack.served.memory import KeptSinks, Place
from kvpack.served.passes import Call, Images, Numbers, Passes

#: A prefix hit brings no recent exact rows, and the next token leans on the latest ones most. So a hit ends at least
#: this far before its prompt does, and the request then has no fewer such rows than any other is sure of.
TOKENS_AFTER_HIT = PAGE_TOKENS
#: Part of the digest. Raise it when the same format and statistics would give a page's bytes another meaning.
PAGE_VERSION = 1

#: Runs the model on some tokens for each slot, end to end and each from position 0. The cache has begun that pass.
Read = Callable[[Mapping[int, Sequence[int]]], object]


class Arrival(NamedTuple):
    """A request that takes a slot: a new one, or one that returns after it was preempted."""

    #: Its leading tokens that are in shared pages already, in whole pages.
    hit: int
    #: At least its first four tokens.
    tokens: Sequence[int]
    #: Whatever else its keys depend on, or limits whom it may share with: an adapter, or a salt.
    namespace: Hashable = None


class ServedCache:
    """Page 0 and slot 0 belong to no request: padding and the cache's own passes write there.

    At first those are all of its memory, which is enough to `warm_up` and to `measure`. `drafts` is the most tokens
    that a step speculates on, and `shared` says that some layer reads another's cache.
    """

    def __init__(
        self,
        layers: Mapping[int, ServedLayer],
        device: torch.device,
        dtype: torch.dtype,
        rank: int = 0,
        ranks: int = 1,
        *,
        drafts: int = 0,
        shared: bool = False,
    ) -> None:
        self.layers, self.device, self.dtype = dict(layers), device, dtype
        self.ranks, self.drafts, self._shared = ranks, drafts, shared
        self.stores = {index: layer.store(index, device, dtype, rank, ranks) for index, layer in layers.items()}
        #: The layers that came without statistics.
        self.unmeasured = [index for index, layer in layers.items() if layer.unmeasured]
        self._observers: dict[int, HeadStatistics] = {}
        self.release()

    def page_bytes(self, layers: Sequence[int] | None = None) -> int:
        """Of one page number, in these layers or in all. It is that of the rank with the widest heads."""
        chosen = self.layers.values() if layers is None else [self.layers[index] for index in layers]
        return sum(max(page_bytes(*layer.share(rank, self.ranks)) for rank in range(self.ranks)) for layer in chosen)

    def slot_bytes(self, layers: Sequence[int] | None = None, rows: int = EXACT_ROWS) -> int:
        """Of one running request's exact rows."""
        chosen = self.layers.values() if layers is None else [self.layers[index] for index in layers]
        dtype = str(self.dtype).removeprefix("torch.")
        return sum(exact_bytes(*layer.share(0, self.ranks), dtype, rows) for layer in chosen)

    def kept_sinks_bytes(self) -> int:
        return self.slot_bytes(rows=KEPT_SINKS * SINK_TOKENS)

    def allocate(
        self, pages: Sequence[int], slots: int, longest: int, rows: int = 0, tables: Mapping[int, int] | None = None
    ) -> None:
        """Memory of the cache's own: `pages` for each block table, for requests of up to `longest` tokens.

        `tables` names the layers whose table is not the first. A padded pass may have more `rows` than there are slots.
        """
        self._where = {index: ((tables or {}).get(index, 0), 0) for index in self.stores}
        with torch.inference_mode(False):
            #: For each table, uint8 [pages, the bytes of a page in all its layers].
            self.pages = [
                memory.allocate_pages(
                    [self.stores[i] for i in self.stores if self._where[i][0] == table], count, self.device
                )
                for table, count in enumerate(pages)
            ]
            exact = memory.allocate_exact(self.stores.values(), slots)
        self._start(exact, (1, len(pages)), slots, max(rows, slots), pages_for(longest))

    def place(self, places: Mapping[int, Place], slots: int, longest: int, rows: int) -> None:
        """Memory of the engine's, for the layers that run here. The engine then moves the sinks between requests."""
        self._where = {index: (where.table, where.ring) for index, where in places.items()}
        for index, where in places.items():
            memory.place(self.stores[index], where)
        tables, rings = (1 + max(numbers) for numbers in zip(*self._where.values(), strict=True))
        self._start([], (rings, tables), slots, rows, pages_for(longest))

    def release(self) -> None:
        """Lets go of all memory but page 0 and slot 0."""
        self.allocate([1], 1, SAMPLE_PASSAGE_TOKENS)

    def _start(self, exact: list[Tensor], groups: tuple[int, int], slots: int, rows: int, pages: int) -> None:
        self._passes = Passes(self.device, (1 + self._shared, *groups), slots, rows, pages)
        self._groups, self._sinks, self._calls = groups, KeptSinks(exact), list[Call]()

    def admit(self, arrivals: Mapping[int, Arrival], read: Read | None = None) -> None:
        """By slot, before their first pass begins. `read` makes the sinks that are not kept."""
        if not arrivals:
            return
        hits, missing = [arrival.hit for arrival in arrivals.values()], {}
        if any(hit % PAGE_TOKENS for hit in hits):
            raise ValueError(f"A prefix hit must be whole pages of {PAGE_TOKENS} tokens, not {hits}.")
        for slot, (hit, tokens, namespace) in arrivals.items():
            if hit and not self._sinks.restore(opening := (tuple(tokens[:SINK_TOKENS]), namespace), slot):
                missing[slot] = opening
        if missing:
            assert read is not None
            self._read({slot: tokens for slot, (tokens, _) in missing.items()}, read)
            for slot, opening in missing.items():
                self._sinks.keep(opening, slot)
        self._passes.first_exact[self._passes.on_device(list(arrivals))] = self._passes.on_device(hits)

    def begin(
        self,
        slots: Numbers,
        lengths: Sequence[int],
        counts: Sequence[int],
        tables: Sequence[Tensor],
        *,
        on_device: tuple[Tensor, Tensor] | None = None,
        images: Images | None = None,
    ) -> list[Call]:
        """A pass in which each request has `lengths` tokens stored and brings `counts` more, all end to end.

        Each table is [requests, pages]. `slots` may be [rings, requests]. If the host's lengths and counts are only
        right for prompts, `on_device` has the true ones. Rows that pad the batch come last, and have no tokens.
        """
        spans = self._passes.spans(slots, on_device or (lengths, counts), self.drafts)
        self._calls = self._passes.calls(spans, tables, lengths, counts, 1 + self.drafts, images or {})
        return self._calls

    def begin_decoding(self, slots: Tensor, lengths: Tensor, tables: Sequence[Tensor]) -> None:
        """One token for each row, known only on the device. The rows in slot 0 are padding."""
        self.begin(slots, (), [1] * len(slots), tables, on_device=(lengths, (slots != 0).int()))

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        options: AttentionOptions,
        out: Tensor | None = None,
        *,
        sees_images: bool = False,
        calls: Sequence[Call] | None = None,
    ) -> Tensor:
        """Attends to the past and to the pass's own tokens, and stores those. Tensors are [tokens, heads, width].

        Without `k` and `v`, the queries read what `layer` has stored earlier in this pass. For a latent, `k` is the
        latent and `v` the rotary part. Tokens of no request are left as they are in `out`.
        An engine that captures graphs out of order passes the `calls` that `begin` gave it.
        """
        store = self.stores[layer]
        out = q.new_zeros(*q.shape[:2], store.config.output_dim) if out is None else out
        for call in self._calls if calls is None else calls:
            step, queries = call.step(*self._where[layer], k is None), _heads_first(q, call)
            if k is None or v is None:
                store.bind(step).attend(queries, _heads_first(out, call), None, options, False)
                continue
            keys, values = _heads_first(k, call), _heads_first(v, call)
            if (observer := self._observers.get(layer)) is not None:
                observer.add(torch.zeros_like(keys[0]) if store.config.latent else queries[0], keys[0])
            mask = call.image_mask(options, self.device) if sees_images and call.images else None
            store.run(step, queries, keys, values, options, mask, _heads_first(out, call))
        return out

    def measure(self, tokenizer: Any | None, vocabulary: int, longest: int, read: Read) -> None:
        """At the start and after new weights, while no page is in use. Every rank must call it.

        The statistics come from built-in text, so no request's data enters them. `tokenizer` may be an engine's own.
        """
        self._sinks.clear()
        if not self.unmeasured:
            return
        logger.info("Measuring the heads of %s on built-in text.", name_layers(self.unmeasured))
        if not isinstance(tokenizer, Tokenizer):
            tokenizer = Tokenizer.of(tokenizer, vocabulary)
        if tokenizer.reads_bytes:
            logger.warning("There is no tokenizer, so the text's bytes are taken for tokens. A plan file is better.")
        self._observers = observers = {index: HeadStatistics() for index in self.unmeasured}
        try:
            for passage in sample_passages(tokenizer, longest):
                self._read({0: passage}, read)
        finally:
            self._observers = {}
        for index, seen in observers.items():
            if seen.tokens:  # a pipeline's other stages run the rest
                measured = freeze(seen.balance(), seen.query_moment())
                for held, new in zip(self.stores[index].frozen or (), measured, strict=True):
                    held.copy_(new)  # bound kernels and captured graphs hold the addresses

    def _read(self, prompts: Mapping[int, Sequence[int]], read: Read) -> None:
        counts = [len(tokens) for tokens in prompts.values()]
        slots, tables = self._spare(len(counts), max(counts))
        slots += self._passes.on_device(list(prompts))
        self._passes.first_exact[slots[0]] = 0
        self.begin(slots, [0] * len(counts), counts, tables)
        read(prompts)

    def _spare(self, rows: int, tokens: int) -> tuple[Tensor, list[Tensor]]:
        """Slots and tables that are all 0."""
        zeros = partial(torch.zeros, dtype=torch.int32, device=self.device)
        return zeros(self._groups[0], rows), [zeros(rows, pages_for(tokens))] * self._groups[1]

    def warm_up(self) -> bool:
        """Compiles and checks each kernel that a pass can use, so that no request waits for that.

        False if one of them failed its check and fell back to torch, which no CUDA graph can capture.
        """
        slots, tables = self._spare(1, 1)
        self.begin(slots, [0], [1], tables)
        capturable = True
        for index, where in self._where.items():
            if (store := self.stores[index]).backend.device_type == "cuda":
                heads = self.layers[index].share(0, self.ranks)[0].query_heads
                capturable &= store.bind(self._calls[0].step(*where, False)).warm_up(heads, self.dtype)
        return capturable

    def digest(self) -> str:
        """Two caches with the same digest read each other's pages and exact rows alike. It says nothing of weights.

        The queries' moment only guides the rounding, so it is left out.
        """
        digest = hashlib.sha256(f"kvpack pages {PAGE_VERSION} {self.dtype}".encode())
        for index, store in sorted(self.stores.items()):
            config = store.config
            shape = config.kv_heads, config.key_dim, config.value_dim, config.latent
            digest.update(f"{index} {config.format.name} {shape}".encode())
            for tensor in (*config.static_scales(), *(store.frozen or ())[:1]):
                digest.update(tensor.cpu().numpy().astype("<f4").tobytes())
        return digest.hexdigest()


def _heads_first(tensor: Tensor, call: Call) -> Tensor:
    """[tokens, heads, width] -> the call's [rows, heads, tokens of a row, width]"""
    return tensor[call.tokens].unflatten(0, (call.rows, -1)).transpose(1, 2)
