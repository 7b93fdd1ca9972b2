"""vLLM: its names for the formats, what it demands of a checkpoint, and the flags that hold it to a plan."""

import sys
from collections import defaultdict
from importlib.util import find_spec

from kvpack.methods import CacheSpec, LayerFormat
from kvpack.methods.pages import PAGE_TOKENS, pages_for
from kvpack.planning.capacity import Share
from kvpack.planning.engines.backend_rules import FP8
from kvpack.planning.engines.base import Deployment, Launch, Unsupported, stated
from kvpack.planning.engines.server import RUNTIME_BYTES, Server, own_page_bytes
from kvpack.planning.engines.vllm_backends import BACKENDS
from kvpack.planning.engines.vllm_pack import needs_plugin, pack_launch, pool_bytes
from kvpack.planning.hardware.devices import Device
from kvpack.planning.hardware.rig import PARALLEL_FLAGS

SPELLINGS = {
    **{name: name for name in ("float16", "bfloat16", *FP8, "nvfp4")},
    "int8": "int8_per_token_head",
    "float32": "auto",
}
#: With prefix caching, a request holds its running state, the one before it, and a checkpoint inside its prompt.
_STATES_PER_REQUEST = 3
_WHEEL_ARCHITECTURES = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1150", "gfx1151", "gfx1200", "gfx1201")


class Vllm(Server):
    name, title, version = "vllm", "vLLM", "0.36.0"
    spellings = SPELLINGS
    size_flags = (*PARALLEL_FLAGS, "--max-model-len", "--max-num-seqs")
    shorter_context_flags = ("--max-model-len", "auto")
    no_float16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")
    narrows_state_of = ("qwen3_next", "qwen3_5", "mamba", "jamba", "bamba", "falcon_h1", "granitemoehybrid")
    wheel_architectures = _WHEEL_ARCHITECTURES
    build_for_volta = "from source with a CUDA older than 12.8"
    last_resort, without_soft_cap = "FLEX_ATTENTION", ("ROCM_ATTN",)

    def command(self, deployment: Deployment, model: str, args: list[str]) -> list[str]:
        rig = deployment.rig
        cards = None if rig.takes_first_devices else ",".join(map(str, rig.ordinals))
        memory = "--gpu-memory-utilization", deployment.memory_share
        return ["vllm", "serve", model, *args, *stated(("--device-ids", cards), memory)]

    def missing_libraries(self) -> set[str]:
        return {"flashinfer"} if _installed("vllm") and not _installed("flashinfer") else set()

    def card_room(self, deployment: Deployment, card: Device) -> int:
        """vLLM measures its activations and graphs at start-up. They grow with its batch, and that with the card."""
        activations = min(card.addressable // 20, 4 * 2**30)
        return int((deployment.memory_share or 0.92) * card.addressable) - RUNTIME_BYTES - activations

    def budget_flags(self, budget: int, tokens: int | None) -> list[str]:
        return ["--kv-cache-memory-bytes", str(budget)]

    def cache_bytes(self, deployment: Deployment, share: Share, context: int, batch: int) -> int:
        """Layers that reach equally far are cut into equal groups, and a block holds a page of each in a group."""
        in_flight = _in_flight(deployment)
        if needs_plugin([stored for _, stored in share.layers]):
            return pool_bytes(share, deployment.model_dtype, context, batch, in_flight)
        pages: dict[int | None, list[int]] = defaultdict(list)
        for (layer, stored), count in share.layers.items():
            pages[layer.window] += [own_page_bytes(deployment, layer, stored)] * count
        index = pages_for(context) * PAGE_TOKENS * share.index_bytes

        def blocks(window: int | None, tokens: int) -> int:
            return -(-context // tokens) if window is None else -(-min(window - 1 + in_flight, context) // tokens) + 1

        unit = 2 if deployment.rig.vendor == "cpu" else 1  # pages in a block
        if len(pages) == 1 and not share.state_bytes:
            ((window, sizes),) = pages.items()
            return (batch * blocks(window, unit * PAGE_TOKENS) + 1) * unit * sum(sizes) + batch * index
        # A block grows until it holds a layer's state, and a narrower layer fills it with more tokens.
        state = share.state_bytes // max(share.state_layers, 1)
        widest = unit * max((max(sizes) for sizes in pages.values()), default=state)
        block = widest * max(-(-state // max(widest, 1)), 1)
        counts = [count for count in (*map(len, pages.values()), share.state_layers) if count] or [1]
        group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
        held = -(-share.state_layers // group) * _STATES_PER_REQUEST
        for window, sizes in pages.items():
            times = block // max(sizes) if block % max(sizes) == 0 else block * unit // widest
            held += -(-len(sizes) // group) * blocks(window, times * PAGE_TOKENS)
        return (batch * held + 1) * group * block + batch * index  # one block is never handed out

    def reported_tokens(self, deployment: Deployment, share: Share, budget: int, context: int) -> int | None:
        """How many times a request of the longest context fits, times that context."""
        one, two = (self.cache_bytes(deployment, share, context, batch) for batch in (1, 2))
        return int(((budget - one) / (two - one) + 1) * context) if two > one else None

    def plugin_launch(self, deployment: Deployment, spec: CacheSpec) -> Launch:
        return pack_launch(deployment, spec)

    def own_launch(self, deployment: Deployment, spec: CacheSpec, formats: list[LayerFormat]) -> Launch:
        name, *others = [entry.name for entry in formats if entry.quantized] or [deployment.model_dtype]
        if others:
            raise Unsupported("vLLM takes one quantized format, and can only leave some layers in the model's dtype")
        directive, model, cards = deployment.directive, deployment.model, deployment.rig.kinds
        if name == "fp8_e5m2" and directive.producer and (directive.producer != "compressed-tensors" or directive.name):
            raise Unsupported(f"vLLM refuses it, because {directive.producer}'s scales are for fp8_e4m3")
        if name == "float32" and directive.name:
            raise Unsupported("vLLM has no name for float32, and with 'auto' it would follow the checkpoint")
        # Never "auto" where a name exists: vLLM's layers would go back to a compressed-tensors checkpoint's FP8.
        # FlashMLA's sparse backend knows FP8 by its short name alone.
        args = ["--kv-cache-dtype", "fp8" if name == "fp8_e4m3" and model.sparse else SPELLINGS[name]]
        if len(formats) > 1:
            skipped = [str(index) for index, _ in deployment.cached_layers if not spec.for_layer(index).quantized]
            args += ["--kv-cache-dtype-skip-layers", *skipped]
        launch = BACKENDS.choose(deployment, spec)
        launch.args = args + launch.args
        if launch.backend.startswith("TRITON") and all(card.sm >= 80 for card in cards):
            launch.warnings.append(f"{launch.backend} is vLLM's fallback, and may be slower than its tuned kernels.")
        if model.sparse and model.latent and (old := [card for card in cards if 0 < card.sm < 90]):
            launch.obstacle = f"vLLM has no backend for sparse latent attention on {old[0]}"
        # That backend quantizes queries wherever a card has FP8 arithmetic, and then asserts that the cache is e4m3.
        asserts = any(not card.architecture.startswith(("gfx90a", "gfx11")) for card in cards)
        if launch.backend == "TRITON_ATTN" and name == "fp8_e5m2" and asserts:
            launch.obstacle = "vLLM accepts fp8_e5m2 on TRITON_ATTN, but by its source the first step fails"
            launch.warnings.append(f"{launch.obstacle}.")
        return launch

    def launch_for(self, deployment: Deployment, spec: CacheSpec) -> Launch:
        directive = deployment.directive
        readable = directive.spec is not None and directive.name == "fp8_e4m3"
        if directive.producer in ("compressed-tensors", "quark") and directive.name and not readable:
            raise Unsupported(
                f"whatever the cache stores, vLLM loads a {directive.producer} checkpoint only if its cache scheme is "
                f"symmetric FP8 with static scales, and this one's is {directive.name}; remove it from config.json"
            )
        if deployment.model_dtype == "float16" and deployment.checkpoint.config.word("model_type") in self.no_float16:
            raise Unsupported("this model can overflow in float16, so vLLM forbids that; pass --dtype float32")
        launch = super().launch_for(deployment, spec)
        if deployment.rig.vendor == "cpu":
            launch.warnings.append("vLLM's published wheel on PyPI is for CUDA: a CPU needs its CPU build.")
        return launch


def _installed(module: str) -> bool:
    """A bare folder of that name has no origin."""
    return bool(sys.modules[module] if module in sys.modules else (spec := find_spec(module)) and spec.origin)


def _in_flight(deployment: Deployment) -> int:
    """The tokens that a sliding layer may hold beyond its window: vLLM's default batch, for each step under way."""
    rig = deployment.rig
    device, gib = rig.devices[0], (rig.devices[0].memory or 2**40) / 2**30
    if device.vendor == "cpu":
        return 2048 * len(rig.devices) * (rig.pipeline + 1)
    return (16384 if gib >= 160 else 8192 if gib >= 70 and "A100" not in device.name else 2048) * (rig.pipeline + 1)
