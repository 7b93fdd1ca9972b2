"""What kvpack's plugin adds to SGLang: the formats that SGLang has no name for, and how its memory is divided."""

from collections.abc import Iterator
from fractions import Fraction
from math import ceil
from typing import NamedTuple

from kvpack.methods import CacheSpec, LayerFormat
from kvpack.methods.pages import EXACT_ROWS, PAGE_TOKENS, SINK_TOKENS, pages_for
from kvpack.planning.capacity import KEPT_SINKS, Share, exact_bytes, page_bytes, window_pages
from kvpack.planning.engines.base import Deployment, Launch, Unsupported
from kvpack.planning.engines.vllm_pack import plugin_launch

#: The name under which SGLang knows the plugin's attention.
BACKEND = "kvpack"
#: The variable that switches the directive policy off. With the value `ALWAYS_DROP`, it drops every directive.
SWITCH, ALWAYS_DROP = "KVPACK_SGLANG_POLICY", "unquantized"
GATED_DELTA = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_OTHER_LAYERS = {
    "gemma4_text": ("shared",),
    "nemotron_h": ("recurrent", "none"),
    **dict.fromkeys(GATED_DELTA, ("recurrent",)),
}
#: Each of SGLang's models calls attention in its own way, so only the model types that have been run are accepted.
FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text", "gpt_oss"),
    *("deepseek_v2", "deepseek_v3", *_OTHER_LAYERS),
)
#: By default, as many requests get exact rows as an unquantized cache would hold at this length.
TYPICAL_TOKENS = 1024
#: SGLang's defaults: the sliding layers' pool as a share of the other's tokens, and the most running requests.
WINDOW_SHARE, MOST_REQUESTS = Fraction(4, 5), 4096


class Capacity(NamedTuple):
    tokens: int
    #: Of the sliding layers' pool, or 0 if they have none.
    window_tokens: int
    requests: int


def pack_launch(deployment: Deployment, spec: CacheSpec) -> Launch:
    if obstacle := next(_obstacles(deployment), None):
        raise Unsupported(f"kvpack's plugin cannot serve {spec.name} with {obstacle}")
    launch = plugin_launch(deployment, spec, BACKEND, "SGLang")
    if deployment.checkpoint.config.get("vision_config"):
        launch.warnings.append(f"With {spec.name}, SGLang serves this model on text alone.")
    return launch


def _obstacles(deployment: Deployment) -> Iterator[str]:
    model, rig = deployment.model, deployment.rig
    if model.sparse:
        yield "sparse attention"
    kinds = ("full", "sliding", *_OTHER_LAYERS.get(model.model_type, ()))
    yield from (
        f"{layer.kind} layers in {model.model_type} models" for layer in model.layers if layer.kind not in kinds
    )
    if model.model_type not in FAMILIES:
        yield f"{model.model_type} models (only with {', '.join(FAMILIES)})"
    if rig.vendor == "amd":
        yield "AMD cards, where SGLang's rotary kernels write its own layout"
    if model.model_type in GATED_DELTA and any(device.sm // 10 == 12 for device in rig.kinds):
        yield "this hybrid on sm_120, where SGLang takes only its own attention"
    if rig.pipeline > 1 or rig.data > 1:
        yield "pipeline or data parallelism"
    if deployment.directive.per_head_scales:
        yield "a checkpoint that has scales for each head"


def divide(
    share: Share,
    dtype: str,
    budget: int,
    *,
    tokens: int | None = None,
    requests: int | None = None,
    most_requests: int = MOST_REQUESTS,
    window_share: Fraction = WINDOW_SHARE,
) -> Capacity:
    """What fits into `budget` bytes, within the user's limits. With a `window_share` of 0, all layers have one pool."""
    full, sliding = _page_bytes(share, window_share)
    page, most_pages = full + sliding * window_share, (tokens or budget) // PAGE_TOKENS
    if requests is None:
        plain = _page_bytes(share, window_share, LayerFormat.parse(dtype))
        rival = budget // (plain[0] + plain[1] * window_share) // pages_for(TYPICAL_TOKENS)
        cheap = budget // 16 // max(_row_bytes(share, dtype) * EXACT_ROWS, 1)  # where few layers have exact rows
        requests = max(min(max(rival, cheap), most_pages, most_requests), 1)
    exact = _exact_bytes(share, dtype, requests)
    if (pages := min((budget - exact - full - sliding) // page, most_pages)) < 1:
        raise ValueError(
            f"The exact rows of {requests} running requests take {exact / 2**20:,.0f} MiB, and the cache has "
            f"{budget / 2**20:,.0f} MiB. Lower --max-running-requests, or raise --mem-fraction-static."
        )
    return Capacity(pages * PAGE_TOKENS, int(pages * window_share) * PAGE_TOKENS * bool(sliding), requests)


def pool_bytes(share: Share, dtype: str, context: int, batch: int) -> int:
    """The least budget in which `batch` running requests hold `context` tokens each, beside any recurrent state."""
    (full, sliding), pages = _page_bytes(share, WINDOW_SHARE), batch * pages_for(context)
    if sliding:
        reach = max(window_pages(layer, context) for layer, _ in share.layers if layer.window)
        pages = max(pages, ceil(batch * reach / WINDOW_SHARE))
    return ceil(pages * (full + sliding * WINDOW_SHARE)) + full + sliding + _exact_bytes(share, dtype, batch)


def _page_bytes(share: Share, window_share: Fraction, instead: LayerFormat | None = None) -> tuple[int, int]:
    """Of one page in each pool. Sliding layers have their own only beside full ones."""
    sizes = [(layer.window, n * page_bytes(layer, instead or stored)) for (layer, stored), n in share.layers.items()]
    total, sliding = sum(size for _, size in sizes), sum(size for window, size in sizes if window)
    return (total - sliding, sliding) if window_share and sliding < total else (total, 0)


def _row_bytes(share: Share, dtype: str) -> int:
    return sum(count * exact_bytes(*kind, dtype, rows=1) for kind, count in share.layers.items())


def _exact_bytes(share: Share, dtype: str, requests: int) -> int:
    """SGLang pads with one more request, as it does with one more page."""
    return _row_bytes(share, dtype) * ((requests + 1) * EXACT_ROWS + KEPT_SINKS * SINK_TOKENS)
