"""Compares a tiny model of one architecture, with kvpack, against the same model with stock attention."""

import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from transformers import DynamicCache

import kvpack
from kvpack.cache.model import ModelCache
from support.tiny_models import tiny_model, token_ids

PROMPT, PADDING, NEW = 140, 37, 4
#: The largest difference of logits, over their spread, that counts as rounding in float32.
EXACT = 2e-3


@dataclass
class Verdict:
    model_type: str
    #: fused, partly fused, slow, unquantized, no cache, refused, not built, or WRONG
    status: str
    note: str = ""


def judge(model_type):
    try:
        model = tiny_model(model_type)
        expected = _stock_logits(model)
    except Exception as error:
        return Verdict(model_type, "not built", _line(error))
    try:
        plan = kvpack.enable(model, "float32")
    except ValueError as error:
        return Verdict(model_type, "refused", _line(error))
    try:
        return _compare(model_type, model, plan, expected)
    except Exception as error:
        return Verdict(model_type, "WRONG", f"{type(error).__name__}: {_line(error)}")


def difference(actual, expected):
    finite = expected.isfinite()
    return float((actual - expected)[finite].abs().max() / expected[finite].std())


def _compare(model_type, model, plan, expected):
    modes, packed = _modes(model), [layer for layer in plan.layers if layer.format is not None]
    cached = [layer for layer in plan.layers if layer.geometry.cached]

    def off(mode, kv_cache_dtype):
        return difference(modes[mode](kv_cache_dtype), expected[mode])

    fused = {layer.index for layer in packed if layer.backend != "torch"}
    notes = _features(plan) + [f"stock cannot run {mode}" for mode in modes if mode not in expected]
    for mode in expected:
        with mock.patch.object(ModelCache, "read", autospec=True, side_effect=ModelCache.read) as slow:
            assert (error := off(mode, "float32" if packed else None)) < EXACT, f"{mode}: off by {error:.2g}"
        if fused & {call.args[1] for call in slow.call_args_list}:
            notes.append(f"slow in {mode}")
    if not packed:
        return Verdict(model_type, "unquantized" if cached else "no cache")

    mode, errors = list(expected)[-1 if "chunks" in expected else 0], {}
    for kv_cache_dtype in ("pack8", "fp4_mx_block16"):
        kvpack.enable(model, kv_cache_dtype)
        # The median step, since a random mixture of experts can jump at one step under any rounding.
        steps = map(difference, modes[mode](kv_cache_dtype), expected[mode])
        errors[kv_cache_dtype] = statistics.median(steps)
    # The control: if four bits without exact rows changed nothing, the comparisons above could not fail.
    assert errors["fp4_mx_block16"] > max(EXACT, errors["pack8"]), f"the errors are out of order: {errors}"
    kvpack.disable(model)
    assert (error := off(mode, "float32")) < EXACT, f"under stock attention: off by {error:.2g}"

    always = len(fused) == len(cached) and not any(note.startswith("slow") for note in notes)
    status = "fused" if always else "partly fused" if fused else "slow"
    return Verdict(model_type, status, ", ".join(notes))


def _modes(model):
    """Each takes the format of the cache to make, or None for the stock one."""
    ids, mask = token_ids(2, PROMPT), torch.ones(2, PROMPT, dtype=torch.long)
    if model.config.model_type != "git":  # without an image, its own mask slides off the padding
        mask[1, :PADDING] = 0
    return {
        "padded batch": lambda _: _generate(model, ids, mask),
        "beams": lambda _: _generate(model, ids[:1], mask[:1], num_beams=2),
        "chunks": lambda kv_cache_dtype: _chunks(model, kv_cache_dtype),
    }


def _stock_logits(model):
    """Of the modes that the stock model can run."""
    logits, errors = {}, []
    for mode, run in _modes(model).items():
        try:
            logits[mode] = run(None)
        except Exception as error:
            errors.append(error)
    if not logits:
        raise errors[0]
    return logits


def _generate(model, ids, mask, **options):
    options |= {"max_new_tokens": NEW, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(input_ids=ids, attention_mask=mask, use_cache=True, **options).logits)


@torch.no_grad()
def _chunks(model, kv_cache_dtype):
    """A prompt, a trip through a file, a second chunk and single steps."""
    config = model.config
    cache = DynamicCache(config=config) if kv_cache_dtype is None else kvpack.PackedCache(config, kv_cache_dtype)
    first, *rest = token_ids(1, PROMPT + 42).split([PROMPT, 40, 1, 1], 1)
    logits = [model(input_ids=first, cache=cache, use_cache=True).logits[:, -1]]
    if kv_cache_dtype is not None:
        with tempfile.TemporaryDirectory() as folder:
            cache.save(Path(folder, "cache"))
            cache = kvpack.PackedCache.load(Path(folder, "cache"), config)
    return torch.cat(logits + [model(input_ids=ids, cache=cache, use_cache=True).logits[:, -1] for ids in rest])


def _features(plan):
    kinds = {layer.geometry.kind for layer in plan.layers} - {"full", "none"}
    kinds |= {name for name in ("latent", "sinks") for layer in plan.layers if getattr(layer.geometry, name)}
    return sorted(kinds)


def _line(error):
    return " ".join(str(error).split())[:300] or type(error).__name__
