"""SGLang: its names for the formats, and the flags for a plan. Its GPU rules were read in its source, never run."""

import os
from collections import Counter
from dataclasses import replace

from kvpack.methods import CacheSpec, LayerFormat
from kvpack.methods.pages import PAGE_TOKENS, pages_for
from kvpack.planning.capacity import Share, page_bytes
from kvpack.planning.engines import base
from kvpack.planning.engines.base import RUNTIME_BYTES, Deployment, Engine, Launch, LayerCase, Unsupported
from kvpack.planning.engines.sglang_backends import FP4, candidates, default_backend
from kvpack.planning.engines.sglang_pack import ALWAYS_DROP, SWITCH, divide, pack_launch, pool_bytes
from kvpack.planning.engines.vllm_backends import AITER_ARCHITECTURES, FP8
from kvpack.planning.engines.vllm_pack import needs_plugin
from kvpack.planning.hardware.devices import Device
from kvpack.planning.hardware.rig import Rig
from kvpack.planning.model.layers import LayerGeometry
from kvpack.planning.model.section import as_number

SPELLINGS = {
    **{name: name for name in (*FP8, *FP4)},
    "bfloat16": "bf16",
    "float16": "auto",
    "float32": "auto",
}
_PARALLEL_FLAGS = ("--tp-size", "--pp-size", "--dp-size")
#: By default, recurrent states get this share of the cache's memory, and a running request five of them.
_STATE_SHARE, _STATES_PER_REQUEST = 0.9 / 1.9, 5


class Sglang(Engine):
    name, title, version = "sglang", "SGLang", "1.0.1"
    share_flag = "--mem-fraction-static"
    measures = False  # it pins a transformers that is too old

    def command(self, model: str, args: list[str]) -> list[str]:
        return ["python", "-m", "sglang.launch_server", "--model-path", model, *args]

    def device_variables(self, rig: Rig) -> dict[str, str]:
        if rig.takes_first_devices:
            return {}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
        names = [visible[number] if number < len(visible) else str(number) for number in rig.ordinals]
        return {"CUDA_VISIBLE_DEVICES": ",".join(names)}

    def why_not_directive(self, deployment: Deployment) -> str | None:
        return "SGLang does not load scales for each head" if deployment.directive.per_head_scales else None

    def room(self, deployment: Deployment, device: Device) -> int:
        if device.vendor == "cpu":
            return super().room(deployment, device) - (0 if deployment.memory_given else 2 * RUNTIME_BYTES)
        return int(
            (deployment.memory_share or _static_share(deployment, device)) * (device.addressable - RUNTIME_BYTES / 2)
        )

    def budget_flags(self, budget: int, tokens: int | None) -> list[str]:
        return ["--max-total-tokens", str(pages_for(tokens) * PAGE_TOKENS)] if tokens else []

    def cache_bytes(self, deployment: Deployment, share: Share, context: int, batch: int) -> int:
        """Its pools split the memory in fixed shares, so the one that runs out first decides."""
        padding = sum(n * (self.page_bytes(deployment, *kind) - page_bytes(*kind)) for kind, n in share.layers.items())
        beside = (padding + PAGE_TOKENS * share.indexed_layers * self.index_bytes(deployment)) * pages_for(context)
        pages = pool_bytes(_as_pooled(deployment, share), deployment.model_dtype, context, batch) + batch * beside
        if not share.state_bytes:
            return pages
        return int(
            max(pages / (1 - _STATE_SHARE), (_STATES_PER_REQUEST * batch + 1) * share.state_bytes / _STATE_SHARE)
        )

    def holds(self, deployment: Deployment, share: Share, budget: int, context: int, batch: int) -> bool:
        """Without a batch in its command, the plugin sets exact rows aside for a number of requests of its own."""
        if not super().holds(deployment, share, budget, context, batch):
            return False
        if deployment.batch or not _is_packed(share):
            return True
        left = int(budget * (1 - _STATE_SHARE * bool(share.state_bytes)))
        try:
            pools = divide(_as_pooled(deployment, share), deployment.model_dtype, left)
        except ValueError:
            return False
        return batch <= pools.requests and batch * pages_for(context) * PAGE_TOKENS <= pools.tokens

    def launch_for(self, deployment: Deployment, spec: CacheSpec) -> Launch:
        vendor = base.single_vendor(self, deployment.rig)
        stored = list(dict.fromkeys(entry for _, entry in deployment.stored(spec))) or [spec.default]
        # A checkpoint never switches the plugin on.
        plugin = needs_plugin(stored) and spec != deployment.directive.spec
        stored = [LayerFormat.parse(deployment.model_dtype)] if plugin else stored
        base.check_formats(self, deployment, stored, SPELLINGS)
        if len(stored) > 1:
            raise Unsupported("SGLang stores every layer in one format")
        name = stored[0].name
        _check_format(deployment, name)

        if plugin:
            base.check_attention(deployment)
        launch = pack_launch(deployment, spec) if plugin else _own_launch(deployment, spec, vendor, name)
        if vendor == "cpu":
            launch.args += ["--device", "cpu"]
            launch.environment["SGLANG_USE_CPU_ENGINE"] = "1"
        launch.args += base.common_args(deployment, _PARALLEL_FLAGS, ("--context-length", "--max-running-requests"))
        _add_cautions(deployment, name, launch)
        return launch


def _static_share(deployment: Deployment, device: Device) -> float:
    """Its default --mem-fraction-static, which leaves room for a chunk's activations, for graphs and for images."""
    rig, mib = deployment.rig, device.addressable / 2**20
    chunk = 2048 if mib < 20 * 1024 else 4096 if mib < 60 * 1024 else 8192 if mib < 160 * 1024 else 16384
    graphs = 2 * (deployment.batch or 512) + (1536 if any(layer.latent for layer in deployment.model.layers) else 600)
    reserved = 512 + 1.5 * chunk + 128 * rig.tensor * rig.pipeline + graphs
    tower = deployment.checkpoint.config.child("vision_config")
    size = as_number(tower.get("num_hidden_layers"), 24) / 24 * (as_number(tower.get("hidden_size"), 1024) / 1024) ** 2
    images = 0.95 * max(0.8, min(1.05, 1.1 - size / 10)) if tower.values else 1
    aiter = 0.85 if device.architecture in AITER_ARCHITECTURES else 1
    return max(1 - reserved / max(mib, 1), 0) * images * aiter


def _is_packed(share: Share) -> bool:
    return needs_plugin([stored for _, stored in share.layers])


def _as_pooled(deployment: Deployment, share: Share) -> Share:
    """In a few families, and in Gemma 3 on fa3, the sliding layers have no pool of their own and keep every token."""
    on_fa3 = deployment.rig.devices[0].architecture == "sm_90" and not _is_packed(share)
    if not deployment.model.model_type.startswith(("gemma3n", "exaone_moe", *["gemma3"] * on_fa3)):
        return share
    layers: Counter[tuple[LayerGeometry, LayerFormat]] = Counter()
    for (layer, stored), count in share.layers.items():
        layers[replace(layer, window=None), stored] += count
    return replace(share, layers=layers)


def _own_launch(deployment: Deployment, spec: CacheSpec, vendor: str, name: str) -> Launch:
    cases, directive = base.cases_of(deployment, spec), deployment.directive
    launch = Launch("auto", ["--kv-cache-dtype", SPELLINGS[name]])
    if deployment.model.sparse or deployment.model.unread:
        base.first_backend(candidates(vendor, cases), cases)  # what no dense backend reads, no sparse one does
        launch.warnings.append("SGLang picks its own backend for this attention, and its limits are not checked.")
    else:
        _choose_backend(vendor, cases, launch)
    static_fp8 = directive.spec is not None and directive.name == "fp8_e4m3" and directive.declares_scales
    if SPELLINGS[name] == "auto" and static_fp8 and not directive.per_head_scales and directive.producer != "quark":
        launch.environment[SWITCH] = ALWAYS_DROP
        launch.notes.append(
            f"SGLang has no name for {name}, so kvpack's plugin drops the directive. Install kvpack beside it."
        )
    return launch


def _choose_backend(vendor: str, cases: list[LayerCase], launch: Launch) -> None:
    """One is pinned only where SGLang's default would fail."""
    if not cases:
        return
    own = default_backend(cases)
    order = dict([own, *candidates(vendor, cases)])
    launch.backend, launch.rejected = base.first_backend(order.items(), cases)
    if any(case.format == "nvfp4" and case.sm // 10 == 12 for case in cases):
        launch.args += ["--prefill-attention-backend", "flashinfer", "--decode-attention-backend", launch.backend]
        launch.notes.append("Prompts run on flashinfer, which reads nvfp4 through an FP8 workspace.")
    elif launch.backend != own[0]:
        launch.args += ["--attention-backend", launch.backend]


def _check_format(deployment: Deployment, name: str) -> None:
    for device in deployment.rig.kinds:
        if (device.capability or (7, 0)) < (7, 0):
            raise Unsupported(f"SGLang's kernels need sm_70 or newer, not {device}")
        if name == "nvfp4" and (device.capability or (0, 0))[0] not in (10, 12):
            raise Unsupported(f"SGLang has nvfp4 only on sm_100 and sm_120, not on {device}")
        if name in FP4 and device.vendor != "nvidia":
            raise Unsupported(f"SGLang has {name} only on NVIDIA cards, not on {device}")
        if name == "fp8_e5m2" and device.vendor != "nvidia":
            outcome = "would store e4m3 instead" if device.vendor == "amd" else "refuses fp8_e5m2"
            raise Unsupported(f"on {device} SGLang {outcome}")


def _add_cautions(deployment: Deployment, name: str, launch: Launch) -> None:
    for device in deployment.rig.kinds:
        if (device.capability or (7, 5)) < (7, 5):
            launch.warnings.append(f"SGLang's published wheels refuse {device}: below sm_75 it needs a patched build.")
        if device.vendor == "amd" and device.architecture not in AITER_ARCHITECTURES:
            launch.warnings.append(f"SGLang's published wheels have no kernels for {device}: build it from source.")
        if device.before_ampere and launch.backend == "triton":
            launch.warnings.append(f"The triton backend is slow on {device}, where Triton uses no tensor cores.")
        if name == "fp8_e4m3" and device.architecture == "gfx942":
            launch.notes.append("On gfx942 SGLang stores the e4m3fnuz variant of FP8, and doubles the loaded scales.")
    if name == "fp4_mx_block16":
        launch.warnings.append(
            "SGLang expands fp4_mx_block16 to bfloat16 before attention: it saves memory, but is slow."
        )
    if name == "nvfp4" and deployment.directive.producer == "modelopt" and deployment.directive.declares_scales:
        launch.notes.append("On sm_100 SGLang multiplies the checkpoint's nvfp4 scales by 6, and vLLM does not.")
    if deployment.model.soft_cap and launch.backend in ("trtllm_mha", "torch_native"):
        other = " --attention-backend triton applies it." if launch.backend == "trtllm_mha" else ""
        launch.warnings.append(
            f"By its source, {launch.backend} leaves out this model's cap on attention scores.{other}"
        )
    if launch.backend == "torch_native":
        launch.warnings.append("torch_native is SGLang's last resort, and is slow.")
