"""The size of weights that no file tells: those of the model that transformers builds from the config, on no memory.

Only this part of planning needs torch and transformers. It loads them when it is called, if they are installed.
"""

import copy
import re
import warnings
from fnmatch import translate
from typing import Any

from kvpack.planning.model.checkpoint import Checkpoint
from kvpack.planning.model.directive import quantization_section
from kvpack.planning.model.section import MAX_SIZE, Section, as_number
from kvpack.planning.model.text_config import class_defaults

_IGNORED = ("ignore", "exclude", "exclude_modules", "ignored_layers", "modules_to_not_convert", "llm_int8_skip_modules")
_LEFT_OUT = ("auto_map", "quantization_config", "compression_config", "attn_implementation", "_attn_implementation")
_LANGUAGE_LAYER = re.compile(r"(?!.*(?:vis|audio|mtp)).*?\b((?:layers|h|blocks)\..*)")
#: A repeated group or many wildcards could take for ever to match.
_SLOW_PATTERN = re.compile(r"\)[*+{]|([*+{][^*+{]*){5}")


def count_bytes(checkpoint: Checkpoint, plain_bytes: int) -> int | None:
    """None if transformers does not know the model, or if its matrices are quantized in several ways."""
    bits, family = weight_bits(checkpoint), checkpoint.config.word("model_type")
    if family not in class_defaults() or len(bits) > 1 or 0 in bits:
        return None
    try:
        ignored, total = _ignored(checkpoint), 0.0
        for name, weight in _build(checkpoint.config).named_parameters():
            # Experts are one tensor here, and a module each in the checkpoint.
            module = re.sub(r"experts\.(gate_)?", "experts.0.", name) if weight.ndim == 3 else name.rpartition(".")[0]
            is_matrix = weight.ndim == 2 + (".experts." in name and weight.ndim == 3) and _LANGUAGE_LAYER.match(name)
            quantized = bits and is_matrix and not any(pattern.match(module) for pattern in ignored)
            total += weight.numel() * (max(bits) / 8 if quantized else plain_bytes)
    except Exception:  # a config can fail in any of a model's own checks, and the plan stands without this
        return None
    return int(total)


def _build(config: Section) -> Any:
    import torch
    import transformers

    values = copy.deepcopy({key: value for key, value in config.original.items() if key not in _LEFT_OUT})
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(), torch.device("meta"):
            warnings.simplefilter("ignore")
            built = transformers.CONFIG_MAPPING[config.word("model_type") or ""].from_dict(values)
            with_images = type(built) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            maker = transformers.AutoModelForImageTextToText if with_images else transformers.AutoModelForCausalLM
            return maker.from_config(built, trust_remote_code=False, attn_implementation="eager")
    finally:
        transformers.logging.set_verbosity(verbosity)


def _sections(checkpoint: Checkpoint) -> list[Section]:
    found = (checkpoint.sidecar, quantization_section(checkpoint.config), checkpoint.config.child("quantization"))
    return [section.merged(section.child("quantization").values) for section in found if section and section.values]


def _ignored(checkpoint: Checkpoint) -> list[re.Pattern[str]]:
    """A name or a glob counts from its layer's number on, because the prefixes differ from transformers' own."""
    patterns = []
    for section in _sections(checkpoint):
        inside = "" if section.find("config_groups") and section.word("quant_method") != "modelopt" else r"(\..*)?"
        for name in {str(name) for key in _IGNORED for name in section.sequence(key) or ()}:
            layer = _LANGUAGE_LAYER.match(name)
            if _SLOW_PATTERN.search(name):
                raise ValueError(name)
            glob = r"(.*\.)?" + translate(layer[1] if layer else name)[:-2] + inside + "$"
            patterns.append(re.compile(name[3:] if name.startswith("re:") else glob))
    return patterns


def weight_bits(checkpoint: Checkpoint) -> set[float]:
    """Of each of the checkpoint's schemes, with its scales, and zero for one that does not say. Empty without any."""
    for section in _sections(checkpoint):
        groups, by_module = section.child("config_groups"), section.child("quantized_layers")
        schemes = [groups.child(name).child("weights") for name in groups.values]
        schemes += [*map(by_module.child, by_module.values), section.child("global_quant_config").child("weight")]
        if bits := {_scheme_bits(scheme) for scheme in schemes if scheme.values} or {_scheme_bits(section)} - {0}:
            return bits
    return {0 for section in _sections(checkpoint) if not any("kv_cache" in key for key in section.values)}


def _scheme_bits(scheme: Section) -> float:
    words = " ".join(filter(None, map(scheme.word, ("quant_algo", "dtype", "qformat_weight", "quant_method"))))
    four = scheme.get("load_in_4bit") is True or any(word in words for word in ("fp4", "int4", "w4"))
    stated = as_number(scheme.get("num_bits", "bits", "w_bit"), default=0)
    bits = stated if 0 < stated <= 32 else 4 if four else 8 * (scheme.get("load_in_8bit") is True or "8" in words)
    # A group has a byte of scale in the float formats, and a 16-bit scale with a zero point in the integer ones.
    floats = "fp4" in words or scheme.word("type") == "float"
    group = as_number(scheme.get("group_size"), default=32 if "mxfp4" in words else 16 if floats else 64)
    return bits + (8 if floats else 16 + bits) / group if 0 < bits < 8 and 1 <= group <= MAX_SIZE else bits
