"""Every family that the plan accepts, and several ranks, against transformers."""

from types import SimpleNamespace

import pytest
import torch
from support.measuring import save_with_tokenizer
from support.sglang_server import error_of, prompt_of, reference, serve
from support.tiny_models import tiny_model

from kvpack.planning.engines.sglang_pack import FAMILIES

SIZES = {"vocab_size": 256, "initializer_range": 0.12}
LATENT = {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 4,
    "moe_layer_freq": 1,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 32,
}
#: On a CPU, SGLang has no other rotary embedding for these.
YARN = {
    "rope_type": "yarn",
    "factor": 2.0,
    "original_max_position_embeddings": 512,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
LATENT |= {"head_dim": 32, "rope_parameters": YARN | {"rope_theta": 1e4, "beta_fast": 32.0, "beta_slow": 1.0}}
#: A window that reaches past the exact rows, into the pages.
WINDOWS = {"sliding_window": 150, "layer_types": ["sliding_attention", "full_attention"] * 2, "head_dim": 32}
SETTINGS = {
    "mistral": {"sliding_window": None},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 2.0, "hidden_act": "gelu_pytorch_tanh"},
    "gemma3_text": WINDOWS,
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
}
IN_CI = ("gemma2", "deepseek_v3")


def saved(family, folder):
    return save_with_tokenizer(tiny_model(family, **SIZES | SETTINGS.get(family, {})), folder)


def assert_follows(server, folder, close=0.05):
    exact, document = reference(folder), prompt_of(330, seed=0)
    for turn in range(2):
        prompts = [document + prompt_of(3, turn), prompt_of(60, 5 + turn)]
        answers = server.generate(prompts, 10)
        assert answers[0]["cached_tokens"] == 256 * turn
        assert max(error_of(exact, *pair) for pair in zip(prompts, answers, strict=True)) < close
    assert server.addresses() == {"127.0.0.1"}


@pytest.mark.parametrize(
    "family", [pytest.param(family, marks=[] if family in IN_CI else pytest.mark.slow) for family in FAMILIES]
)
def test_family(family, tmp_path):
    with serve(folder := saved(family, tmp_path), "pack8", chunked_prefill_size=192) as server:
        assert_follows(server, folder)


def test_two_ranks_whose_heads_differ_in_bits(tmp_path):
    with serve(folder := saved("llama", tmp_path), "pack8+6/pack8,1:float32,2:int8", tp_size=2) as server:
        assert_follows(server, folder, close=0.15)


@pytest.mark.slow
def test_the_documented_command_in_spawned_processes_without_a_tokenizer(tmp_path):
    with serve(folder := saved("llama", tmp_path), "pack8", spawned=True, skip_tokenizer_init=True) as server:
        assert_follows(server, folder)
        assert "random tokens" in server.log


class NoWaiting(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in (
            "item",
            "tolist",
            "cpu",
            "numpy",
            "nonzero",
            "__bool__",
            "__int__",
            "__index__",
        )
        return function(*args, **kwargs or {})


def as_in_a_graph(rows=5):
    """Pads each decoding step as SGLang's graph runner does, and runs it on what the first one was bound to."""
    from kvpack.integrations.sglang.attention import PackAttention

    describe, attend, captured = PackAttention.init_forward_metadata, PackAttention.forward_decode, []

    def padded(tensor, filler):
        return torch.cat([tensor, tensor.new_full((rows - len(tensor), *tensor.shape[1:]), filler)])

    def init_forward_metadata(self, batch):
        if not batch.forward_mode.is_decode():
            return describe(self, batch)
        view = SimpleNamespace(forward_mode=batch.forward_mode, batch_size=rows)
        view.req_pool_indices = padded(batch.req_pool_indices, 0)
        view.seq_lens = padded(batch.seq_lens, self.get_cuda_graph_seq_len_fill_value())
        with NoWaiting():
            self.init_forward_metadata_out_graph(view)
        captured.append(self.forward_metadata)
        self.forward_metadata = captured[0]

    def forward_decode(self, q, k, v, *others, **named):
        out = attend(self, *(padded(tensor, torch.nan) for tensor in (q, k, v)), *others, **named)
        assert not out[len(q) :].any()
        return out[: len(q)]

    PackAttention.init_forward_metadata, PackAttention.forward_decode = init_forward_metadata, forward_decode


def test_a_decoding_step_keeps_to_the_rules_of_a_graph(tmp_path):
    with serve(folder := saved("llama", tmp_path), "pack8", prepare=as_in_a_graph) as server:
        assert_follows(server, folder)
