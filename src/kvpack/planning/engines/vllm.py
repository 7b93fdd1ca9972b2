"""vLLM: its names for the formats, what it demands of a checkpoint, and the flags that hold it to a plan."""

import sys
from collections import Counter, defaultdict
from importlib.util import find_spec

from kvpack.methods import CacheSpec, LayerFormat
from kvpack.methods.pages import PAGE_TOKENS, pages_for
from kvpack.planning.capacity import Share
from kvpack.planning.engines import base
from kvpack.planning.engines.base import RUNTIME_BYTES, Deployment, Engine, Launch, LayerCase, Unsupported
from kvpack.planning.engines.vllm_backends import FP8, RULES, candidates
from kvpack.planning.engines.vllm_pack import BACKEND, needs_plugin, pack_launch, pool_bytes
from kvpack.planning.hardware.devices import Device
from kvpack.planning.model.checkpoint import Checkpoint
from kvpack.planning.model.layers import LayerGeometry

SPELLINGS = {
    **{name: name for name in ("float16", "bfloat16", *FP8, "nvfp4")},
    "int8": "int8_per_token_head",
    "float32": "auto",
}
_PARALLEL_FLAGS = ("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size")
#: With prefix caching, a request holds its running state, the one before it, and a checkpoint inside its prompt.
_STATES_PER_REQUEST = 3
_NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")
_WHEEL_ARCHITECTURES = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1150", "gfx1151", "gfx1200", "gfx1201")


def _installed(module: str, *distributions: str) -> bool:
    if module in sys.modules:
        return sys.modules[module] is not None
    if (spec := find_spec(module)) and spec.origin:  # a bare folder of that name has no origin
        return True
    from importlib import metadata

    return any(any(True for _ in metadata.distributions(name=name)) for name in distributions)


class Vllm(Engine):
    name, title, version = "vllm", "vLLM", "0.36.0"
    shorter_context_flags = ("--max-model-len", "auto")
    share_flag = "--gpu-memory-utilization"
    narrows_state_of = ("qwen3_next", "qwen3_5", "mamba", "jamba", "bamba", "falcon_h1", "granitemoehybrid")

    def command(self, model: str, args: list[str]) -> list[str]:
        return ["vllm", "serve", model, *args]

    def missing_libraries(self) -> set[str]:
        lacks_it = _installed("vllm", "vllm") and not _installed("flashinfer", "flashinfer-python")
        return {"flashinfer"} if lacks_it else set()

    def refuses_float16(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.config.word("model_type") in _NO_FLOAT16

    def command_flags(self, deployment: Deployment, launch: Launch) -> list[str]:
        rig = deployment.rig
        return launch.args + ([] if rig.takes_first_devices else ["--device-ids", ",".join(map(str, rig.ordinals))])

    def room(self, deployment: Deployment, device: Device) -> int:
        """vLLM measures its activations and graphs at start-up. They grow with its batch, and that with the card."""
        if device.vendor == "cpu":
            return super().room(deployment, device) - (0 if deployment.memory_given else 2 * RUNTIME_BYTES)
        activations = min(device.addressable // 20, 4 * 2**30)
        return int((deployment.memory_share or 0.92) * device.addressable) - RUNTIME_BYTES - activations

    def budget_flags(self, budget: int, tokens: int | None) -> list[str]:
        return ["--kv-cache-memory-bytes", str(budget)]

    def cache_bytes(self, deployment: Deployment, share: Share, context: int, batch: int) -> int:
        """Layers that reach equally far are cut into equal groups, and a block holds a page of each in a group."""
        in_flight = _in_flight(deployment)
        if needs_plugin([stored for _, stored in share.layers]):
            return pool_bytes(share, deployment.model_dtype, context, batch, in_flight)
        pages: dict[int | None, list[int]] = defaultdict(list)
        for (layer, stored), count in share.layers.items():
            pages[layer.window] += [self.page_bytes(deployment, layer, stored)] * count
        index = pages_for(context) * PAGE_TOKENS * share.indexed_layers * self.index_bytes(deployment)

        def blocks(window: int | None, tokens: int) -> int:
            return -(-context // tokens) if window is None else -(-min(window - 1 + in_flight, context) // tokens) + 1

        unit = 2 if deployment.rig.devices[0].vendor == "cpu" else 1  # pages in a block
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

    def launch_for(self, deployment: Deployment, spec: CacheSpec) -> Launch:
        vendor = base.single_vendor(self, deployment.rig)
        stored = list(dict.fromkeys(entry for _, entry in deployment.stored(spec))) or [spec.default]
        # A checkpoint never switches the plugin on.
        plugin = needs_plugin(stored) and spec != deployment.directive.spec
        base.check_formats(
            self, deployment, [LayerFormat.parse(deployment.model_dtype)] if plugin else stored, SPELLINGS
        )
        quantized = [entry.name for entry in stored if entry.quantized]
        if len(quantized) > 1 and not plugin:
            raise Unsupported("vLLM takes one quantized format, and can only leave some layers in the model's dtype")
        name = BACKEND if plugin else quantized[0] if quantized else deployment.model_dtype
        _check_checkpoint(deployment, name)
        if old := next((device for device in deployment.rig.kinds if (device.capability or (7, 0)) < (7, 0)), None):
            raise Unsupported(f"vLLM needs sm_70 or newer, not {old}")

        if deployment.model_dtype == "float16" and self.refuses_float16(deployment.checkpoint):
            raise Unsupported("this model can overflow in float16, so vLLM forbids that; pass --dtype float32")

        cases = base.cases_of(deployment, spec)
        if plugin:
            base.check_attention(deployment)
            launch = pack_launch(deployment, spec)
        else:
            # Never "auto" where a name exists: vLLM's layers would go back to a compressed-tensors checkpoint's FP8.
            # FlashMLA's sparse backend knows FP8 by its short name alone.
            spelling = "fp8" if name == "fp8_e4m3" and deployment.model.sparse else SPELLINGS[name]
            launch = Launch("auto", ["--kv-cache-dtype", spelling])
            if quantized and len(stored) > 1:
                skipped = [str(index) for index, _ in deployment.cached_layers if not spec.for_layer(index).quantized]
                launch.args += ["--kv-cache-dtype-skip-layers", *skipped]
            _choose_backend(deployment, spec, vendor, launch)
        launch.args += base.common_args(deployment, _PARALLEL_FLAGS, ("--max-model-len", "--max-num-seqs"))
        _add_cautions(deployment, cases, name, launch)
        return launch


def _in_flight(deployment: Deployment) -> int:
    """The tokens that a sliding layer may hold beyond its window: vLLM's default batch, for each step under way."""
    rig = deployment.rig
    device, gib = rig.devices[0], (rig.devices[0].memory or 2**40) / 2**30
    if device.vendor == "cpu":
        return 2048 * len(rig.devices) * (rig.pipeline + 1)
    return (16384 if gib >= 160 else 8192 if gib >= 70 and "A100" not in device.name else 2048) * (rig.pipeline + 1)


def _choose_backend(deployment: Deployment, spec: CacheSpec, vendor: str, launch: Launch) -> None:
    """vLLM picks a backend for each layer, by its first device. One is pinned only where that pick would fail."""
    cases = base.cases_of(deployment, spec)
    if deployment.model.sparse or deployment.model.unread:
        base.first_backend(candidates(vendor, cases), cases)  # what no dense backend reads, no sparse one does
        launch.warnings.append("vLLM picks its own backend for this attention, and its limits are not checked.")
        if old := next(
            (case for case in cases if deployment.model.sparse and case.layer.latent and 0 < case.sm < 90), None
        ):
            launch.obstacle = f"vLLM has no backend for sparse latent attention on {old.device}"
        return
    first = deployment.rig.devices[0].architecture
    picks: dict[tuple[LayerGeometry, LayerFormat], str | None] = {}
    for layer, stored in deployment.stored(spec):
        own = [
            case for case in cases if (case.layer, case.format) == (layer, stored.name if stored.quantized else None)
        ]
        seen = [case for case in own if case.device.architecture == first]
        order = _forced_backend(seen[0]) or [name for name, _ in candidates(vendor, seen)]
        pick = next((name for name in order if RULES[name](seen[0]) is None), None)
        picks[layer, stored] = pick if pick and not any(map(RULES[pick], own)) else None
    if not cases or None in picks.values():
        launch.backend, launch.rejected = base.first_backend(candidates(vendor, cases), cases)
        launch.args += ["--attention-backend", launch.backend] if cases else []
        return
    used = Counter(str(picks[layer, spec.for_layer(index)]) for index, layer in deployment.cached_layers)
    verdicts = {name: next(filter(None, map(rule, cases)), None) for name, rule in candidates(vendor, cases)}
    launch.backend = max(used, key=lambda name: (used[name], verdicts.get(name) is None))
    launch.layer_backends = picks
    outranked = f"it ranks below {launch.backend}"
    launch.rejected = {name: why or outranked for name, why in verdicts.items() if name not in used}


def _forced_backend(case: LayerCase) -> list[str]:
    """Gemma 4's heads have two sizes, and without FlashAttention 4 vLLM sets one backend for it, fit or not."""
    is_gemma4 = case.deployment.model.model_type.startswith("gemma4")
    if not is_gemma4 or case.device.vendor == "cpu" or case.sm // 10 in (9, 10):
        return []
    return ["FLASHINFER" if case.format == "nvfp4" else "TRITON_ATTN"]


def _check_checkpoint(deployment: Deployment, name: str) -> None:
    directive = deployment.directive
    readable = directive.spec is not None and directive.name == "fp8_e4m3"
    if directive.producer in ("compressed-tensors", "quark") and directive.name and not readable:
        raise Unsupported(
            f"whatever the cache stores, vLLM loads a {directive.producer} checkpoint only if its cache scheme is "
            f"symmetric FP8 with static scales, and this one's is {directive.name}; remove the scheme from config.json"
        )
    loads_scales = directive.producer is not None and (directive.producer != "compressed-tensors" or directive.name)
    if name == "fp8_e5m2" and loads_scales:
        raise Unsupported(f"vLLM refuses fp8_e5m2 for a {directive.producer} checkpoint, whose scales are for fp8_e4m3")
    if name == "float32" and directive.name:
        raise Unsupported("vLLM has no name for float32, and with 'auto' it would follow the checkpoint's directive")


def _add_cautions(deployment: Deployment, cases: list[LayerCase], name: str, launch: Launch) -> None:
    for device in deployment.rig.kinds:
        if (device.capability or (7, 5)) < (7, 5) or (
            device.vendor == "amd" and device.architecture not in _WHEEL_ARCHITECTURES
        ):
            launch.warnings.append(
                f"vLLM's published wheel has no kernels for {device}: build it from source"
                + (" with a CUDA older than 12.8." if device.capability else ".")
            )
        if device.before_ampere and launch.backend.startswith("TRITON"):
            launch.warnings.append(f"{launch.backend} is slow on {device}, where Triton uses no tensor cores.")
        if name in FP8 and (8, 0) <= (device.capability or (0, 0)) < (8, 9):
            launch.notes.append(f"{device} has no FP8 arithmetic, so the kernel converts the cache as it reads it.")
        if name == "fp8_e4m3" and device.architecture == "gfx942":
            launch.notes.append("On gfx942 vLLM stores the e4m3fnuz variant of FP8, and doubles the loaded scales.")
    if deployment.model.image_prefix and launch.backend == "FLASHINFER":
        launch.notes.append("FLASHINFER is judged for text. For images vLLM may pair it with another backend.")
    if launch.backend == "ROCM_ATTN" and deployment.model.soft_cap:
        launch.warnings.append(
            "ROCM_ATTN leaves out this model's cap on attention scores. --attention-backend TRITON_ATTN applies it."
        )
    if deployment.rig.devices[0].vendor == "amd" and launch.backend != BACKEND:
        launch.notes.append("With VLLM_ROCM_USE_AITER=1, vLLM may prefer one of AITER's backends.")
    if launch.backend == "FLEX_ATTENTION":
        launch.warnings.append("FLEX_ATTENTION is vLLM's last resort, and is slow.")
    elif launch.backend.startswith("TRITON") and all(case.sm >= 80 for case in cases):
        launch.warnings.append(
            f"{launch.backend} is vLLM's general fallback, and may be slower than its tuned kernels."
        )
    # That backend quantizes queries wherever a card has FP8 arithmetic, and then asserts that the cache is e4m3.
    asserts = any(not device.architecture.startswith(("gfx90a", "gfx11")) for device in deployment.rig.kinds)
    if launch.backend == "TRITON_ATTN" and name == "fp8_e5m2" and asserts:
        launch.obstacle = "vLLM accepts fp8_e5m2 on TRITON_ATTN, but by its source the first step fails"
        launch.warnings.append(f"{launch.obstacle}.")
    if deployment.rig.devices[0].vendor == "cpu":
        launch.warnings.append("vLLM's published wheel on PyPI is for CUDA: a CPU needs its CPU build.")
