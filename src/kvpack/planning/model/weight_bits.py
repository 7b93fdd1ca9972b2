"""How many bits a quantized checkpoint spends on each matrix: its schemes, what they target, and what they ignore."""

import re
import time
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from kvpack.planning.model.checkpoint import Checkpoint
from kvpack.planning.model.directive import quantization_section
from kvpack.planning.model.section import MAX_SIZE, Section, as_number
from kvpack.plumbing.text import quoted

_IGNORED = (
    *("ignore", "exclude", "exclude_modules", "ignored_layers"),
    *("modules_to_not_convert", "llm_int8_skip_modules"),
)
_LAYER = re.compile(r"(?:^|\.)(layers\.(?:([0-9]+)\.)?.*)")
_OTHER_TOWERS = re.compile(r"mtp|visual|vision|audio")
_SPELLINGS = {"feed_forward": "mlp", "block_sparse_moe": "mlp", "shared_experts": "shared_expert"}
_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "backbone.")
# A config's regular expression could take for ever: repeated groups and many wildcards are not tried.
_REPEATED_GROUP = re.compile(r"\)[*+{]")
_MOST_REPEATS, _MOST_SECONDS = 4, 2


class ModulePatterns:
    """Names, globs and regular expressions ("re:...") for modules. With `nested`, a name covers all that it holds."""

    def __init__(self, patterns: Iterable[Any], nested: bool = True) -> None:
        self._nested = nested
        #: By the layer that they name, because some checkpoints list thousands.
        self._globs: dict[str | None, set[str]] = {}
        self._expressions: list[str] = []
        self._seconds = 0.0
        for pattern in map(str, patterns):
            for theirs, ours in _SPELLINGS.items():
                pattern = pattern.replace(theirs, ours)
            if pattern.startswith("re:"):
                self._expressions.append(pattern[3:])
            elif not _OTHER_TOWERS.search(pattern):
                layer = _LAYER.search(pattern)
                glob = layer[1] if layer else pattern.removeprefix("language_model.").removeprefix("model.")
                self._globs.setdefault(layer[2] if layer else None, set()).add(glob)

    def __contains__(self, name: str) -> bool:
        start = time.thread_time()
        found = self._matches(name)
        self._seconds += time.thread_time() - start
        if self._seconds > _MOST_SECONDS:
            raise ValueError("The checkpoint's patterns of modules take too long to match.")
        return found

    def _matches(self, name: str) -> bool:
        layer = name.split(".")[1] if name.startswith("layers.") else None
        for glob in (*self._globs.get(None, ()), *self._globs.get(layer, ())):
            named = f".{glob}." in f".{name}." if self._nested else glob == name
            if named or ("*" in glob and fnmatchcase(f".{name}.", f"*.{glob}.*")):
                return True
        spellings = [name, *(prefix + name for prefix in _PREFIXES)]
        return any(pattern.match(spelling) for pattern in map(_compile, self._expressions) for spelling in spellings)


@lru_cache(maxsize=1024)
def _compile(expression: str) -> re.Pattern[str]:
    try:
        if not _REPEATED_GROUP.search(expression) and len(re.findall(r"[*+{]", expression)) <= _MOST_REPEATS:
            return re.compile(expression)
    except (re.error, OverflowError, RecursionError):
        pass
    raise ValueError(f"The pattern {quoted(expression)} cannot be matched.")


class WeightBits:
    def __init__(self, checkpoint: Checkpoint) -> None:
        #: Schemes for the modules that they name, and one for all other matrices of the layers.
        self._targeted: list[tuple[ModulePatterns, float]] = []
        self._general: float | None = None
        self._ignored = ModulePatterns(())
        mistral = checkpoint.config.child("quantization")
        for section in (checkpoint.sidecar, quantization_section(checkpoint.config), mistral):
            if section is not None and not self.quantized:
                self._read(section.merged(section.child("quantization").values))

    @property
    def quantized(self) -> bool:
        return bool(self._targeted or self._general)

    def of(self, name: str) -> float | None:
        """Bits for each weight of this matrix, with its share of the scales. None if it is not quantized."""
        if not self.quantized or name in self._ignored:
            return None
        general = None if name == "lm_head" else self._general
        return next((bits for targets, bits in self._targeted if name in targets), general)

    def _read(self, section: Section) -> None:
        nested = section.word("quant_method") not in ("compressed-tensors", "compressed_tensors")
        self._ignored = ModulePatterns((name for key in _IGNORED for name in section.sequence(key) or ()), nested)
        groups, by_module = section.child("config_groups"), section.child("quantized_layers")
        for group in map(groups.child, groups.values):
            targets = group.sequence("targets") or ["Linear"]
            if bits := _scheme_bits(group.child("weights")):
                self._targeted.append((ModulePatterns(targets), bits))
                self._general = bits if "linear" in (str(target).lower() for target in targets) else self._general
        modules: dict[float | None, list[str]] = {}
        for name in by_module.values:
            modules.setdefault(_scheme_bits(by_module.child(name)), []).append(name)
        self._targeted += [(ModulePatterns(names), bits) for bits, names in modules.items() if bits]
        if not self.quantized:
            self._general = _scheme_bits(section.child("global_quant_config").child("weight")) or _scheme_bits(section)


def _scheme_bits(scheme: Section) -> float | None:
    words = " ".join(filter(None, map(scheme.word, ("quant_algo", "dtype", "qformat_weight", "quant_method"))))
    four = scheme.get("load_in_4bit") is True or any(word in words for word in ("fp4", "int4", "w4", "mixed"))
    eight = scheme.get("load_in_8bit") is True or "8" in words
    stated = as_number(scheme.get("num_bits", "bits", "w_bit"), default=0)
    bits = stated if 0 < stated <= 32 else 4 if four else 8 if eight else None
    if bits is None or bits >= 8:
        return bits
    # A group has a byte of scale in the float formats, and a 16-bit scale with a zero point in the integer ones.
    floats = "fp4" in words or scheme.word("type") == "float"
    usual = 32 if "mxfp4" in words else 16 if floats else 64
    group = as_number(scheme.get("group_size"), default=usual)
    if group in (0, -1):  # one scale for a whole row
        return bits
    return bits + (8 if floats else 16 + bits) / (group if 1 <= group <= MAX_SIZE else usual)
