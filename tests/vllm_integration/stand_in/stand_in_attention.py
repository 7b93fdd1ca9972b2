"""Plain paged attention for vLLM's own dtypes, as the baseline. FP8 is e4m3 with the layer's static scales."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder


class PlainBuilder(AttentionMetadataBuilder):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class PlainAttention(AttentionImpl):
    def __init__(self, num_heads, head_size, scale, num_kv_heads, alibi_slopes, window, kv_cache_dtype, *_, **__):
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads
        self.window, self.kv_cache_dtype = window, kv_cache_dtype

    def forward(self, layer, query, key, value, kv_cache, batch, output, **_):
        if batch is None:
            return output.zero_()
        rows, block_size = torch.cat([key, value], -1), kv_cache.shape[2]
        fp8 = self.kv_cache_dtype.startswith("fp8")
        if fp8:
            scales = torch.tensor([layer._k_scale_float, layer._v_scale_float]).repeat_interleave(self.head_size)
            rows = (rows / scales).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        kv_cache[batch.slot_mapping // block_size, :, batch.slot_mapping % block_size] = rows

        offsets = batch.query_start_loc.tolist()
        for index, length in enumerate(batch.seq_lens.tolist()):
            part, blocks = slice(*offsets[index : index + 2]), batch.block_table_tensor[index]
            stored = kv_cache[blocks[: -(-length // block_size)]].transpose(0, 1).flatten(1, 2)[:, :length]
            if fp8:
                stored = (stored.view(torch.float8_e4m3fn).float() * scales).to(query.dtype)
            q = query[part].transpose(0, 1)
            distance = torch.arange(length - q.shape[1], length)[:, None] - torch.arange(length)
            visible = (distance >= 0) & (distance < (self.window or length))
            k, v = stored[None].chunk(2, -1)
            out = scaled_dot_product_attention(q[None], k, v, visible, scale=self.scale, enable_gqa=True)
            output[part] = out[0].transpose(0, 1)
        return output


class PlainBackend(AttentionBackend):
    @staticmethod
    def get_name():
        return "CPU_ATTN"

    @staticmethod
    def get_impl_cls():
        return PlainAttention

    @staticmethod
    def get_builder_cls():
        return PlainBuilder
