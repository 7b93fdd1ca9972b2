"""Other names for our formats, and what to say about names that are not ours."""

import re

#: Only spellings with the same numerics belong here.
ALIASES = {
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
    **dict.fromkeys(("fp8", "e4m3", "fp8_e4m3fn", "float8_e4m3", "float8_e4m3fn"), "fp8_e4m3"),
    **dict.fromkeys(("e5m2", "float8_e5m2"), "fp8_e5m2"),
    "int8_per_token_head": "int8",
}

DEPRECATED = {"fp4_e2m1": "fp4_mx_block16"}

#: Formats of vLLM, SGLang, ModelOpt and llama.cpp that round differently from all of ours, and our closest one.
FOREIGN_FORMATS = {
    **dict.fromkeys(("fp8_inc", "fp8_per_token_head", "fp8_ds_mla", "mxfp8", "cpu_fp8_e4m3"), "fp8_e4m3"),
    **dict.fromkeys(("fp8_e4m3fnuz", "float8_e4m3fnuz"), "fp8_e4m3"),
    **dict.fromkeys(("nvfp4_4over6", "nvfp4_ds_mla", "nvfp4_affine", "fp4_e4m3_block16"), "nvfp4"),
    **dict.fromkeys(("nvfp4_swa_fp8", "nvfp4_4over6_swa_fp8"), "nvfp4"),
    **dict.fromkeys(("mxfp4_mla", "ultraquant_4bit"), "mxfp4"),
    **dict.fromkeys(("int4", "int4_per_token_head", "turboquant_4bit_nc", "q4_0", "q4_1", "iq4_nl"), "pack4"),
    **dict.fromkeys(("q5_0", "q5_1"), "pack5"),
    **dict.fromkeys(("turboquant_3bit_nc", "octave_k3v3", "octave_k3v3_compact"), "pack3"),
    **dict.fromkeys(("turboquant_k3v4_nc", "octave_k3v4"), "pack3/pack4"),
    "turboquant_k8v4": "pack8/pack4",
    "q8_0": "int8",
}

_WEIGHT_METHODS = (
    *("awq", "auto_awq", "gptq", "auto_gptq", "marlin", "bitsandbytes", "bnb", "nf4", "gguf", "ggml", "exl2", "exl3"),
    *("aqlm", "eetq", "hqq", "quanto", "torchao", "smoothquant", "squeezellm", "auto_round", "autoround", "bitnet"),
    *("compressed_tensors", "modelopt", "quark", "fbgemm", "autofp8", "w4a16", "w8a8", "w8a16", "w4a8", "w4a4"),
    *("moe_wna16", "experts_int8", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"),
)

#: A number of bits, as in "4", "4bit", "Q4", "int3", "kv8" or "pack7".
_WIDTH = re.compile(
    r"(?:q|iq|i|u?int|kv|kivi|turbo|tq|pack|packed)?_?([0-9]{1,2}(?:\.[0-9]+)?)_?(?:b|bits?|bpw)?(?:_[01])?"
)
_BY_WIDTH = {**{bits: f"pack{bits}" for bits in (2, 3, 4, 5, 6, 8)}, 16: "bfloat16", 32: "float32"}
_MEANINGS = {
    "auto": ("none", "off", "no", "default", "native", "unquantized", "full", "model"),
    "fit": ("best", "max", "recommended"),
    "pack4": ("pack", "quantized", "quant", "on", "turboquant", "kivi"),
    "nvfp4": ("fp4", "float4", "e2m1"),
    "fp8_e4m3": ("float8", "f8"),
    "int8": ("i8", "uint8", "qint8"),
    "mix4": ("mix", "mixed"),
}


def normalized(name: str) -> str:
    """Letter case, spaces, hyphens and a `torch.` prefix carry no meaning."""
    return "".join(name.split()).lower().replace("-", "_").removeprefix("torch.")


def advice(spelling: str, available: list[str]) -> str:
    """One sentence for someone who asked for a normalized name that is not available."""
    if spelling == "auto":
        return "'auto' stands alone, and needs a model to decide on: pass it to plan() or enable(), or name a format."
    if spelling == "fit":
        return "'fit' stands alone, and needs a model and a context: pass it to plan() or enable(), or name a format."
    if any(f"{spelling}_".startswith(f"{method}_") for method in _WEIGHT_METHODS):
        return (
            "That is a weight quantization method, not a cache format: weights are quantized in the checkpoint, "
            "and the cache format is chosen separately, such as 'int8' or 'pack4'."
        )
    if spelling in FOREIGN_FORMATS:
        ours = FOREIGN_FORMATS[spelling]
        return f"That is another tool's format, and none here has its numerics. The nearest is '{ours}'."
    if nearest := _nearest_in_meaning(spelling[:64]):
        return f"Did you mean '{nearest}'?"
    from difflib import get_close_matches

    # A slip of the fingers keeps the digits, and they are most of a format's meaning.
    names, digits = [*available, *ALIASES, "auto", "fit", "mix4"], re.findall("[0-9]+", spelling)
    alike = [name for name in names if re.findall("[0-9]+", name) == digits]
    for candidates, cutoff in ((alike, 0.5), (names, 0.0)):
        if close := get_close_matches(spelling[:64], candidates, n=1, cutoff=cutoff):
            break
    return f"Did you mean '{ALIASES.get(close[0], close[0])}'?"


def _nearest_in_meaning(spelling: str) -> str | None:
    if word := next((name for name, words in _MEANINGS.items() if spelling in words), None):
        return word
    if sides := re.fullmatch(r"k([0-9]{1,2})_?v([0-9]{1,2})", spelling):
        return "/".join(dict.fromkeys(_nearest_width(int(bits)) for bits in sides.groups()))
    width = _WIDTH.fullmatch(spelling)
    return _nearest_width(float(width[1])) if width else None


def _nearest_width(bits: float) -> str:
    if 2 < bits < 8 and bits % 1:
        return f"mix{round(bits, 3):g}"
    return _BY_WIDTH[min(_BY_WIDTH, key=lambda width: (abs(width - bits), -width))]
