"""Warns when a format cannot hold a model's keys or values, from the attention error on a real prompt."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.cache.config import LayerConfig
from kvpack.cache.layer import LayerView
from kvpack.calibration.trial import SAMPLED_QUERIES, attention_error, query_count, trial_error
from kvpack.methods import LayerFormat
from kvpack.methods.pages import SINK_TOKENS
from kvpack.methods.spec import name_layers
from kvpack.plumbing.notices import logger

# Errors are relative to the size of a layer's attention output. On SmolLM2 and GPT-2, the worst layer stays under 0.15
# in fp8_e4m3, 0.35 in pack2 and 0.5 in nvfp4. Between these two limits, it takes a known cause to raise the alarm.
HELD_ERROR = 0.2
RUINOUS_ERROR = 0.6
# Those models' keys stay under these multiples of a typical channel's spread. A few tokens understate it.
OUTLIER_SPREADS = 20
OFFSET_SPREADS = 36
#: Under this, FP8 has only subnormal numbers left for most values.
SMALLEST_PEAK = 2**-4
#: Smallest first. The advice is the first that holds every failing layer.
REMEDIES = ("pack4", "pack8", "bfloat16", "float32")

SHORTEST_PROMPT = 8
#: A prompt of this length settles the matter. After a shorter one, a prompt twice as long is checked again.
CONCLUSIVE_PROMPT = 256

_LARGEST_CODE = {"fp8_e4m3": 448.0, "fp8_e5m2": 57344.0, "nvfp4": 6 * 448.0, "float16": 65504.0}


@dataclass(frozen=True)
class Failure:
    format: str
    error: float
    cause: str | None
    remedies: dict[str, float]  # the formats that hold this layer, and their errors


class RuinCheck:
    """Watches the first chunks of one model's `layers`. It warns at most once."""

    def __init__(self, layers: Iterable[int]) -> None:
        self._last_layer = max(layers, default=-1)
        self._due_at: float = SHORTEST_PROMPT
        self._failures: dict[int, Failure] = {}
        self._measured_tokens = 0

    @torch.no_grad()
    def observe(
        self,
        cache: LayerView,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: AttentionOptions,
        padding: Sequence[int] | None = None,
    ) -> None:
        """Call this right after `cache.step(q, k, v, options, padding=padding)`. It changes nothing in the cache."""
        if q.shape[2] < self._due_at:
            return
        row = min(range(len(padding)), key=padding.__getitem__) if padding else 0
        tokens = q.shape[2] - (padding[row] if padding else 0)
        chunk = [x[row : row + 1, :, -tokens:] for x in (q, k, v)]
        if tokens < self._due_at or cache.lengths[row] != tokens:
            return
        if _can_lose(cache.config) and _is_real(chunk[2]):
            self._measured_tokens = tokens
            if tokens < CONCLUSIVE_PROMPT and (
                cache.config.format.keys.exact_rows or cache.config.format.values.exact_rows
            ):
                error = trial_error(cache.config, chunk, options)
            else:
                out = cache.attend(q[:, :, -query_count(tokens) :], options)[row : row + 1]
                error = attention_error(out, chunk, options)
            if error > HELD_ERROR and ((cause := _cause(cache.config, chunk)) or error > RUINOUS_ERROR):
                remedies = _remedies(cache.config, chunk, options)
                self._failures[cache.config.layer] = Failure(cache.config.format.name, error, cause, remedies)
        if cache.config.layer == self._last_layer:
            self._conclude()

    def _conclude(self) -> None:
        failures, self._failures = self._failures, {}
        tokens, self._measured_tokens = self._measured_tokens, 0
        if failures or tokens >= CONCLUSIVE_PROMPT:
            self._due_at = float("inf")
        elif tokens:
            self._due_at = min(2 * tokens, CONCLUSIVE_PROMPT)
        if failures:
            logger.warning("%s", _warning(failures))


def _can_lose(config: LayerConfig) -> bool:
    exact = {"float32", str(config.dtype).removeprefix("torch.")}
    return not {config.format.keys.name, config.format.values.name} <= exact


def _is_real(v: Tensor) -> bool:
    """A warm-up that repeats one token gives values that are all alike, and says nothing about text."""
    rows = v[:, :, SINK_TOKENS:][:, :, -SAMPLED_QUERIES:].float()
    return bool(rows.diff(dim=2).norm() > 0.05 * rows.norm())


def _remedies(config: LayerConfig, chunk: Sequence[Tensor], options: AttentionOptions) -> dict[str, float]:
    errors = {}
    for entry in map(LayerFormat.parse, REMEDIES):
        if entry != config.format and not entry.why_not(config.key_dim, config.value_dim):
            errors[entry.name] = trial_error(replace(config, format=entry), chunk, options)
    return {name: error for name, error in errors.items() if error <= HELD_ERROR}


def _cause(config: LayerConfig, chunk: Sequence[Tensor]) -> str | None:
    """A trait of the rows that this format is known to suffer from."""
    k, v = (rows[0].float() for rows in chunk[1:])
    methods = (config.format.keys, config.format.values)
    for method, rows, scale in zip(methods, (k, v), config.static_scales(), strict=True):
        peak = rows.abs().amax((1, 2)).cpu() / (scale if method.static_scale else 1)
        if (peak > _LARGEST_CODE.get(method.name, torch.inf)).any():
            return "saturation"
        if method.static_scale and (peak < SMALLEST_PEAK).any():
            return "a static scale that is far too large"
    if config.format.keys.statistics:
        return None
    spread, offset = torch.std_mean(k[:, SINK_TOKENS:], 1)
    doubt = 2 if k.shape[1] < 4 * SHORTEST_PROMPT else 1
    shares_scales = not config.format.keys.name.startswith("fp8")
    if shares_scales and (spread.amax(1) > doubt * OUTLIER_SPREADS * spread.median(1).values).any():
        return "outlier channels in the keys"
    return (
        "large offsets in the keys" if (offset.abs().amax(1) > doubt * OFFSET_SPREADS * spread.mean(1)).any() else None
    )


def _warning(failures: dict[int, Failure]) -> str:
    found = failures.values()
    formats = " and ".join(dict.fromkeys(failure.format for failure in found))
    causes = ", ".join(dict.fromkeys(failure.cause for failure in found if failure.cause))
    text = (
        f"{formats} cannot hold this model's keys and values in {name_layers(failures)}: on this prompt, attention is "
        f"off by up to {max(failure.error for failure in found):.0%}{f' ({causes})' if causes else ''}."
    )
    remedy = next((name for name in REMEDIES if all(name in failure.remedies for failure in found)), None)
    if remedy is None:
        return f"{text} Use an unquantized cache."
    error = max(failure.remedies[remedy] for failure in found)
    return (
        f"{text} {remedy} holds them, within {error:.1%}: use --kv-cache-dtype {remedy}, or kv_cache_dtype='{remedy}'."
    )
