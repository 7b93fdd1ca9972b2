"""The pair of methods that one layer stores its keys and its values with."""

from __future__ import annotations

from dataclasses import dataclass

from kvpack.methods.base import KVCacheQuantMethodBase
from kvpack.methods.registry import get_kv_cache_quant_method
from kvpack.text import quoted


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

    @property
    def quantized(self) -> bool:
        return not {self.keys.name, self.values.name} <= {"float32", "float16", "bfloat16"}
