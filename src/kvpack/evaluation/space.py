"""The choices that tuning has: a method for the keys and one for the values of each layer, and what each costs."""

from collections.abc import Sequence

from kvpack.methods import CacheSpec, KVCacheQuantMethodBase, LayerFormat
from kvpack.pages import PAGE_TOKENS, Side
from kvpack.planning import Plan


class SearchSpace:
    """Sizes are the bytes of one page of every head. Exact rows are left out: they do not grow with the context."""

    def __init__(self, plan: Plan, candidates: Sequence[KVCacheQuantMethodBase]) -> None:
        self._candidates, self._layer_count = list(dict.fromkeys(candidates)), len(plan.layers)
        self._shapes: dict[tuple[int, Side], tuple[int, int]] = {}
        for layer in plan.layers:
            if layer.format is not None:
                self._shapes[layer.index, "keys"] = layer.geometry.kv_heads, layer.geometry.key_dim
                self._shapes[layer.index, "values"] = layer.geometry.kv_heads, layer.geometry.value_dim
        if not self._shapes:
            raise ValueError("No layer of this model stores keys and values that kvpack can pack: nothing to tune.")
        self.layers = {index for index, _ in self._shapes}
        self.names = ", ".join(method.name for method in self._candidates)
        self.methods = {
            slot: [method for method in self._candidates if not method.why_not(width)]
            for slot, (_, width) in self._shapes.items()
        }
        for slot, methods in self.methods.items():
            if not methods:
                why = self._candidates[0].why_not(self._shapes[slot][1])[0]
                raise ValueError(f"None of {self.names} can store the {slot[1]} of layer {slot[0]}: {why}.")
        self.sizes = [[self._size(slot, method) for method in methods] for slot, methods in self.methods.items()]
        self._page_values = PAGE_TOKENS * sum(heads * width for heads, width in self._shapes.values())

    def spec(self, choices: Sequence[int]) -> CacheSpec:
        chosen = {slot: methods[choice] for (slot, methods), choice in zip(self.methods.items(), choices, strict=True)}
        return CacheSpec.from_layers(
            [
                LayerFormat(chosen[index, "keys"], chosen[index, "values"]) if index in self.layers else None
                for index in range(self._layer_count)
            ]
        )

    def uniform_specs(self) -> list[CacheSpec]:
        """Smallest first."""
        usable = [method for method in self._candidates if all(method in methods for methods in self.methods.values())]
        return sorted((CacheSpec(LayerFormat(method, method)) for method in usable), key=self.bits)

    def bits(self, spec: CacheSpec) -> float:
        size = sum(self._size((index, side), getattr(spec.for_layer(index), side)) for index, side in self._shapes)
        return 8 * size / self._page_values

    def size_of_bits(self, bits: float) -> float:
        """Refuses a size that no mix fits in."""
        size, smallest = bits * self._page_values / 8, sum(map(min, self.sizes))
        if size < smallest:
            raise ValueError(
                f"The budget --bits {bits:g} cannot be met with {self.names}: the smallest mix takes "
                f"{8 * smallest / self._page_values:g} bits per value, scales included. No plan was written."
            )
        return size

    def _size(self, slot: tuple[int, Side], method: KVCacheQuantMethodBase) -> int:
        heads, width = self._shapes[slot]
        return heads * method.page_bytes(width, slot[1])
