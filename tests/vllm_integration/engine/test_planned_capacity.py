"""The tokens that a plan promises, beside vLLM's own count for the same budget. Run with -s to see both."""

import pytest
from engines import engine, worker_of
from twins import FULL, LINEAR, SLIDING, text_config
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity

import kvpack

CONTEXT = 32768
#: The architecture of each twin, and layers in the proportions of a real model.
TWINS = {
    "llama": ("LlamaForCausalLM", {}),
    "gemma4": ("Gemma4ForCausalLM", {"num_hidden_layers": 7, "layer_types": [SLIDING] * 4 + [FULL, SLIDING, FULL]}),
    "qwen3.5": (
        "Qwen3_5ForCausalLM",
        {
            "num_hidden_layers": 8,
            "layer_types": ([LINEAR] * 3 + [FULL]) * 2,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
        },
    ),
    "deepseek": ("DeepseekV3ForCausalLM", {}),
}
# The stand-in for vLLM's own attention has no latent form.
CASES = [
    (family, name) for family in TWINS for name in ("bfloat16", "pack4") if (family, name) != ("deepseek", "bfloat16")
]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "name"), CASES)
def test_the_plan_is_within_a_twentieth_and_never_above(tmp_path, family, name):
    architecture, changes = TWINS[family]
    text_config(family, architectures=[architecture], max_position_embeddings=CONTEXT, **changes).save_pretrained(
        tmp_path
    )
    served = {"max_model_len": CONTEXT, "max_num_batched_tokens": 2048, "kv_cache_memory_bytes": 2**27}
    with engine(tmp_path, name, dtype="bfloat16", load_format="dummy", **served) as llm:
        config, layers = llm.llm_engine.vllm_config, [worker_of(llm).get_kv_cache_layer_configs()]
    for memory in (2**28, 2**33):
        plan = kvpack.plan(tmp_path, "cpu", name, "vllm", context=CONTEXT, memory=memory, weights=1, log=False)
        budget = int(plan.command[plan.command.index("--kv-cache-memory-bytes") + 1])
        cache = plan_kv_cache(config, layers, [budget], get_global_kv_cache_groups(config, layers))[1][0]
        promised, counted = plan.comparison.row(name).tokens_that_fit, get_kv_cache_capacity(config, cache)[0]
        print(f"\n{family} in {name}: the plan has {promised:,} tokens, and vLLM {counted:,}")
        assert 0.95 * counted <= promised <= counted
