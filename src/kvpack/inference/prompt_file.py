"""A cache file that also knows its tokens and its model's weights, so that a later prompt can reuse it."""

from __future__ import annotations

import copy
import hashlib
import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from kvpack.cache.file import read_cache_file, refusal, write_cache_file
from kvpack.inference.prompts import read_prompt
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.integrations.transformers.saving.contents import cache_from_file, cache_to_file
from kvpack.integrations.transformers.saving.identity import settings_of
from kvpack.methods.pages import SINK_TOKENS
from kvpack.planning import Plan
from kvpack.plumbing.files import FilePath
from kvpack.plumbing.text import one_line, quoted
from kvpack.weights.fingerprint import summed_fingerprint, weights_fingerprint

_ELSEWHERE = "name another file"
#: How many times a cache's error may be larger in the rotated half of a row than in the other half.
_ROTATED_MARGIN = 4


@dataclass(frozen=True)
class SavedPrompt:
    path: FilePath
    cache: PackedCache
    tokens: list[int]
    facts: dict[str, Any]
    version: int

    @property
    def can_be_checked(self) -> bool:
        """Version 1 records no rotary scaling. Only reading its last token again shows that."""
        return self.version > 1 or self.cache.can_crop(1)

    @property
    def has_document(self) -> bool:
        return bool(self.facts.get("has_document"))

    def check_settings(self, plan: Plan) -> None:
        """Refuse a file whose keys were made in another way than these would be. This needs no weights."""
        for flag, wanted in _settings(plan).items():
            if (saved := self.facts.get(flag)) != wanted:
                advice = f"Pass that, or {_ELSEWHERE}"
                raise refusal(self.path, f"it was saved with {flag} {one_line(saved)[:200]}, not {wanted}. {advice}")

    def check_source(self, model: Any, recipe: Recipe, fingerprint: str) -> None:
        has_hash = "weights_sha256" in self.facts
        if self.facts.get("weights_sha256" if has_hash else "weights") != (
            fingerprint if has_hash else summed_fingerprint(model)
        ):
            owner = quoted(self.facts.get("model"))
            raise refusal(self.path, f"it was saved from another model, {owner}, whose weights differ; {_ELSEWHERE}")
        if self.facts.get("calibration") != _calibration_fingerprint(recipe):
            raise refusal(self.path, f"it was saved with other scales or calibration. Pass those, or {_ELSEWHERE}")
        if not has_hash and not self._is_reproduced(model):
            cause = "this model gives other keys for its tokens, so a weight or the rotary scaling differs"
            raise refusal(self.path, f"it was saved from another model: {cause}; {_ELSEWHERE}")

    def _is_reproduced(self, model: Any) -> bool:
        """The first rows show the weights, and the last one shows how far positions rotate."""
        rounding = 0.01 if model.dtype == torch.float32 else 0.1
        again = PackedCache(model.config, self.cache.recipe)
        read_prompt(model, torch.tensor([self.tokens[:SINK_TOKENS]]), again)
        for saved, new in zip(self.cache.packed_layers, again.packed_layers, strict=True):
            if not saved.first_column() and max(_errors(saved, new, slice(SINK_TOKENS))) > rounding:
                return False
        if not self.cache.can_crop(1):
            return True
        (again := copy.deepcopy(self.cache)).crop(-1)
        read_prompt(model, torch.tensor([self.tokens[-1:]]), again)
        for saved, new in zip(self.cache.packed_layers, again.packed_layers, strict=True):
            # The token now sees a quantized past, which moves both halves of its row. A latent's values are rotated.
            rotated, plain = _errors(saved, new, slice(-1, None))[:: -1 if new.store and new.store.config.latent else 1]
            if rotated > rounding + _ROTATED_MARGIN * plain:
                return False
        return True


def save_prompt(
    path: FilePath, cache: PackedCache, tokens: list[int], recipe: Recipe, fingerprint: str, *, has_document: bool
) -> None:
    file = cache_to_file(cache)
    file.tensors["prompt.tokens"] = torch.tensor(tokens, dtype=torch.int32)
    file.contents["prompt"] = _settings(recipe.plan) | {
        "model": recipe.plan.checkpoint.name,
        "weights_sha256": fingerprint,
        "calibration": _calibration_fingerprint(recipe),
        "has_document": has_document,
    }
    write_cache_file(path, file)


def load_prompt(path: FilePath, config: PreTrainedConfig, device: torch.device) -> SavedPrompt:
    file = read_cache_file(path)
    cache = cache_from_file(PackedCache, file, path, config, device)
    tokens, facts = file.tensors.get("prompt.tokens"), file.contents.get("prompt")
    if tokens is None or not isinstance(facts, dict):
        raise refusal(path, f"it holds no token ids, since `kvpack generate` did not write it; {_ELSEWHERE}")
    if tokens.shape != (int(cache.get_seq_length()),) or cache.batch_size > 1:
        raise refusal(path, "it is corrupted: its token ids do not match its cache")
    return SavedPrompt(path, cache, tokens.tolist(), facts, file.version)


def identity_of(model: Any, recipe: Recipe) -> str:
    """All that a cache's bytes depend on, but its tokens and frozen statistics."""
    formats = [layer.format and layer.format.name for layer in recipe.plan.layers]
    facts = weights_fingerprint(model), settings_of(model.config), recipe.plan.model_dtype, formats
    return json.dumps([*facts, _calibration_fingerprint(recipe)], sort_keys=True)


def _errors(saved: Any, new: Any, rows: slice) -> list[float]:
    """Relative, of two layers' keys and of their values."""

    def error(held: Tensor, wanted: Tensor) -> float:
        held, wanted = held[:, :, rows].float().cpu(), wanted[:, :, rows].float().cpu()
        return float((held - wanted).norm() / wanted.norm().clamp(min=1e-20))

    return list(map(error, saved.store.dequantize(), new.store.dequantize())) if new.store else [0, 0]


def _settings(plan: Plan) -> dict[str, str]:
    return {"--dtype": plan.model_dtype, "--kv-cache-dtype": plan.kv_cache_dtype}


def _calibration_fingerprint(recipe: Recipe) -> str:
    digest = hashlib.sha256()
    for layer in recipe.calibration:
        # Frozen statistics belong to a mix. They are in the file, and so need not be measured alike again.
        statistics = () if layer.frozen else (layer.balance, layer.query_moment)
        for part in (layer.key_scale, layer.value_scale, *statistics):
            if part is not None:
                digest.update(torch.as_tensor(part, dtype=torch.float32).detach().cpu().numpy().tobytes())
    return digest.hexdigest()
