"""What kvpack's plugin adds to SGLang: the formats that SGLang has no name for, and how its memory is divided."""

from collections.abc import Iterator
from typing import NamedTuple

from kvpack.methods import CacheSpec
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.planning.engines.base import Deployment, Launch, Unsupported
from kvpack.planning.engines.vllm_pack import plugin_launch

#: The name under which SGLang knows the plugin's attention.
BACKEND = "kvpack"
#: The variable that switches the directive policy off. With the value `ALWAYS_DROP`, it drops every directive.
SWITCH, ALWAYS_DROP = "KVPACK_SGLANG_POLICY", "unquantized"
#: Each of SGLang's models calls attention in its own way, so only the model types that have been run are accepted.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text", "deepseek_v2", "deepseek_v3")
#: Unless the user sets the number of running requests, their exact rows take at most this share of the memory.
EXACT_SHARE = 1 / 16


class Capacity(NamedTuple):
    tokens: int
    requests: int


def pack_launch(deployment: Deployment, spec: CacheSpec) -> Launch:
    if obstacle := next(_obstacles(deployment), None):
        raise Unsupported(f"kvpack's plugin cannot serve {spec.name} with {obstacle}")
    launch = plugin_launch(deployment, spec, BACKEND, "SGLang")
    if any(layer.window for _, layer in deployment.cached_layers):
        launch.warnings.append(
            "In SGLang, sliding layers keep their pages for the whole context, which sizes here omit."
        )
    return launch


def _obstacles(deployment: Deployment) -> Iterator[str]:
    model, rig = deployment.model, deployment.rig
    if model.sparse:
        yield "sparse attention"
    yield from (f"{layer.kind} layers" for layer in model.layers if layer.kind not in ("full", "sliding"))
    if model.model_type not in FAMILIES:
        yield f"{model.model_type} models (only with {', '.join(FAMILIES)})"
    if rig.devices[0].vendor == "amd":
        yield "AMD cards, where SGLang's rotary kernels write its own layout"
    if rig.pipeline > 1 or rig.data > 1:
        yield "pipeline or data parallelism"
    if deployment.directive.per_head_scales:
        yield "a checkpoint that has scales for each head"


def divide(budget: int, page_bytes: int, request_bytes: int, tokens: int | None, requests: int | None) -> Capacity:
    """What fits into `budget` bytes, within the user's limits. SGLang pads with one more page and one more request."""
    if requests is None:
        most_pages = min(budget // page_bytes, (tokens or budget) // PAGE_TOKENS)  # each request holds at least one
        requests = max(min(int(budget * EXACT_SHARE) // request_bytes - 1, most_pages, 2048), 1)
    exact = (requests + 1) * request_bytes
    if (pages := (budget - exact) // page_bytes - 1) < 1:
        raise ValueError(
            f"The exact rows of {requests} running requests take {exact / 2**20:,.0f} MiB, and the cache has "
            f"{budget / 2**20:,.0f} MiB. Lower --max-running-requests, or raise --mem-fraction-static."
        )
    return Capacity(min(pages, (tokens or budget) // PAGE_TOKENS) * PAGE_TOKENS, requests)
