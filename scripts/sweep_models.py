"""Compares a tiny model of every causal architecture in transformers with stock attention, and writes docs/models.md.

    python scripts/sweep_models.py              # all of them, in a few minutes
    python scripts/sweep_models.py llama gpt2   # only these, and nothing is written

Exits with 1 if any architecture is wrong.
"""

import contextlib
import logging
import sys
import textwrap
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from support.architectures import EXACT, PROMPT, Verdict, judge  # noqa: E402

MEANINGS = {
    "fused": "Every attention layer is packed, and the kernels read it.",
    "partly fused": "Every attention layer is packed. Some layers or some steps read it dequantized.",
    "slow": "Packed, but the model's own attention reads it dequantized at every step: less memory, more time.",
    "unquantized": "The model keeps its own cache, or none. `auto` runs, and `enable` refuses a quantized format.",
    "no cache": "No layer stores keys and values. `auto` runs, and `enable` refuses a quantized format.",
    "refused": "`enable` raises a ValueError and leaves the model as it was.",
    "not built": "No tiny stock model could be built or run, so nothing was compared.",
    "WRONG": "Differs from stock attention, or fails after `enable` accepted it.",
}
METHOD = f"""\
Each is a random model of four layers in float32. With an unquantized kvpack cache, its logits must equal the stock
ones within {EXACT:g} of their spread: in a padded batch of {PROMPT} tokens, in beam search, and over several chunks
with a save and load between them. They must also do so under stock attention. As a control, a 4-bit cache must move
the median step's logits by more than that, and by more than `pack8` does. This checks the plumbing, with the
features that the architecture's default config turns on. What a format costs a trained model is measured by `kvpack
eval`."""

FEATURES = """\
The notes name what a model has besides full attention: `sliding` or `chunked` windows, learned `sinks`, layers with
`shared` keys, `recurrent` layers, `cross`-attention, or MLA's `latent`. A slow model has no attention interface, or
changes its keys or scores in a way that the kernels do not: it adds a bias, or splits or rounds them itself."""


def listing(verdicts: list[Verdict]) -> list[str]:
    by_note: dict[str, list[str]] = {}
    for verdict in verdicts:
        # Why a stock model did not build is for the console, not for the manual.
        by_note.setdefault("" if verdict.status == "not built" else verdict.note, []).append(f"`{verdict.model_type}`")
    if list(by_note) == [""]:
        return [", ".join(by_note[""])]
    rows = [f"| {note.replace('|', '/') or 'plain'} | {', '.join(names)} |" for note, names in sorted(by_note.items())]
    return ["| Notes | Architectures |", "|---|---|", *rows]


def page(verdicts: list[Verdict]) -> str:
    counts = Counter(verdict.status for verdict in verdicts)
    versions = f"transformers {transformers.__version__} and torch {torch.__version__.partition('+')[0]}"
    summary = (
        f"`python scripts/sweep_models.py` writes this page. It covers the {len(verdicts)} causal architectures of "
        f"{versions} on a CPU, by `model_type`; {counts['WRONG'] or 'none'} gave wrong output."
    )
    lines = ["# Supported models", "", textwrap.fill(summary, 120), "", textwrap.fill(METHOD, 120), ""]
    lines += ["| Result | Architectures | Meaning |", "|---|---:|---|"]
    lines += [f"| {status} | {counts[status]} | {meaning} |" for status, meaning in MEANINGS.items() if counts[status]]
    lines += ["", FEATURES]
    for status in filter(counts.get, MEANINGS):
        lines += ["", f"## {status.capitalize()}", "", *listing([each for each in verdicts if each.status == status])]
    return "\n".join(lines) + "\n"


def main(chosen: list[str]) -> int:
    if unknown := set(chosen) - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        sys.exit(f"No causal architecture has the model_type {min(unknown)!r}. Try 'llama'.")
    warnings.simplefilter("ignore")
    for name in ("transformers", "kvpack"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    verdicts = []
    for model_type in chosen or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with contextlib.redirect_stdout(None):
            verdicts.append(verdict := judge(model_type))
        print(f"{model_type:32} {verdict.status:13} {verdict.note}", flush=True)
    if not chosen:
        (ROOT / "docs" / "models.md").write_text(page(verdicts))
    return any(verdict.status == "WRONG" for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
