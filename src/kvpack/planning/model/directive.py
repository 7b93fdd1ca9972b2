"""What a checkpoint asks its cache to be. Quantized weights alone ask for nothing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from kvpack.methods import CacheSpec, LayerFormat
from kvpack.methods.registry import KV_CACHE_QUANT_REGISTRY
from kvpack.methods.spellings import ALIASES, FOREIGN_FORMATS, normalized
from kvpack.planning.model.checkpoint import CONFIG, SIDECAR, Checkpoint
from kvpack.planning.model.layers import LayerGeometry
from kvpack.planning.model.section import Section
from kvpack.planning.model.text_config import nested_configs
from kvpack.plumbing.text import one_line, quoted

_LAYER_NUMBER = re.compile(r"(?:^|\b(?:layers?|h|blocks)\.)([0-9]{1,9})(?:\.|$)")
_OTHER_TOWERS = re.compile(r"\b(mtp|visual|vision\w*|audio\w*)\.")
_PRODUCERS = {"compressed-tensors": "compressed-tensors", "compressed_tensors": "compressed-tensors", "quark": "quark"}
_UNQUANTIZED = ("auto", "no_quant", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Wish:
    """A format as one file spells it, for all layers or for some."""

    name: str
    #: Why kvpack cannot store it, although it knows what is meant.
    unstorable: str | None = None
    static: bool = True
    per_head: bool = False
    by_layer: tuple[tuple[int, "Wish"], ...] = ()


@dataclass(frozen=True)
class Directive:
    producer: str | None = None
    #: The canonical name, or the checkpoint's own word for a format that is not ours. None if it asks for nothing.
    name: str | None = None
    #: Set if kvpack can store it.
    spec: CacheSpec | None = None
    unstorable: str | None = None
    #: The registry's error, if nobody knows the name.
    unknown: str | None = None
    file: str = CONFIG
    declares_scales: bool = False
    per_head_scales: bool = False
    notes: tuple[str, ...] = ()


def read_directive(checkpoint: Checkpoint, layers: tuple[LayerGeometry, ...], model_dtype: str) -> Directive:
    inline = quantization_section(checkpoint.config)
    from_config = _resolve(inline, CONFIG, layers, model_dtype)
    if checkpoint.sidecar is None:
        return from_config
    from_sidecar = _resolve(checkpoint.sidecar, SIDECAR, layers, model_dtype)
    chosen = from_config if from_config.name or (from_config.producer and not from_sidecar.name) else from_sidecar
    if inline is None or from_config.name == from_sidecar.name:
        return chosen
    asks = [one_line(found.name or "no cache format") for found in (from_config, from_sidecar)]
    note = f"The files disagree: {CONFIG} asks for {asks[0]}, and {SIDECAR} for {asks[1]}. {chosen.file} counts."
    return replace(chosen, notes=(note,))


def quantization_section(config: Section) -> Section | None:
    places = [(part, name) for name in ("quantization_config", "compression_config") for part in nested_configs(config)]
    found = [section for part, name in places if (section := part.section(name)) and section.values]
    return next((section for section in found if _mentions_cache(section)), found[0] if found else None)


def _mentions_cache(section: Section) -> bool:
    return any(part.find("kv_cache_scheme", "kv_cache_quant_algo") for part in (section, section.child("quantization")))


def _resolve(section: Section | None, file: str, layers: tuple[LayerGeometry, ...], model_dtype: str) -> Directive:
    if section is None:
        return Directive()
    producer = _producer(section, file)
    wish = _quark(section) if producer == "quark" else _wish(section, producer)
    if wish is not None and wish.name == "mixed_precision" and not wish.by_layer:
        wish = replace(wish, unstorable="it does not say which layer stores what")
    parts = [] if wish is None else [part for _, part in wish.by_layer] or [wish]
    if wish is None or all(part.name in _UNQUANTIZED for part in parts):
        return Directive(producer, file=file)
    found = Directive(
        producer,
        one_line(wish.name[:64]),
        file=file,
        declares_scales=any(part.static for part in parts),
        per_head_scales=any(part.per_head for part in parts),
    )
    if odd := next((part for part in parts if part.unstorable), None):
        return replace(found, name=one_line(odd.name[:64]), unstorable=odd.unstorable)
    try:
        formats = {name: LayerFormat.parse(name) for name in {part.name for part in parts} - {"auto", "no_quant"}}
    except ValueError as error:
        return replace(found, unknown=str(error))
    if not wish.by_layer:
        spec = CacheSpec(formats[wish.name])
    else:
        asked, plain = {index: formats.get(part.name) for index, part in wish.by_layer}, LayerFormat.parse(model_dtype)
        by_layer = [asked.get(index) or plain if layer.cached else None for index, layer in enumerate(layers)]
        if not any(entry and entry.quantized for entry in by_layer):
            return Directive(producer, file=file)
        spec = CacheSpec.from_layers(by_layer)
    return replace(found, name=spec.name, spec=spec)


def _producer(section: Section, file: str) -> str | None:
    method = section.word("quant_method") or ""
    if method.startswith("modelopt") or section.child("producer").word("name") == "modelopt" or file == SIDECAR:
        return "modelopt"
    if method == "fp8":
        return "autofp8"
    return _PRODUCERS.get(method) or ("compressed-tensors" if not method and section.find("config_groups") else None)


def _wish(section: Section, producer: str | None) -> Wish | None:
    places = (section.child("quantization"), section)
    mapped = next((part.section(key) for part in places if (key := part.find("kv_cache_quantized_layers"))), None)
    for name in ("kv_cache_scheme", "kv_cache_quant_algo"):
        for part in places:
            value = part.get(name)
            if value is None or value is False or value == {}:
                continue
            if isinstance(value, Mapping):
                return _scheme(part.child(name))
            if not isinstance(value, str):
                raise part.bad(name, value, "a name such as 'FP8', or null")
            if producer == "autofp8" and part.word(name) in ("static", "dynamic"):
                return Wish("fp8_e4m3", static=part.word(name) == "static")
            wish = _named(value)
            return _layer_map(mapped) if mapped and mapped.values and wish.name == "mixed_precision" else wish
    return _layer_map(mapped) if mapped and mapped.values else None


def _named(spelling: str) -> Wish:
    name = normalized(spelling)
    if pair := re.fullmatch(r"(\w{1,32})_k_(\w{1,32})_v", name):
        return _pair(_named(pair[1]), _named(pair[2]))
    if name == "int8":
        return Wish(name, "it was calibrated for one static scale, and kvpack's int8 has a scale for each token")
    if name in FOREIGN_FORMATS:
        return Wish(name, "kvpack has no format with its numerics")
    known = ALIASES.get(name, name)
    return Wish(known if known in (*_UNQUANTIZED, *KV_CACHE_QUANT_REGISTRY, "mixed_precision") else spelling.strip())


def _pair(keys: Wish, values: Wish) -> Wish:
    if keys.name == values.name:
        return replace(keys, unstorable=keys.unstorable or values.unstorable)
    return Wish(f"{keys.name}/{values.name}", keys.unstorable or values.unstorable)


def _layer_map(mapped: Section) -> Wish:
    by_layer = {}
    for path in mapped.values:
        number = _LAYER_NUMBER.search(path)
        if _OTHER_TOWERS.search(path):
            continue
        if number is None:
            return Wish("mixed_precision", f"its entry {quoted(path)} names no layer")
        if algorithm := mapped.word(path) or mapped.child(path).word("quant_algo", "kv_cache_quant_algo"):
            by_layer[int(number[1])] = _named(algorithm)
    return Wish("mixed_precision" if by_layer else "auto", by_layer=tuple(by_layer.items()))


def _scheme(scheme: Section) -> Wish:
    """The object that compressed-tensors writes, and ModelOpt in imitation of it."""
    kind, bits = scheme.word("type") or "int", scheme.count("num_bits") or 8
    strategy, group = scheme.word("strategy") or "tensor", scheme.count("group_size", minimum=-1)
    static = scheme.word("dynamic") == "local" or not scheme.flag("dynamic")
    name = {("float", 8): "fp8_e4m3", ("float", 4): "mxfp4" if group == 32 else "nvfp4"}.get((kind, bits))
    if kind not in ("int", "float"):
        return Wish(f"{kind}{bits}")
    if (kind, bits) == ("float", 16):
        return Wish("auto")
    if scheme.flag("symmetric") is False:
        return Wish(name or f"{kind}{bits}", "it has zero points, and kvpack's formats are symmetric")
    if name == "fp8_e4m3" and strategy in ("tensor", "attn_head"):
        return Wish(name, static=static, per_head=strategy == "attn_head")
    if name in ("nvfp4", "mxfp4") and group in (None, 16, 32):
        return Wish(name, static=static and name == "nvfp4")
    if (kind, bits) == ("int", 8):
        return Wish("int8", static=False) if strategy == "token" else _named("int8")
    return Wish(name or f"{kind}{bits}", f"kvpack has no such format with the strategy {quoted(strategy)}")


def _quark(section: Section) -> Wish | None:
    """Quark quantizes the cache as the output of the key and value projections."""
    groups = section.child("export").sequence("kv_cache_group") or ()
    patterns = [pattern.strip().lower() for pattern in groups[:16] if isinstance(pattern, str) and len(pattern) < 200]
    sides: dict[str, Wish] = {}
    for table in (section.child("kv_cache_quant_config"), section.child("layer_quant_config")):
        for path in table.values:
            output = table.child(path).child("output_tensors")
            if output.find("dtype") and any(fnmatchcase(path, pattern) for pattern in patterns):
                wish = replace(_named(str(output.get("dtype"))), static=not output.flag("is_dynamic"))
                if (qscheme := output.word("qscheme")) not in (None, "per_tensor"):
                    wish = replace(wish, unstorable=f"kvpack has no such format with the scheme {quoted(qscheme)}")
                sides.setdefault("values" if "v_proj" in path and "kv_proj" not in path else "keys", wish)
    found = [sides[side] for side in ("keys", "values") if side in sides]
    return _pair(found[0], found[-1]) if found else None
