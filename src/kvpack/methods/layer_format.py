"""The pair of methods that one layer stores its keys and its values with."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from kvpack.methods.base import KVCacheQuantMethodBase
from kvpack.methods.registry import get_kv_cache_quant_method
from kvpack.plumbing.text import quoted


@dataclass(frozen=True)
class LayerFormat:
    keys: KVCacheQuantMethodBase
    values: KVCacheQuantMethodBase

    @classmethod
    def parse(cls, text: str) -> LayerFormat:
        """Read `NAME` or `KEYS/VALUES`."""
        keys, slash, values = text.partition("/")
        if "/" in values:
            raise ValueError(
                f"Cannot read the format {quoted(text)}: expected NAME or KEYS/VALUES, as in 'pack4/pack2'."
            )
        key_method = get_kv_cache_quant_method(keys)
        return cls(key_method, get_kv_cache_quant_method(values) if slash else key_method)

    @property
    def name(self) -> str:
        return self.keys.name if self.keys.name == self.values.name else f"{self.keys.name}/{self.values.name}"

    def why_not(self, key_dim: int, value_dim: int) -> list[str]:
        return list(dict.fromkeys(self.keys.why_not(key_dim) + self.values.why_not(value_dim)))

    def for_heads(self, heads: slice) -> LayerFormat:
        return LayerFormat(self.keys.for_heads(heads), self.values.for_heads(heads))

    def block_bytes(self, kv_heads: int, key_dim: int, value_dim: int) -> int:
        """The size of 64 tokens' keys and values, over all heads."""
        keys = self.keys.block_shape(kv_heads, key_dim, "keys")
        return prod(keys) + prod(self.values.block_shape(kv_heads, value_dim, "values"))

    @property
    def needs_measuring(self) -> bool:
        return self.keys.needs_measuring or self.values.needs_measuring

    @property
    def quantized(self) -> bool:
        return not {self.keys.name, self.values.name} <= {"float32", "float16", "bfloat16"}
