"""SGLang: its names for the formats, and the flags for a plan. Its GPU rules were read in its source, never run."""

import os
from collections import Counter
from dataclasses import replace

from kvpack.methods import CacheSpec, LayerFormat
from kvpack.methods.pages import PAGE_TOKENS, pages_for
from kvpack.planning.capacity import Share, page_bytes
from kvpack.planning.engines.backend_rules import AITER_ARCHITECTURES, FP8
from kvpack.planning.engines.base import Deployment, Launch, Unsupported, first_failure, stated
from kvpack.planning.engines.server import RUNTIME_BYTES, Server, own_page_bytes
from kvpack.planning.engines.sglang_backends import BACKENDS, FP4
from kvpack.planning.engines.sglang_pack import ALWAYS_DROP, SWITCH, divide, pack_launch, pool_bytes
from kvpack.planning.engines.vllm_pack import needs_plugin
from kvpack.planning.hardware.devices import Device
from kvpack.planning.hardware.rig import Rig
from kvpack.planning.model.layers import LayerGeometry
from kvpack.planning.model.section import as_number

SPELLINGS = {name: name for name in (*FP8, *FP4)} | {"bfloat16": "bf16", "float16": "auto", "float32": "auto"}
#: By default, recurrent states get this share of the cache's memory, and a running request five of them.
_STATE_SHARE, _STATES_PER_REQUEST = 0.9 / 1.9, 5


class Sglang(Server):
    name, title, version = "sglang", "SGLang", "1.0.1"
    measures = False  # it pins a transformers that is too old
    spellings = SPELLINGS
    size_flags = ("--tp-size", "--pp-size", "--dp-size", "--context-length", "--max-running-requests")
    wheel_architectures, build_for_volta = AITER_ARCHITECTURES, "with a patch that accepts cards below sm_75"
    last_resort, without_soft_cap = "torch_native", ("trtllm_mha", "torch_native")

    def command(self, deployment: Deployment, model: str, args: list[str]) -> list[str]:
        memory = stated(("--mem-fraction-static", deployment.memory_share))
        return ["python", "-m", "sglang.launch_server", "--model-path", model, *args, *memory]

    def device_variables(self, rig: Rig) -> dict[str, str]:
        if rig.takes_first_devices:
            return {}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
        names = [visible[number] if number < len(visible) else str(number) for number in rig.ordinals]
        return {"CUDA_VISIBLE_DEVICES": ",".join(names)}

    def why_not_directive(self, deployment: Deployment) -> str | None:
        return "SGLang does not load scales for each head" if deployment.directive.per_head_scales else None

    def card_room(self, deployment: Deployment, card: Device) -> int:
        share = deployment.memory_share or _static_share(deployment, card)
        return int(share * (card.addressable - RUNTIME_BYTES / 2))

    def budget_flags(self, budget: int, tokens: int | None) -> list[str]:
        return ["--max-total-tokens", str(pages_for(tokens) * PAGE_TOKENS)] if tokens else []

    def cache_bytes(self, deployment: Deployment, share: Share, context: int, batch: int) -> int:
        """Its pools split the memory in fixed shares, so the one that runs out first decides."""
        padding = sum(n * (own_page_bytes(deployment, *kind) - page_bytes(*kind)) for kind, n in share.layers.items())
        beside = (padding + PAGE_TOKENS * share.index_bytes) * pages_for(context)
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

    def plugin_launch(self, deployment: Deployment, spec: CacheSpec) -> Launch:
        return pack_launch(deployment, spec)

    def own_launch(self, deployment: Deployment, spec: CacheSpec, formats: list[LayerFormat]) -> Launch:
        if len(formats) > 1:
            raise Unsupported("SGLang stores every layer in one format")
        name, directive, cards = formats[0].name, deployment.directive, deployment.rig.kinds
        if reason := next(filter(None, (_why_not_store(name, card) for card in cards)), None):
            raise Unsupported(reason)
        launch = BACKENDS.choose(deployment, spec)
        if name == "nvfp4" and launch.backend != "auto" and any(card.sm // 10 == 12 for card in cards):
            # Prompts run on flashinfer, which reads nvfp4 through an FP8 workspace.
            launch.args = ["--prefill-attention-backend", "flashinfer", "--decode-attention-backend", launch.backend]
        launch.args = ["--kv-cache-dtype", SPELLINGS[name], *launch.args]
        static_fp8 = directive.spec is not None and directive.name == "fp8_e4m3" and directive.declares_scales
        if SPELLINGS[name] == "auto" and static_fp8 and not directive.per_head_scales and directive.producer != "quark":
            launch.environment[SWITCH] = ALWAYS_DROP
            launch.needs = f"SGLang has no name for {name}, so kvpack's plugin must be there to drop the directive."
        if name == "fp4_mx_block16":
            launch.warnings.append(f"SGLang expands {name} to bfloat16 before attention: it saves memory, but is slow.")
        return launch

    def launch_for(self, deployment: Deployment, spec: CacheSpec) -> Launch:
        if (first := deployment.rig.devices[0]).instruction_set:
            raise Unsupported(f"kvpack has no facts about SGLang on {first.name}")
        launch = super().launch_for(deployment, spec)
        if first.vendor == "cpu":
            launch.args += ["--device", "cpu"]
            launch.environment["SGLANG_USE_CPU_ENGINE"] = "1"
        return launch


def _why_not_store(name: str, card: Device) -> str | None:
    return first_failure(
        (name == "nvfp4" and card.sm // 10 not in (10, 12), f"SGLang has it only on sm_100 and sm_120, not on {card}"),
        (name in FP4 and not card.sm, f"SGLang has it only on NVIDIA cards, not on {card}"),
        (name == "fp8_e5m2" and card.gfx, f"on {card} SGLang would store e4m3 instead"),
        (name == "fp8_e5m2" and card.vendor == "cpu", "SGLang refuses it on a CPU"),
    )


def _static_share(deployment: Deployment, device: Device) -> float:
    """Its default --mem-fraction-static, which leaves room for a chunk's activations, for graphs and for images."""
    rig, mib = deployment.rig, device.addressable / 2**20
    chunk = 2048 if mib < 20 * 1024 else 4096 if mib < 60 * 1024 else 8192 if mib < 160 * 1024 else 16384
    graphs = 2 * (deployment.batch or 512) + (1536 if deployment.model.latent else 600)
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
