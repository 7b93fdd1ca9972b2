"""vLLM's connectors under their own names, which it finds here through `kv_connector_module_path`.

They move whole blocks as bytes. Each worker tells its connector the digest of what those bytes mean, and a peer or a
file with another digest is never read.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import nixl, offloading_connector
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.v1.kv_offload.tiering.fs import manager as disk

from kvpack.integrations.vllm.config import AFTER_HIT_KEY
from kvpack.integrations.vllm.plugin import logger
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.plumbing.files import atomic_path

#: A file on disk is this line with its format version, a SHA-256, and the block. See `_header`.
FILE_FORMAT = b"kvpack blocks 1\n"


class NixlConnector(nixl.NixlPullConnector):
    """Disaggregated prefill. A request's ring travels with its pages, so the decoder goes on where the reader was."""

    def prove(self, digest: str) -> None:
        worker, mark = self.connector_worker, f"-kvpack-{digest}"
        worker.compat_hash = worker.compat_hash.removesuffix(mark) + mark  # vLLM asks again after a sleep
        worker.xfer_handshake_metadata.compatibility_hash = worker.compat_hash

    def on_new_request(self, request: Any) -> None:
        if (request.kv_transfer_params or {}).get("do_remote_decode"):
            request.max_tokens = 1  # further tokens would overwrite rows of the ring that the decoder needs
        super().on_new_request(request)


@dataclass
class Digest(KVConnectorHandshakeMetadata):
    text: str


class OffloadingConnector(offloading_connector.OffloadingConnector):
    """Prefixes in host memory, and below that on disk."""

    _digest: Digest | None = None

    def prove(self, digest: str) -> None:
        self._digest = Digest(digest)

    def get_handshake_metadata(self) -> Digest | None:
        return self._digest

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Digest]) -> None:
        """In the scheduler, before the first request. Caches that differ keep their files in different folders."""
        digest = hashlib.sha256(" ".join(metadata[rank].text for rank in sorted(metadata)).encode()).hexdigest()
        for tier in getattr(self.scheduler.manager, "secondary_tiers", ()):
            files, folder = tier.file_mapper, f"/kvpack-{digest}"
            files.base_path = files.base_path.removesuffix(folder) + folder  # vLLM asks again after a sleep
            disk.batch_store_block, disk.batch_load_block = _store, _load  # vLLM's own would load a damaged file

    def _max_loadable_tokens(self, request: Any, num_computed_tokens: int) -> int:
        """vLLM would load all of a prompt but its last token. The open page would then lack its exact rows."""
        longest = request.num_tokens - max(self._vllm_config.additional_config[AFTER_HIT_KEY], 1)
        whole_pages = max(longest // PAGE_TOKENS * PAGE_TOKENS - num_computed_tokens, 0)
        limit = super()._max_loadable_tokens(request, num_computed_tokens)
        return whole_pages if limit is None else min(limit, whole_pages)


def _header(path: Path, block: memoryview) -> bytes:
    """The last four parts of a path name the cache's digest, the group and the prefix, so a moved file is foreign."""
    digest = hashlib.sha256("/".join(path.parts[-4:]).encode())
    digest.update(block)
    return FILE_FORMAT + digest.digest()


def _store(paths: list[str], memory: memoryview, offsets: list[int], size: int, direct: bool) -> int:
    new = [(path, offset) for path, offset in zip(map(Path, paths), offsets, strict=True) if not path.exists()]
    for path, offset in new:
        block = memory.cast("B")[offset : offset + size]
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as temporary, temporary.open("wb") as file:
            file.writelines((_header(path, block), block))
    return len(new)


def _load(paths: list[str], memory: memoryview, offsets: list[int], size: int, direct: bool) -> None:
    """vLLM takes an OSError as a miss from that block on."""
    for loaded, (path, offset) in enumerate(zip(map(Path, paths), offsets, strict=True)):
        block = memory.cast("B")[offset : offset + size]
        try:
            with path.open("rb") as file:
                header, read = file.read(len(FILE_FORMAT) + hashlib.sha256().digest_size), file.readinto(block)
            if read != size or header != _header(path, block):
                logger.warning("kvpack removes '%s', which is damaged or of another cache.", path)
                path.unlink()
                raise OSError(f"'{path}' is damaged")
        except OSError as error:
            vars(error)["num_succeeded"] = loaded
            raise
