"""Starts vLLM for the tests, and reads its next-token distributions."""

import gc
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.models import registry

import kvpack

# vLLM would start another Python, and import itself there, to look at each architecture.
registry._run_in_subprocess = lambda inspect: inspect()

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(kvpack.__file__).parent / "measuring/texts/held_out.txt"
#: The most KL at any token of a tiny model in pack8. Rounding reaches 0.0005.
CLOSE = 0.002
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "async_scheduling": True,
    "kv_cache_memory_bytes": 2**26,
    "max_model_len": 1024,
    "max_num_seqs": 4,
    "max_logprobs": -1,
    "enable_trace_replay": True,
    "disable_log_stats": False,
}


@contextmanager
def engine(model, kv_cache_dtype, **options):
    has_tokenizer = model == SMOL or (Path(model) / "tokenizer.json").exists()
    llm = LLM(str(model), kv_cache_dtype=kv_cache_dtype, skip_tokenizer_init=not has_tokenizer, **OPTIONS | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm.llm_engine
        gc.collect()


def worker_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker


def stores_of(llm):
    """The target's layers, and then a draft's."""
    worker = worker_of(llm)
    return [store for pool in (worker.pool, worker.draft_pool) for store in pool.cache.stores.values()]


def block_pool(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool


def metric(llm, name):
    return sum(entry.value for entry in llm.get_metrics() if entry.name == f"vllm:{name}")


def spoil_unused_blocks(llm):
    """Whatever former requests left behind becomes NaN, in every block that holds no cached prefix."""
    unused = [block.block_id for block in block_pool(llm).blocks if block.ref_cnt == 0 and block.block_hash is None]
    with torch.inference_mode():
        worker_of(llm).pool.place()[unused] = -1


def generate(llm, prompts, settings):
    prompts = [prompt if isinstance(prompt, dict) else {"prompt_token_ids": prompt} for prompt in prompts]
    settings = [SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **own) for own in settings]
    return llm.generate(prompts, settings, use_tqdm=False)


def force(llm, cases, **options):
    """Each case is a prompt, and the tokens that its answer is made to consist of."""
    prompts, answers = zip(*cases, strict=True)
    outputs = generate(
        llm, prompts, [{"max_tokens": len(one), "trace_decode_token_ids": one, **options} for one in answers]
    )
    assert tuple(list(output.outputs[0].token_ids) for output in outputs) == answers
    return outputs


def reported(outputs):
    """The log-probabilities [answer, vocabulary] of each output, which also come from workers in other processes."""
    return [
        torch.tensor([[step[token].logprob for token in sorted(step)] for step in output.outputs[0].logprobs])
        for output in outputs
    ]


def distributions(llm, cases, **options):
    """For each case, log-probabilities [answer, vocabulary] and the length of its prefix hit."""
    runner, seen = worker_of(llm).model_runner, defaultdict(dict)
    sampler = runner.sampler

    class Recording(type(sampler)):
        def __call__(self, logits, batch):
            for request, length, row in zip(batch.req_ids, batch.seq_lens.tolist(), logits, strict=True):
                seen[request.partition("-")[0]][length] = row.float().log_softmax(-1)
            # The tokens are forced, and Triton's interpreter would take seconds over a whole vocabulary.
            return super().__call__(logits[:, :256].contiguous(), batch)

    sampler.__class__ = Recording
    try:
        outputs = force(llm, cases, **options)
    finally:
        sampler.__class__ = Recording.__base__
    rows = [
        torch.stack([seen[output.request_id][len(output.prompt_token_ids) + step] for step in range(len(answer))])
        for output, (_, answer) in zip(outputs, cases, strict=True)
    ]
    return rows, [output.num_cached_tokens for output in outputs]


@torch.no_grad()
def exact_distributions(model, cases, **inputs):
    """The same from transformers, with no cache."""
    return [
        model(input_ids=torch.tensor([prompt + answer[:-1]]), use_cache=False, **inputs)
        .logits[0, -len(answer) :]
        .float()
        .log_softmax(-1)
        for prompt, answer in cases
    ]


def divergences(exact, served):
    """The KL divergence at every token of every answer."""
    exact, served = torch.cat(exact), torch.cat(served)
    return (exact.exp() * (exact - served)).sum(-1)


def hits_of_right_answers(llm, model, cases):
    spoil_unused_blocks(llm)
    rows, hits = distributions(llm, cases)
    assert divergences(exact_distributions(model, cases), rows).max() < CLOSE
    return hits
