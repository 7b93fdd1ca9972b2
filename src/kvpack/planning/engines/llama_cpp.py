"""llama.cpp on a CPU: its own cache types, and every other format on kvpack's ggml backend."""

import os

from kvpack.methods import CacheSpec, KVCacheQuantMethodBase, LayerFormat, get_kv_cache_quant_method
from kvpack.methods.pages import EXACT_ROWS, PAGE_TOKENS, RING_TOKENS
from kvpack.methods.plan_file import read_plan_file
from kvpack.methods.spellings import normalized
from kvpack.planning.capacity import Share, exact_bytes, page_bytes, statistics_bytes
from kvpack.planning.engines.base import Deployment, Engine, Launch, Unsupported, first_failure, stated
from kvpack.planning.model.layers import LayerGeometry

#: The backend of a plan that keeps llama.cpp's own cache.
OWN_CACHE = "llama.cpp"
#: What --cache-type-k and --cache-type-v call the formats that it has.
SPELLINGS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "q8_0": "q8_0", "q4_0": "q4_0"}
_CELL_MULTIPLE, _MICRO_BATCH = 256, 512
#: The backend also keeps a copy of each sequence's first rows.
_EXACT_ROWS = EXACT_ROWS + RING_TOKENS


class GgmlBlocks(KVCacheQuantMethodBase):
    """Blocks of 32 integers with a 16-bit scale. Only llama.cpp stores them, so they have a size and no codec."""

    description = "llama.cpp's own integers, in blocks of 32"
    exact_rows = False
    head_dim_multiple, max_head_dim = 32, 2**16

    def __init__(self, bits: int) -> None:
        self.name, self.bits = f"q{bits}_0", bits + 0.5


BLOCK_TYPES = {method.name: method for method in (GgmlBlocks(8), GgmlBlocks(4))}


def cache_types(spec: CacheSpec) -> tuple[str, str] | None:
    """llama.cpp's names for the keys' and the values' types, or None if the cache is kvpack's."""
    keys, values = (SPELLINGS.get(method.name) for method in (spec.default.keys, spec.default.values))
    return (keys, values) if keys and values and not spec.exceptions else None


class LlamaCpp(Engine):
    name = title = "llama.cpp"
    version = "f5e6915c2"
    reads_gguf = True
    own_methods = tuple(BLOCK_TYPES.values())

    def command(self, deployment: Deployment, model: str, args: list[str]) -> list[str]:
        return ["kvpack", "serve", model, *args]

    def parse(self, kv_cache_dtype: object) -> CacheSpec:
        text, shapes, path = str(kv_cache_dtype), None, None
        if text.endswith(".json") and os.path.isfile(text):  # what `kvpack plan --json` printed may name them too
            path, (text, shapes, _) = text, read_plan_file(text)
        if len(sides := [normalized(side) for side in text.split("/")]) > 2 or not BLOCK_TYPES.keys() & sides:
            return CacheSpec.parse(kv_cache_dtype)
        methods = [BLOCK_TYPES.get(side) or get_kv_cache_quant_method(side) for side in sides]
        return CacheSpec(LayerFormat(methods[0], methods[-1]), plan_file=path, shapes=shapes)

    def launch_for(self, deployment: Deployment, spec: CacheSpec) -> Launch:
        model, types = deployment.model, cache_types(spec)
        if len(deployment.rig.devices) > 1 or not deployment.rig.on_cpu:
            raise Unsupported("kvpack runs llama.cpp on one CPU; pass --devices cpu")
        if spec.name != "float16" and (model.position_bias or model.model_type == "grok"):
            raise Unsupported("this model's attention has a position bias such as ALiBi, or no flash attention")
        flags = ("--kv-cache-dtype", spec.name), ("--context", deployment.context), ("--batch", deployment.batch)
        launch = Launch(OWN_CACHE if types else "cpu", stated(*flags))
        for layer, stored in deployment.stored(spec):
            blocks = stored.keys.name in BLOCK_TYPES or stored.values.name in BLOCK_TYPES
            choice = deployment.kvpack_backend(layer, stored)
            unfit = stored.why_not(layer.key_dim, layer.value_dim or layer.key_dim) if blocks else []
            if reason := first_failure(
                (blocks and not types, f"llama.cpp's own types pair only with each other: {', '.join(SPELLINGS)}"),
                (unfit, "; ".join(unfit)),
                (types and layer.latent and types[0] != types[1], "it keeps a latent (MLA) in one type"),
                (not types and model.sparse, "kvpack's backend does not run sparse attention"),
                (not types and not choice.fused, choice.rejected.get("cpu", "")),
            ):
                raise Unsupported(reason)
        if not types:
            launch.needs = "The format runs on kvpack's backend for llama.cpp, which `kvpack install llama.cpp` builds."
        return launch

    def cache_bytes(self, deployment: Deployment, share: Share, context: int, batch: int) -> int:
        """All sequences share one pool of cells, and the sliding layers a second, smaller one."""
        cells = _padded(context * batch)
        total = batch * share.state_bytes + cells * share.index_bytes
        for (layer, stored), count in share.layers.items():
            held = cells if layer.window is None else _padded(min(cells, layer.window * batch + _MICRO_BATCH))
            total += count * layer_bytes(layer, stored, held, batch)
        return total


def layer_bytes(layer: LayerGeometry, stored: LayerFormat, cells: int, sequences: int) -> int:
    beside = exact_bytes(layer, stored, "float16", _EXACT_ROWS) + statistics_bytes(layer, stored)
    return cells // PAGE_TOKENS * page_bytes(layer, stored) + sequences * beside


def _padded(cells: int) -> int:
    return cells + -cells % _CELL_MULTIPLE
