"""The attention backend that vLLM's layers call. One kernel call attends to the past and the chunk, and stores it."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from vllm.utils import torch_utils
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvpack.backends.call import AttentionOptions, Span
from kvpack.integrations.vllm.layer import ServedLayer, token_bytes
from kvpack.integrations.vllm.limits import refusal
from kvpack.integrations.vllm.requests import Requests
from kvpack.integrations.vllm.spans import step_spans
from kvpack.integrations.vllm.statistics import Observer
from kvpack.methods import LayerFormat
from kvpack.pages import PAGE_TOKENS


@dataclass
class PackMetadata:
    """Both tensors keep their addresses from step to step, as a CUDA graph needs."""

    block_table: Tensor
    spans: Tensor
    num_actual_tokens: int
    live: bool


class PackMetadataBuilder(AttentionMetadataBuilder[PackMetadata]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.requests: Requests = vllm_config.compilation_config.static_forward_context[layer_names[0]].impl.requests
        self.drafts = vllm_config.num_speculative_tokens
        self.spans = torch.zeros(len(self.requests.first_exact), len(Span._fields), dtype=torch.int32, device=device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> PackMetadata:
        batch, live = common_attn_metadata, self.requests.live
        spans = self.spans[: batch.num_reqs].zero_()  # a row that pads a graph, or is a dummy, has no tokens
        if live:
            count = len(batch.req_idx)
            slots = torch_utils.async_tensor_h2d(batch.req_idx.astype(np.int32), device=self.device)
            offsets, ends = batch.query_start_loc[: count + 1], batch.seq_lens[:count]
            spans[:count] = step_spans(slots, offsets, ends, self.requests.first_exact[slots], self.drafts)
        return PackMetadata(batch.block_table_tensor[: batch.num_reqs], spans, batch.num_actual_tokens, live)


class PackAttention(AttentionImpl[PackMetadata]):
    # The worker sets these once the model is loaded.
    served: ServedLayer
    requests: Requests
    observer: Observer | None = None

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
        others |= {"ALiBi": alibi_slopes, "layers that share a cache": kv_sharing_target_layer_name}
        if features := [feature for feature, value in others.items() if value is not None]:
            raise refusal(kv_cache_dtype, f"this model's attention, which has {' and '.join(features)}")
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, scale
        self.kv_cache_dtype, self.sinks = kv_cache_dtype, sinks
        self.options = AttentionOptions(float(scale), sliding_window, softcap=logits_soft_cap or None)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: PackMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None or not attn_metadata.live:
            output.zero_()
        if attn_metadata is None:  # vLLM is measuring its memory, and has no cache yet
            return output
        q, k, v, out = (tensor[: attn_metadata.num_actual_tokens] for tensor in (query, key, value, output))
        if self.observer is not None:
            self.observer.add(q, k)
        options = self.options if self.sinks is None else self.options._replace(sinks=self.sinks.detach().float())
        self.served.step(kv_cache, attn_metadata.block_table, attn_metadata.spans, (q, k, v, out), options)
        return output


class PackBackend(AttentionBackend):
    format: ClassVar[LayerFormat]
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # a layer looks the name up in vLLM's list of backends

    @staticmethod
    def get_impl_cls() -> type[PackAttention]:
        return PackAttention

    @staticmethod
    def get_builder_cls() -> type[AttentionMetadataBuilder]:
        return PackMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGE_TOKENS]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return replace(spec, state_content_bytes=token_bytes(cls.format, spec.head_size, spec.head_size_v))

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return not cls.format.why_not(head_size, head_size)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False


@cache
def backend_of(name: str) -> type[PackBackend]:
    """A class for each format, because vLLM's description of a page does not carry the format's name."""
    return type(
        PackBackend.__name__, (PackBackend,), {"format": LayerFormat.parse(name), "supported_kv_cache_dtypes": [name]}
    )
