"""`kvpack methods`: the cache formats, their sizes, and where they run."""

import argparse
from typing import Any

from kvpack.backends.selection import BACKENDS, Request
from kvpack.cli.console.output import print_json, print_table, print_text
from kvpack.methods import CacheSpec, KVCacheQuantMethodBase, LayerFormat, available_methods
from kvpack.methods.by_head import Mix
from kvpack.methods.pages import EXACT_ROWS, PAGE_TOKENS
from kvpack.methods.spellings import ALIASES
from kvpack.planning.engines import sglang, vllm, vllm_pack
from kvpack.planning.quality import MEASURED_ON, mean_kl, quality_class
from kvpack.plumbing.text import one_line

EXAMPLE = "kvpack methods --json"

HEAD_DIM = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with each format's other spellings")


def run(args: argparse.Namespace) -> None:
    entries = [_describe(method) for method in (*available_methods(), Mix(4))]
    if args.json:
        print_json(entries)
        return
    rows = [
        [
            entry["name"],
            f"{entry['bits']:g}",
            "-" if entry["bits_per_value"] is None else f"{entry['bits_per_value']:.2f}",
            entry["quality"] or "-",
            ", ".join(entry["backends"]),
            ", ".join(entry["engines"]) or "-",
        ]
        for entry in entries
    ]
    print_table(["name", "bits", "with scales", "quality", "backends", "also in"], rows, left=(0, 3, 4, 5))
    print()
    for description in dict.fromkeys(entry["description"] for entry in entries if entry["description"]):
        names = ", ".join(entry["name"] for entry in entries if entry["description"] == description)
        print_text(f"{names}: {one_line(description)}", "  - ")
    print()
    print_text(f"Bits per value are at head size {HEAD_DIM}, without the pack formats' {EXACT_ROWS} exact tokens.")
    print_text(f"Quality was measured on {MEASURED_ON}; `kvpack eval` measures your model.")
    print_text("Combine them as KEYS/VALUES (pack4/pack2), by layer (pack3,0-1:int8) or by KV head (pack5+4+3).")
    print_text("A mix may have any size, as in mix3.5. `kvpack plan` tells what measuring it takes for a model.")
    print_text("llama.cpp runs every built-in format, and its own q8_0 and q4_0.")
    print_text("auto follows the checkpoint, and fit takes the most faithful format that fits.")


def _describe(method: KVCacheQuantMethodBase) -> dict[str, Any]:
    fits = not method.why_not(HEAD_DIM)
    width, stored = HEAD_DIM if fits else method.head_dim_multiple, LayerFormat(method, method)
    requests = [Request(stored, width, width, device_type) for device_type in ("cpu", "cuda")]
    page = method.page_bytes(width, "keys") + method.page_bytes(width, "values")
    from_plugin = {method.name: method.name} if vllm_pack.needs_plugin([stored]) else {}
    spellings = {"vllm": vllm.SPELLINGS | from_plugin, "sglang": sglang.SPELLINGS | from_plugin}
    return {
        "name": method.name,
        "bits": method.bits,
        "bits_per_value": 8 * page / (2 * PAGE_TOKENS * width) if fits else None,
        "quality": quality_class(
            mean_kl(CacheSpec(stored), model_dtype=method.name if method.family == "float" else "")
        ),
        "backends": [name for name, backend in BACKENDS.items() if not all(map(backend.why_not, requests))],
        "engines": {engine: names[method.name] for engine, names in spellings.items() if method.name in names},
        "aliases": [alias for alias, name in ALIASES.items() if name == method.name],
        "exact_rows": EXACT_ROWS if method.exact_rows else 0,
        "description": method.description,
    }
