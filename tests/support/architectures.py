"""Compares a tiny model of one architecture, with kvpack, against the same model with stock attention."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import DynamicCache

import kvpack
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
        expected = _observe(model, None)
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
    actual = _observe(model, "float32")
    for mode, logits in expected.items():
        assert difference(actual[mode], logits) < EXACT, f"{mode}: off by {difference(actual[mode], logits):.2g}"
    packed = [layer for layer in plan.layers if layer.format is not None]
    if packed:
        kvpack.enable(model, "pack8")
        close = difference(_chunks(model, "pack8"), expected["chunks"])
        # The control: if four bits without exact rows changed nothing, the comparison above could not fail.
        coarse = difference(_chunks(model, "fp4_mx_block16"), expected["chunks"])
        assert coarse > EXACT, f"a 4-bit cache changes the logits by only {coarse:.2g}"
        assert close < coarse, f"pack8 is off by {close:.2g}, and 4 bits by {coarse:.2g}"
    kvpack.disable(model)
    assert difference(_chunks(model, "float32"), expected["chunks"]) < EXACT, "wrong under stock attention"

    cached = [layer for layer in plan.layers if layer.geometry.cached]
    fused = [layer for layer in packed if layer.backend != "torch"]
    if not packed:
        return Verdict(model_type, "unquantized" if cached else "no cache")
    status = "fused" if len(fused) == len(cached) else "partly fused" if fused else "slow"
    return Verdict(model_type, status, _features(plan) + " " + " ".join(plan.warnings))


def _observe(model, kv_cache_dtype):
    ids, mask = token_ids(2, PROMPT), torch.ones(2, PROMPT, dtype=torch.long)
    mask[1, :PADDING] = 0
    seen = {"padded batch": _generate(model, ids, mask)}
    # Some stock models cannot do these, and then there is nothing to compare with.
    for mode, run in (
        ("beams", lambda: _generate(model, ids[:1], mask[:1], num_beams=2)),
        ("chunks", lambda: _chunks(model, kv_cache_dtype)),
    ):
        seen[mode] = run()
    return seen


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
    return ", ".join(sorted(kinds))


def _line(error):
    return " ".join(str(error).split())[:300] or type(error).__name__
