"""A cache file that also knows its tokens and its model's weights, so that a later prompt can reuse it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig

from kvpack.cache.file import read_cache_file, refusal, write_cache_file
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.integrations.transformers.saving.contents import cache_from_file, cache_to_file
from kvpack.planning import Plan
from kvpack.plumbing.files import FilePath
from kvpack.plumbing.text import one_line, quoted

_ELSEWHERE = "name another file"


@dataclass(frozen=True)
class SavedPrompt:
    path: FilePath
    cache: PackedCache
    tokens: list[int]
    facts: dict[str, Any]

    @property
    def has_document(self) -> bool:
        return bool(self.facts.get("has_document"))

    def check_settings(self, plan: Plan) -> None:
        """Refuse a file whose keys were made in another way than these would be. This needs no weights."""
        for flag, wanted in _settings(plan).items():
            if (saved := self.facts.get(flag)) != wanted:
                advice = f"Pass that, or {_ELSEWHERE}"
                raise refusal(self.path, f"it was saved with {flag} {one_line(saved)[:200]}, not {wanted}. {advice}")

    def check_source(self, recipe: Recipe, fingerprint: str | None) -> None:
        if self.facts.get("weights") != fingerprint:
            owner = quoted(self.facts.get("model"))
            raise refusal(self.path, f"it was saved from another model, {owner}, whose weights differ; {_ELSEWHERE}")
        if self.facts.get("calibration") != _calibration_fingerprint(recipe):
            raise refusal(self.path, f"it was saved with other scales or calibration. Pass those, or {_ELSEWHERE}")


def save_prompt(
    path: FilePath, cache: PackedCache, tokens: list[int], recipe: Recipe, fingerprint: str, *, has_document: bool
) -> None:
    file = cache_to_file(cache)
    file.tensors["prompt.tokens"] = torch.tensor(tokens, dtype=torch.int32)
    file.contents["prompt"] = _settings(recipe.plan) | {
        "model": recipe.plan.checkpoint.name,
        "weights": fingerprint,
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
    return SavedPrompt(path, cache, tokens.tolist(), facts)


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
