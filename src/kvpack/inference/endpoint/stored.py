"""What each engine keeps in the folder of `--prompt-cache`."""

from __future__ import annotations

import hashlib
import io
import json
from array import array
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import safetensors.torch
import torch

from kvpack.cache.file import VERSION, CacheFile
from kvpack.inference.prefix_folder import PrefixFolder, common_prefix
from kvpack.inference.session import Session
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.saving.contents import cache_from_file, cache_to_file
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.plumbing.notices import warn_once
from kvpack.served import ServedCache

#: Prompts that begin alike share the files of their first segments, and a new turn rewrites only its last one.
SEGMENT_TOKENS = 16 * PAGE_TOKENS


class StoredPages:
    """A payload is one segment's pages: for each layer, those of its keys and then those of its values.

    The tokens before a segment are a part of its identity.
    """

    def __init__(self, folder: PrefixFolder, identity: str, served: ServedCache) -> None:
        self._folder, self._identity = folder, f"pages {served.digest()} {identity}"
        self._pools = [pool for _, store in sorted(served.stores.items()) for pool in store.pages]

    def keep(self, tokens: list[int], blocks: list[int]) -> None:
        # A segment is of no use without those before it, so they count as used later.
        for start, identity, own in reversed(list(self._segments(tokens))):
            pages = blocks[start // PAGE_TOKENS : (start + len(own)) // PAGE_TOKENS]
            self._folder.put(identity, own, partial(self._payload, pages))

    def pages_after(self, hit: int, tokens: list[int]) -> Iterator[tuple[int, Callable[[list[int]], None]]]:
        for start, identity, own in self._segments(tokens):
            if hit >= start + SEGMENT_TOKENS:
                continue
            entry, payload, first = self._folder.find(identity, own), io.BytesIO(), max(hit - start, 0) // PAGE_TOKENS
            if entry is None or entry.shared // PAGE_TOKENS <= first or not self._folder.read(entry, payload):
                return
            yield entry.shared // PAGE_TOKENS - first, partial(self._fill, payload, entry.length // PAGE_TOKENS, first)
            if entry.shared < SEGMENT_TOKENS:
                return

    def _segments(self, tokens: list[int]) -> Iterator[tuple[int, str, list[int]]]:
        before = hashlib.sha256(self._identity.encode())
        for start in range(0, len(tokens), SEGMENT_TOKENS):
            yield start, before.hexdigest(), (own := tokens[start : start + SEGMENT_TOKENS])
            before.update(array("i", own))

    def _payload(self, blocks: list[int]) -> Iterator[bytes]:
        return (pool[blocks].cpu().numpy().tobytes() for pool in self._pools)

    def _fill(self, payload: io.BytesIO, pages: int, first: int, blocks: list[int]) -> None:
        data = torch.from_numpy(np.frombuffer(payload.getbuffer(), np.uint8))
        for pool, own in zip(self._pools, data.split([pages * pool[0].numel() for pool in self._pools]), strict=True):
            pool[blocks] = own.view(pages, *pool.shape[1:])[first : first + len(blocks)].to(pool.device)


class StoredSessions:
    """A payload is a whole saved cache: its contents as one line of JSON, and then its tensors as safetensors."""

    def __init__(self, folder: PrefixFolder, identity: str) -> None:
        self._folder, self._identity = folder, f"cache {VERSION} {identity}"

    def keep(self, session: Session) -> None:
        def payload() -> Iterator[bytes]:
            file = cache_to_file(session.cache)
            yield json.dumps(file.contents).encode() + b"\n"
            yield safetensors.torch.save(file.tensors)

        try:
            self._folder.put(self._identity, session.tokens, payload, whole=session.forgets())
        except ValueError as error:
            warn_once(f"Prompts are not saved. {error}")

    def better_than(self, session: Session, prompt: list[int]) -> Session:
        """`session`, unless a stored one has more of `prompt`. Either may still have to rewind."""
        entry, payload = self._folder.find(self._identity, prompt, whole=session.forgets()), io.BytesIO()
        if not entry or entry.shared <= common_prefix(session.tokens, prompt) or not self._folder.read(entry, payload):
            return session
        contents, _, tensors = payload.getvalue().partition(b"\n")
        file, model = CacheFile(json.loads(contents), safetensors.torch.load(tensors)), session.model
        try:
            cache = cache_from_file(PackedCache, file, entry.path, model.config, model.device)
        except ValueError as error:
            warn_once(str(error))
            return session
        # No prompt has the token -1, so the session goes back to what is shared.
        return Session(model, cache, prompt[: entry.shared] + [-1] * (entry.length - entry.shared))
