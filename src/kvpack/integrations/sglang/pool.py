"""The memory behind SGLang's page numbers and request rows. A request's row is also the slot of its exact rows."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from math import prod
from typing import Any, NamedTuple, NoReturn

import torch
from sglang.srt.mem_cache.memory_pool import KVCache
from sglang.srt.model_executor.pool_configurator import MemoryPoolConfig
from sglang.srt.runtime_context import get_parallel, get_schedule
from torch import Tensor

from kvpack.backends.selection import BACKENDS
from kvpack.cache.config import LayerCalibration, LayerConfig
from kvpack.cache.shared_pages import KeptSinks, heads_of_rank, replace_statistics, restore_sinks, shared_store
from kvpack.cache.store import LayerStore
from kvpack.calibration import load_calibration
from kvpack.integrations.sglang.arguments import device_of, plan_for, refusal
from kvpack.integrations.sglang.plugin import logger
from kvpack.methods.pages import EXACT_ROWS, PAGE_TOKENS, SINK_TOKENS
from kvpack.planning.engines.sglang_pack import divide


class Opening(NamedTuple):
    """All that a request's sinks depend on, and whom it may share them with."""

    tokens: tuple[int, ...]
    namespace: Hashable


class Layout:
    """This rank's layers, as yet without memory. `configurator` is SGLang's `KVCacheConfigurator`."""

    def __init__(self, configurator: Any) -> None:
        self.device = device_of(configurator.device, configurator.gpu_id)
        decided = plan_for(configurator.server_args, configurator.model_config, self.device)
        self.name, self.dtype = decided.kv_cache_dtype, configurator.model_dtype
        self.stores: list[LayerStore] = []
        #: The layers whose statistics came with no mix or plan file.
        self.unmeasured: list[int] = []
        rank, ranks = get_parallel().attn_tp_rank, get_parallel().attn_tp_size
        for layer, known in zip(decided.layers, load_calibration(decided), strict=True):
            assert layer.format is not None
            shape = layer.geometry
            heads = heads_of_rank(shape.kv_heads, rank, ranks)
            scales = [
                torch.as_tensor(one).expand(shape.kv_heads)[heads] for one in (known.key_scale, known.value_scale)
            ]
            sizes = heads.stop - heads.start, shape.key_dim, shape.value_dim
            own = LayerCalibration(scales[0], scales[1])
            config = LayerConfig(
                layer.format.for_heads(heads), *sizes, self.dtype, layer.index, None, own, shape.latent
            )
            self.stores.append(store := shared_store(config, BACKENDS[str(layer.backend)], self.device))
            if store.frozen is not None and known.balance is not None and known.query_moment is not None:
                replace_statistics(store, known.balance[heads], known.query_moment[heads])
            elif store.frozen is not None:
                self.unmeasured.append(layer.index)

    def sizes(self, budget: int) -> MemoryPoolConfig:
        """Every rank runs a scheduler of its own, so all take the sizes of the one that has the widest heads."""
        page = sum(prod(shape) for store in self.stores for shape in store.config.block_shapes)
        row = sum(x.shape[1] * x.shape[3] * x.itemsize for store in self.stores for x in store.slots.values())
        needs = torch.tensor([page, max(row * (EXACT_ROWS + SINK_TOKENS), 1), -budget])
        if (world := get_parallel().world_group).world_size > 1:
            torch.distributed.all_reduce(needs, torch.distributed.ReduceOp.MAX, world.cpu_group)
        (page, request, lack), options = needs.tolist(), get_schedule()
        tokens, requests = divide(-lack, page, request, options.max_total_tokens, options.max_running_requests)
        return MemoryPoolConfig(tokens, requests, mem_fraction_static=options.mem_fraction_static)


class PackPool(KVCache):
    def __init__(self, layout: Layout, tokens: int, requests: Any) -> None:
        """`requests` is SGLang's `ReqToTokenPool`."""
        super().__init__(tokens, PAGE_TOKENS, torch.uint8, len(layout.stores), layout.device.type, False)
        self.layout, self.stores, slots = layout, layout.stores, len(requests.req_to_token)
        alike = defaultdict(list)
        for store in self.stores:
            keys, values = (
                torch.empty(tokens // PAGE_TOKENS + 1, *shape, dtype=torch.uint8, device=layout.device)
                for shape in store.config.block_shapes
            )
            store.pages = keys, values
            for name, rows in store.slots.items():
                alike[rows.shape[1:]].append((store, name))
        #: [layers and sides, slots, heads, rows, width] for each shape, so that few copies move a request's sinks.
        self._exact: list[Tensor] = []
        for shape, owners in alike.items():
            self._exact.append(torch.empty(len(owners), slots, *shape, dtype=layout.dtype, device=layout.device))
            for (store, name), rows in zip(owners, self._exact[-1], strict=True):
                store.slots[name] = rows
        self._sinks = KeptSinks(slots)
        #: By slot, the requests that have been given a row and have not run yet.
        self.arrivals: dict[int, Opening] = {}
        #: False at first and whenever the cache has been flushed, as it is for new weights.
        self.statistics_are_current = False
        self._watch(requests)
        self._finalize_allocation_log(tokens)
        logger.info("kvpack: %s holds %d tokens, and exact rows for %d requests.", layout.name, tokens, slots - 1)

    def _watch(self, requests: Any) -> None:
        allocate, clear = requests.alloc, requests.clear

        def alloc(batch: Sequence[Any]) -> Any:
            new = [request for request in batch if not request.kv.holds_kv]  # the others go on with their next chunk
            if (rows := allocate(batch)) is not None:
                for request in new:
                    tokens = (*request.origin_input_ids[:SINK_TOKENS], *request.output_ids[:SINK_TOKENS])
                    opening = Opening(tokens[:SINK_TOKENS], (request.extra_key, request.cache_salt))
                    self.arrivals[request.kv.req_pool_idx] = opening
            return rows

        def flush() -> None:
            clear()
            self._sinks = KeptSinks(self._sinks.capacity)
            self.statistics_are_current = False

        requests.alloc, requests.clear = alloc, flush

    def load_sinks(self, slot: int, opening: Opening) -> bool:
        """False if they are not kept."""
        if (sinks := self._sinks.find(opening)) is not None:
            restore_sinks(sinks, self._exact, slot)
        return sinks is not None

    def keep_sinks(self, slot: int, opening: Opening) -> None:
        self._sinks.keep(opening, self._exact, slot)

    def get_kv_size_bytes(self) -> int:
        """With the room that the kept sinks will take."""
        pages = sum(side.nbytes for store in self.stores for side in store.pages)
        return pages + sum(rows.nbytes + rows[..., :SINK_TOKENS, :].nbytes for rows in self._exact)

    def get_kv_buffer(self, *_: Any, **__: Any) -> NoReturn:
        raise refusal("a feature that reads or writes the cache outside attention")

    get_key_buffer = get_value_buffer = set_kv_buffer = get_kv_buffer
