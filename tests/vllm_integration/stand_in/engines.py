"""Starts vLLM for the tests, and reads its next-token distributions."""

import gc
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from vllm import LLM, SamplingParams

import kvpack

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(kvpack.__file__).parent / "evaluation/texts/held_out.txt"
VOCABULARY = 256
#: The most KL at any token of a tiny model in pack8. Rounding reaches 0.002, and a hit without its first 4 rows 0.3.
CLOSE = 0.01
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2**26,
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "enable_trace_replay": True,
    "disable_log_stats": False,
}


def tiny_model(folder, family="Llama", **changes):
    """Random weights, large enough that attention decides the output. Its heads divide by two."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings = {**sizes, "num_hidden_layers": 2, "head_dim": 64, "max_position_embeddings": 2048, **changes}
    config = getattr(transformers, f"{family}Config")(vocab_size=VOCABULARY, initializer_range=0.12, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def random_tokens(count):
    return torch.randint(3, VOCABULARY, (count,)).tolist()


@contextmanager
def engine(model, kv_cache_dtype, **options):
    llm = LLM(str(model), kv_cache_dtype=kv_cache_dtype, skip_tokenizer_init=model != SMOL, **OPTIONS | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm.llm_engine
        gc.collect()


def worker_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker


def metric(llm, name):
    return sum(entry.value for entry in llm.get_metrics() if entry.name == f"vllm:{name}")


def force(llm, cases, **options):
    """Each case is a prompt, and the tokens that its answer is made to consist of."""
    settings = [
        SamplingParams(
            max_tokens=len(answer), trace_decode_token_ids=answer, ignore_eos=True, detokenize=False, **options
        )
        for _, answer in cases
    ]
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt, _ in cases], settings, use_tqdm=False)
    assert [list(output.outputs[0].token_ids) for output in outputs] == [answer for _, answer in cases]
    return outputs


def distributions(llm, cases):
    """For each case, log-probabilities [answer, vocabulary] and the length of its prefix hit."""
    runner, seen = worker_of(llm).model_runner, defaultdict(dict)
    sampler = runner.sampler

    class Recording(type(sampler)):
        def __call__(self, logits, batch):
            for request, length, row in zip(batch.req_ids, batch.seq_lens.tolist(), logits, strict=True):
                seen[request.partition("-")[0]][length] = row.float().log_softmax(-1)
            return super().__call__(logits, batch)

    sampler.__class__ = Recording
    try:
        outputs = force(llm, cases)
    finally:
        sampler.__class__ = Recording.__base__
    rows = [
        torch.stack([seen[output.request_id][len(prompt) + step] for step in range(len(answer))])
        for output, (prompt, answer) in zip(outputs, cases, strict=True)
    ]
    return rows, [output.num_cached_tokens for output in outputs]


@torch.no_grad()
def exact_distributions(model, cases):
    """The same from transformers, with no cache."""
    return [
        model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0].float().log_softmax(-1)
        for prompt, answer in cases
    ]


def divergences(exact, served):
    """The KL divergence at every token of every answer."""
    exact, served = torch.cat(exact), torch.cat(served)
    return (exact.exp() * (exact - served)).sum(-1)
