"""A parsed kv_cache_dtype: which format each layer stores."""

from __future__ import annotations

import os
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from kvpack.methods.layer_format import LayerFormat
from kvpack.methods.plan_file import CacheShape, Statistics, read_plan_file
from kvpack.methods.spellings import normalized
from kvpack.plumbing.text import one_line, quoted

MAX_LAYERS = 4096
MAX_SPEC_LENGTH = 2**17

_EXCEPTION = re.compile(r"\s*([0-9]{1,9})\s*(?:[-\u2013]\s*([0-9]{1,9})\s*)?:([^:]*)")
_EXAMPLE = "as in 'pack3,0-1:int8,29:int8'"


def is_auto(kv_cache_dtype: object) -> bool:
    return kv_cache_dtype is None or (isinstance(kv_cache_dtype, str) and normalized(kv_cache_dtype) == "auto")


def layer_ranges(indices: Iterable[int]) -> list[str]:
    """[0, 1, 2, 5] -> ["0-2", "5"]"""
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    return [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]


def name_layers(indices: Iterable[int]) -> str:
    layers = sorted(set(indices))
    return f"layer{'s' * (len(layers) > 1)} {', '.join(layer_ranges(layers))}"


@dataclass(frozen=True)
class CacheSpec:
    default: LayerFormat
    exceptions: tuple[tuple[int, LayerFormat], ...] = ()  # sorted by layer
    #: Only from a plan file: its path, and the geometry of the model that it was made for.
    plan_file: str | None = field(default=None, compare=False)
    shapes: tuple[CacheShape, ...] | None = field(default=None, compare=False)
    #: The head statistics that a mix was measured with, from a plan file or from a measurement.
    statistics: Statistics | None = field(default=None, compare=False, repr=False)

    @classmethod
    def parse(cls, kv_cache_dtype: object) -> CacheSpec:
        """Read a name, `KEYS/VALUES`, a default with exceptions by layer, or the path of a plan file."""
        if isinstance(kv_cache_dtype, CacheSpec):
            return kv_cache_dtype
        if isinstance(kv_cache_dtype, LayerFormat):
            return cls(kv_cache_dtype)
        if isinstance(kv_cache_dtype, os.PathLike):
            return cls._from_file(os.fsdecode(kv_cache_dtype))
        text = str(kv_cache_dtype)  # torch.bfloat16 spells its own name
        if text.strip().lower().endswith(".json") or text.startswith(("/", "./", "../", "~")):
            return cls._from_file(text if os.path.exists(text) else text.strip())
        try:
            return cls._from_text(text)
        except ValueError:
            if not os.path.isfile(text):  # a name wins over a file of that name
                raise
        return cls._from_file(text)

    @classmethod
    def from_layers(cls, formats: Sequence[LayerFormat | str | None]) -> CacheSpec:
        """One format for each layer, or None where a layer stores nothing. The commonest becomes the default."""
        layers = [
            (index, LayerFormat.parse(entry) if isinstance(entry, str) else entry)
            for index, entry in enumerate(formats)
            if entry is not None
        ]
        if not layers:
            raise ValueError("A cache needs a format for at least one layer.")
        default = Counter(entry for _, entry in layers).most_common(1)[0][0]
        return cls(default, tuple((index, entry) for index, entry in layers if entry != default))

    @classmethod
    def _from_file(cls, path: str) -> CacheSpec:
        text, shapes, statistics = read_plan_file(os.path.expanduser(path) if "\0" not in path else path)
        try:
            return replace(cls._from_text(text), plan_file=path, shapes=shapes, statistics=statistics)
        except ValueError as error:
            raise ValueError(f"{error} (In the plan file '{one_line(path)}'.)") from None

    @classmethod
    def _from_text(cls, text: str) -> CacheSpec:
        if len(text) > MAX_SPEC_LENGTH:
            raise ValueError(
                f"The kv_cache_dtype {quoted(text)} is longer than the limit of {MAX_SPEC_LENGTH} letters."
            )
        first, *rest = text.split(",")
        if ":" in first:
            raise ValueError(f"The kv_cache_dtype {quoted(text)} must begin with the default format, {_EXAMPLE}.")
        default = LayerFormat.parse(first)
        by_layer: dict[int, LayerFormat] = {}
        for part in dict.fromkeys(filter(str.strip, rest)):
            layers, layer_format = _parse_exception(part)
            for index in layers:
                if index in by_layer:
                    if by_layer[index].name == layer_format.name:
                        continue
                    raise ValueError(
                        f"Layer {index} is given both {by_layer[index].name} and {layer_format.name}. Name it once."
                    )
                by_layer[index] = layer_format
        return cls(default, tuple(sorted(by_layer.items())))

    @property
    def name(self) -> str:
        """The canonical spelling, which parses back to the same formats."""
        parts = [self.default.name]
        for name, run in groupby(self.exceptions, lambda exception: exception[1].name):
            if name != self.default.name:
                parts += [f"{layers}:{name}" for layers in layer_ranges(index for index, _ in run)]
        return ",".join(parts)

    @property
    def formats(self) -> list[LayerFormat]:
        """Each format that is named, once."""
        return list(dict.fromkeys([self.default, *(entry for _, entry in self.exceptions)]))

    @property
    def needs_measuring(self) -> bool:
        return any(entry.needs_measuring for entry in self.formats)

    def for_layer(self, index: int) -> LayerFormat:
        position = bisect_left(self.exceptions, index, key=lambda exception: exception[0])
        named = position < len(self.exceptions) and self.exceptions[position][0] == index
        return self.exceptions[position][1] if named else self.default

    def check_layer_count(self, count: int) -> None:
        if self.shapes is not None and len(self.shapes) != count:
            raise self._other_model(f"it has {len(self.shapes)} layers, and this model has {count}")
        if self.exceptions and self.exceptions[-1][0] >= count:
            raise ValueError(
                f"The kv_cache_dtype names layer {self.exceptions[-1][0]}, but the model has {count} layers, "
                f"numbered 0 to {count - 1}."
            )

    def check_shapes(self, shapes: Sequence[CacheShape]) -> None:
        """Refuse layers and heads that the model lacks, and a plan file that was made for another geometry."""
        self.check_layer_count(len(shapes))
        for index, (planned, actual) in enumerate(zip(self.shapes or shapes, shapes, strict=True)):
            if planned != actual:
                raise self._other_model(f"its layer {index} has {_describe(planned)}, not {_describe(actual)}")
            stored = self.for_layer(index)
            for method in (stored.keys, stored.values):
                if actual and method.head_bits and len(method.head_bits) != actual[0]:
                    raise ValueError(
                        f"{method.name} has widths for {len(method.head_bits)} KV heads, but layer {index} has "
                        f"{actual[0]}. Give one width for each head, or one for all, as in 'pack4'."
                    )

    def _other_model(self, difference: str) -> ValueError:
        return ValueError(
            f"The plan file '{one_line(self.plan_file)}' was made for another model: {difference}. "
            "Run `kvpack tune` on this model, or name a format such as 'pack4'."
        )


def _parse_exception(part: str) -> tuple[range, LayerFormat]:
    match = _EXCEPTION.fullmatch(part)
    if not match:
        raise ValueError(f"Cannot read {quoted(part)} in the kv_cache_dtype: expected LAYERS:FORMAT, {_EXAMPLE}.")
    first, last = int(match[1]), int(match[2] or match[1])
    if first > last:
        raise ValueError(f"The layer range {first}-{last} runs backwards. Write {last}-{first}.")
    if last >= MAX_LAYERS:
        raise ValueError(f"The kv_cache_dtype names layer {last}, past the limit of {MAX_LAYERS} layers.")
    return range(first, last + 1), LayerFormat.parse(match[3])


def _describe(shape: CacheShape) -> str:
    return "no keys and values" if shape is None else "{} KV heads with keys of {} and values of {}".format(*shape)
