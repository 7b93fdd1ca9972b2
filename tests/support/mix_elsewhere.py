"""The parts of the SGLang tests that need a newer transformers than SGLang's. They run in .venv."""

import sys

import torch
from transformers import AutoModelForCausalLM

import kvpack
from kvpack.measuring.mixes.checkpoints import measure_mix
from kvpack.methods import write_plan_file


def measure(model, plan_file=None):
    spec = measure_mix(plan := kvpack.plan(model, "cpu", "mix4", dtype="float32", log=False))
    if plan_file:
        write_plan_file(plan_file, spec.name, plan.cache_shapes, statistics=spec.statistics)


@torch.no_grad()
def score(name, path, last):
    """Replaces the file's token ids by the log-probabilities of their last positions: exact, and under `enable`."""
    ids, model = torch.load(path), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    exact = torch.cat([model(row[None], logits_to_keep=int(last)).logits for row in ids])
    kvpack.enable(model, "mix4")
    first = ids.shape[1] - int(last) + 1
    steps = [model(ids[:, :first], use_cache=True, logits_to_keep=1)]
    steps += [model(token, past_key_values=steps[0].past_key_values) for token in ids[:, first:].split(1, 1)]
    torch.save([exact.log_softmax(-1), torch.cat([step.logits for step in steps], 1).log_softmax(-1)], path)


if __name__ == "__main__":
    {"measure": measure, "score": score}[sys.argv[1]](*sys.argv[2:])
