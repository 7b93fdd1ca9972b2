"""What kvpack's plugin adds to vLLM: the formats that vLLM has no name for, and how they are cut into its blocks."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from math import ceil, lcm

from kvpack.methods import CacheSpec, LayerFormat
from kvpack.methods.pages import PAGE_TOKENS, SINK_TOKENS
from kvpack.planning.capacity import Share, exact_bytes, page_bytes
from kvpack.planning.engines.base import Deployment, Launch, Unsupported
from kvpack.planning.model.layers import LayerGeometry, ModelGeometry

#: The key of vLLM's --additional-config that names a calibration file.
CALIBRATION_KEY = "kvpack_calibration"
#: The name under which vLLM knows the plugin's attention.
BACKEND = "CUSTOM"

PART_ALIGNMENT, STATE_ALIGNMENT = 128, 256  # bytes
#: A block of this many tokens keeps room for the sinks, which costs 6% in pack4. With smaller ones they get their own.
SINKS_INSIDE_FROM = 256
#: A request's rings should fit in this many blocks, because the scheduler visits each of them in every step.
RING_BLOCKS = 16
#: Blocks are cut to waste least for a request of this length. Each group costs some time in every step.
TYPICAL_TOKENS, GROUP_COST = 8192, 0.005

#: vLLM runs these features through code of each family's own, so only the families that have been run are accepted.
_FAMILIES = {
    "recurrent layers": ("qwen3_next", "qwen3_5", "nemotron_h"),
    "shared layers": ("gemma4",),
    "chunked layers": ("llama4",),
    "latent attention layers": ("deepseek_v2", "deepseek_v3", "kimi_k2"),
    "image tokens that attend in both directions": ("gemma3", "gemma4"),
}


def needs_plugin(stored: Sequence[LayerFormat]) -> bool:
    """A plain name of another family stays vLLM's own format, with its own backends."""
    combined = sum(entry.quantized for entry in stored) > 1 or any(
        entry.keys.name != entry.values.name for entry in stored
    )
    return combined or any(entry.keys.family == "pack" for entry in stored)


def pack_launch(deployment: Deployment, spec: CacheSpec) -> Launch:
    """No --attention-backend: the plugin selects its own."""
    if obstacle := next(_obstacles(deployment), None):
        raise Unsupported(f"kvpack's plugin cannot serve {spec.name} with {obstacle}")
    return plugin_launch(deployment, spec, BACKEND, "vLLM")


def plugin_launch(deployment: Deployment, spec: CacheSpec, backend: str, engine: str) -> Launch:
    """For any engine that runs kvpack's own kernels."""
    backends: dict[tuple[LayerGeometry, LayerFormat], str | None] = {}
    for layer, entry in deployment.stored(spec):
        if not (choice := deployment.kvpack_backend(layer, entry)).fused:
            raise Unsupported(choice.rejected[choice.passed_over[-1]])
        backends[layer, entry] = choice.backend.name
    on_cpu = deployment.rig.devices[0].vendor == "cpu"
    kernels = "C++ kernels" if on_cpu else "GPU kernels, which have never run on a GPU"
    note = f"The format comes from kvpack's plugin, which uses its {kernels}. Install kvpack beside every {engine}."
    name = spec.plan_file if spec.statistics and spec.plan_file else spec.name  # only the file has the statistics
    return Launch(backend, ["--kv-cache-dtype", name], needs=note, layer_backends=backends)


def apart_refusal(mix: str) -> str:
    return (
        f"Each machine would measure {mix} by itself, and their widths could differ. "
        "Run `kvpack tune` once, and give every machine its plan file."
    )


def _obstacles(deployment: Deployment) -> Iterator[str]:
    model = deployment.model
    features = _features(model)
    if model.sparse:
        yield "sparse attention"
    if not deployment.cached_layers:
        yield "a model that stores no keys and values"
    for feature in features:
        if not model.model_type.startswith(families := _FAMILIES.get(feature, ())):
            yield feature + (f" other than those of {', '.join(families)}" if families else "")
    if model.image_prefix and "shared layers" in features:
        yield "shared layers beside image tokens that attend in both directions"
    if deployment.directive.per_head_scales:
        yield "a checkpoint that has scales for each head"


def _features(model: ModelGeometry) -> list[str]:
    kinds = dict.fromkeys("latent attention" if layer.latent else layer.kind for layer in model.layers)
    features = [f"{kind} layers" for kind in kinds if kind not in ("full", "sliding", "none")]
    return features + ["image tokens that attend in both directions"] * model.image_prefix


def block_tokens(layers: Iterable[tuple[LayerGeometry, LayerFormat]], dtype: str, stages: int = 1) -> int:
    """The smallest block whose pages are as large as any one layer's ring, which must lie in one piece.

    Only the layers that reach furthest count, since a larger block would be padding in all of theirs.
    """
    rings, pages = [], Counter[int | None]()
    for layer, entry in layers:
        rings.append(exact_bytes(layer, entry, dtype))
        pages[layer.window] += page_bytes(layer, entry)
    furthest = pages[None] or pages[max(filter(None, pages))]
    needed = max(max(rings) * stages, sum(rings) / RING_BLOCKS)
    return PAGE_TOKENS * next((count for count in (1, 2) if count * furthest >= needed), 4)


def part_bytes(size: int, tokens: int) -> int:
    """What so many bytes take of a block, among whose pages they are split evenly."""
    return _round_up(size, tokens // PAGE_TOKENS * PART_ALIGNMENT)


def pool_bytes(share: Share, dtype: str, context: int, batch: int, in_flight: int = 2 * 8192) -> int:
    """The least memory in which vLLM counts room for `batch` requests of `context` tokens, with prefix caching.

    A window's blocks are freed late, by the `in_flight` tokens of the batches that are under way.
    """
    layers = [kind for kind, count in share.layers.items() for _ in range(count)]
    tokens, state = block_tokens(layers, dtype), share.state_bytes // max(share.state_layers, 1)
    if state:  # vLLM makes one layer's block, as it would be in 16 bits, at least as large as a state
        first = layers[0][0]
        tokens *= ceil(state / (2 * tokens * first.kv_heads * (first.key_dim + first.value_dim)))
    kinds: defaultdict[int | str | None, dict[str, int]] = defaultdict(dict)  # pages are known by their window
    for index, (layer, stored) in enumerate(layers):
        kinds[layer.window][f"pages {index}"] = part_bytes(page_bytes(layer, stored) * tokens // PAGE_TOKENS, tokens)
    for index, (layer, stored) in enumerate(layers):
        if ring := exact_bytes(layer, stored, dtype):
            kinds["ring"][f"ring {index}"] = part_bytes(ring, tokens)
            sinks = part_bytes(exact_bytes(layer, stored, dtype, SINK_TOKENS), tokens)
            kinds[layer.window if tokens >= SINKS_INSIDE_FROM else "sinks"][f"sinks {index}"] = sinks
    for index in range(share.state_layers):
        kinds["state"][f"state {index}"] = _round_up(state, STATE_ALIGNMENT)

    def blocks(kind: int | str | None, length: int, late: int = 0) -> int:
        if isinstance(kind, str):
            return 3 if kind == "state" else 1  # the last state, the next, and a checkpoint of the prompt
        reach = min(length, context) if kind is None else min(length, context, kind + late)
        return ceil(reach / tokens) + bool(kind and late)

    split = dict(zip(kinds, cheapest_split([(kinds[kind], partial(blocks, kind)) for kind in kinds]), strict=True))
    widest = max(sum(kinds[kind][name] for name in names) for kind in kinds for names in split[kind])
    block = _round_up(widest, lcm(tokens // PAGE_TOKENS * PART_ALIGNMENT, STATE_ALIGNMENT if state else 1))
    each = sum(len(groups) * blocks(kind, context, in_flight - 1) for kind, groups in split.items())
    return block * (1 + batch * each)  # vLLM hands block 0 to no request


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def cheapest_split(kinds: Sequence[tuple[Mapping[str, int], Callable[[int], int]]]) -> list[list[list[str]]]:
    """Cuts each kind of layer into groups. Every block is as large as the largest group, so they should be alike.

    A kind is its layers' bytes in a block, and the blocks that each of its groups takes for so many tokens.
    """
    splits = [_splits(tuple(sizes.items())) for sizes, _ in kinds]
    blocks = [held(TYPICAL_TOKENS) for _, held in kinds]
    least = max(options[-1][0] for options in splits)
    choices = []
    for limit in sorted({width for options in splits for width, _ in options if width >= least}):
        chosen = [next(groups for width, groups in options if width <= limit) for options in splits]
        size = limit * sum(len(groups) * count for groups, count in zip(chosen, blocks, strict=True))
        choices.append((size * (1 + GROUP_COST * sum(map(len, chosen))), chosen))
    return min(choices)[1]


@lru_cache(64)  # a plan asks for many lengths
def _splits(sizes: tuple[tuple[str, int], ...]) -> list[tuple[int, list[list[str]]]]:
    """For each number of groups, the largest one's bytes and the groups.

    Neighbours go to different ones, so pipeline stages share each.
    """
    splits = []
    for count in range(1, len(sizes) + 1):
        groups, widths = [list[str]() for _ in range(count)], [(0, index) for index in range(count)]
        for name, size in sizes:
            width, narrowest = widths[0]
            groups[narrowest].append(name)
            heapq.heapreplace(widths, (width + size, narrowest))
        splits.append((max(widths)[0], groups))
    return splits
