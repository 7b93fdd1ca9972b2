"""The attention backend that vLLM's layers call. One kernel call attends to the past and the chunk, and stores it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    MultipleOf,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvpack.backends.call import AttentionOptions
from kvpack.integrations.vllm.config import refusal
from kvpack.integrations.vllm.pool import Pool
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.served import Call


@dataclass
class Batch:
    """vLLM may capture a graph with a batch that it built earlier, so each holds its own calls."""

    calls: list[Call]


class PackBuilder(AttentionMetadataBuilder[Batch]):
    #: Set by the worker, once the kernels have been checked.
    _cudagraph_support = AttentionCGSupport.NEVER

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch | None:
        return Batch(self.layer.impl.pool.begin(common_attn_metadata))


class NoBuilder(PackBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> None:
        return None


class PackAttention(AttentionImpl[Batch]):
    #: Set by the worker, once the model is loaded. `index` is that of the layer whose cache this one reads.
    pool: Pool
    index: int

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if features := [feature for feature, value in (others | {"ALiBi": alibi_slopes}).items() if value is not None]:
            raise refusal(f"this model's attention, which has {' and '.join(features)}")
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, scale
        self.kv_cache_dtype, self.sinks, self.owner = kv_cache_dtype, sinks, kv_sharing_target_layer_name
        self.options = AttentionOptions(float(scale), sliding_window, softcap=logits_soft_cap or None)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:
            # vLLM is measuring its memory, and has no cache yet. It must count a real step's partial results.
            return output.copy_(output.new_zeros(2, *output.shape, dtype=torch.float32)[0])
        options = self.options if self.sinks is None else self.options._replace(sinks=self.sinks.detach().float())
        k, v = (None, None) if self.owner else (key, value)
        images = getattr(layer, "use_mm_prefix", False)  # Gemma 4's full layers stay causal
        return self.pool.cache.attend(
            self.index, query, k, v, options, output, sees_images=images, calls=attn_metadata.calls
        )

    @property
    def _kv_view_cache(self) -> None:
        """vLLM empties an attribute of this name when it drops a cache, as it does after it has profiled its graphs."""

    @_kv_view_cache.setter
    def _kv_view_cache(self, _: None) -> None:
        if hasattr(self, "pool"):
            self.pool.release()


class LatentAttention(PackAttention):
    """MLA in its absorbed form, for prompts too: the latent is the key and the value of every head."""

    def __init__(self, num_heads: int, head_size: int, scale: float, kv_cache_dtype: str, **others: Any) -> None:
        plain = (others[name] for name in ("attn_type", "kv_sharing_target_layer_name"))
        super().__init__(num_heads, head_size, scale, 1, None, others["sliding_window"], kv_cache_dtype, None, *plain)

    def take_over(self, layer: Any) -> None:
        """The layer would store the chunk first, over exact rows that are still needed, and then not pass it on."""
        layer.update_kv_cache, layer.forward_impl = lambda *_: None, partial(self._forward_impl, layer)

    def _forward_impl(
        self, layer: Any, q: Tensor, latent: Tensor, rotary: Tensor, cache: Tensor, batch: Batch | None, **rest: Any
    ) -> Tensor:
        absorbed = torch.cat(layer._prepare_mqa_query(q, qrep_decode=False), -1)
        latents = absorbed.new_zeros(*q.shape[:2], layer.kv_lora_rank)
        self.forward(layer, absorbed, latent[:, None], rotary, cache, batch, latents)
        layer._v_up_proj(latents, rest["output"])
        return rest["output"]


_YES: Any = classmethod(lambda cls: True)


class PackBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = []  # any
    supports_sink = supports_sliding_window = supports_mm_prefix = _YES

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # a layer looks the name up in vLLM's list of backends

    @staticmethod
    def get_impl_cls() -> type[PackAttention]:
        return PackAttention

    @staticmethod
    def get_builder_cls() -> type[PackBuilder]:
        return PackBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(PAGE_TOKENS)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.BLHNC,)  # each block in one piece

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """vLLM sizes a hybrid's blocks by a spec of its own. They get the tokens that a 16-bit cache's would have."""
        return replace(spec, state_content_bytes=spec.state_content_bytes or 2 * (spec.head_size + spec.head_size_v))


class LatentBackend(PackBackend):
    is_mla = _YES

    @staticmethod
    def get_impl_cls() -> type[PackAttention]:
        return LatentAttention


class DraftBackend(PackBackend):
    """A class of its own, so that a draft's layers never share a builder with the target's."""


class PartBackend(PackBackend):
    """Of the rings and the sinks, which compute nothing."""

    @staticmethod
    def get_builder_cls() -> type[PackBuilder]:
        return NoBuilder
