"""Compares a tiny model of every causal architecture in transformers with stock attention, and writes docs/models.md.

    python scripts/sweep_models.py              # all of them, in a few minutes
    python scripts/sweep_models.py llama gpt2   # only these, and nothing is written

Each is a random model of four layers in float32. Its logits must equal the stock ones in a padded batch, in beam
search, and over several chunks with a save and load between them, also under stock attention. As a control, a 4-bit
cache must move the median step's logits by more than the tolerance, and by more than `pack8` does.

Exits with 1 if any architecture is wrong.
"""

import contextlib
import logging
import sys
import textwrap
import warnings
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from support.architectures import EXACT, Verdict, judge  # noqa: E402

MEANINGS = {
    "fused": "The kernels read every attention layer.",
    "partly fused": "Some layers or steps read the cache dequantized.",
    "slow": "These save memory but take longer, since their own attention reads the cache dequantized.",
    "unquantized": "These keep their own cache, so only `auto` runs.",
    "no cache": "These store no keys, so only `auto` runs.",
    "refused": "`enable` says why, and leaves the model as it was.",
    "not built": "No tiny stock model ran, so nothing was compared.",
    "WRONG": "These differ from stock attention, or fail after `enable` accepted them.",
}


def listing(verdicts: list[Verdict]) -> list[str]:
    by_note: dict[str, list[str]] = {}
    for verdict in verdicts:
        # The reasons for a failure are for the console, not for the manual.
        note = "" if verdict.status in ("not built", "refused") else verdict.note
        by_note.setdefault(note, []).append(f"`{verdict.model_type}`")
    lines = (f"{f'**{note}**: ' if note else ''}{', '.join(names)}" for note, names in sorted(by_note.items()))
    return [textwrap.fill(line, 120, break_on_hyphens=False) for line in lines]


def page(verdicts: list[Verdict]) -> str:
    summary = (
        f"`python scripts/sweep_models.py` writes this page. It lists the {len(verdicts)} causal architectures of "
        f"transformers {transformers.__version__} by `model_type`. On an unquantized kvpack cache, a tiny random model "
        f"of each must give its stock logits within {EXACT:g} of their spread. `kvpack eval` measures what a format "
        "costs a trained model. Bold words name what a model has besides full attention."
    )
    paragraphs = ["# Supported models", textwrap.fill(summary, 120)]
    for status, meaning in MEANINGS.items():
        if some := [verdict for verdict in verdicts if verdict.status == status]:
            paragraphs += [f"## {status.capitalize()} ({len(some)})", meaning, *listing(some)]
    return "\n\n".join(paragraphs) + "\n"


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
