"""Every family that the plan accepts, and several ranks, against transformers."""

import re
from types import SimpleNamespace

import pytest
import torch
from support.sglang_server import error_of, prompt_of, reference, serve
from support.sglang_twins import WITH_TOWERS, saved

from kvpack.planning.engines.sglang_pack import FAMILIES

IN_CI = ("gemma4_text", "qwen3_5_text", "deepseek_v3")
WINDOWED = ("gemma2", "gemma3_text", "gemma4_text", "gemma4", "gpt_oss")


def assert_follows(server, folder, close=0.05):
    exact, document = reference(folder), prompt_of(330, seed=0)
    for turn in range(3):  # read, hit with sinks that are made again, and hit with kept ones
        prompts = [document + prompt_of(3 + 64 * bool(turn), turn), prompt_of(60, 5 + turn)]
        answers = server.generate(prompts, 10)
        assert answers[0]["cached_tokens"] == 320 * bool(turn)
        assert max(error_of(exact, *pair) for pair in zip(prompts, answers, strict=True)) < close
    assert error_of(exact, prompt_of(60, seed=1) + prompts[0][60:], answers[0]) > close  # far pages do count
    assert server.addresses() == {"127.0.0.1"}


@pytest.mark.parametrize(
    "family",
    [pytest.param(family, marks=[] if family in IN_CI else pytest.mark.slow) for family in (*FAMILIES, *WITH_TOWERS)],
)
def test_family(family, tmp_path):
    options = {"skip_tokenizer_init": True} if family in WITH_TOWERS else {}  # theirs would need torchvision
    with serve(folder := saved(family, tmp_path), "pack8", chunked_prefill_size=192, **options) as server:
        assert_follows(server, folder)
        assert ("SWA KV Cache is allocated" in server.log) == (family in WINDOWED)
        assert not server.call("/model_info").json()["has_image_understanding"]


def test_a_window_frees_its_old_pages(tmp_path):
    """The prompt and its answer are each longer than the sliding layers' pool."""
    options = {"swa_full_tokens_ratio": 5 / 16, "chunked_prefill_size": 128, "context_length": 2048}
    with serve(
        folder := saved("gemma2", tmp_path, max_position_embeddings=2048, sliding_window=100), "pack8", **options
    ) as server:
        assert re.search(r"SWA KV Cache is allocated.*#tokens: 640,", server.log)
        prompt = prompt_of(700, seed=0)
        assert error_of(reference(folder), prompt, server.generate(prompt, 650)) < 0.05


def test_two_ranks_whose_heads_differ_in_bits(tmp_path):
    with serve(folder := saved("llama", tmp_path), "pack8+6/pack8,1:float32,2:int8", tp_size=2) as server:
        assert_follows(server, folder, close=0.15)


@pytest.mark.slow
def test_the_documented_command_in_spawned_processes_without_a_tokenizer(tmp_path):
    with serve(folder := saved("llama", tmp_path), "pack8", spawned=True, skip_tokenizer_init=True) as server:
        assert_follows(server, folder)
        assert "no tokenizer" in server.log


class NoWaiting(torch.overrides.TorchFunctionMode):
    WAITS = ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__index__")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in self.WAITS
        return function(*args, **kwargs or {})


def as_in_graphs(rows=5):
    """Pads each step as SGLang's graph runners do, and runs a decoding step on what the first one was bound to."""
    from kvpack.integrations.sglang.attention import PackAttention

    describe, attend, captured = PackAttention.init_forward_metadata, PackAttention.forward_decode, []

    def padded(tensor, filler, length=rows):
        return torch.cat([tensor, tensor.new_full((length - len(tensor), *tensor.shape[1:]), filler)])

    def init_forward_metadata(self, batch):
        if not batch.forward_mode.is_decode():
            return describe(self, batch)
        view = SimpleNamespace(forward_mode=batch.forward_mode, req_pool_indices=padded(batch.req_pool_indices, 0))
        view.seq_lens = padded(batch.seq_lens, self.get_cuda_graph_seq_len_fill_value())
        with NoWaiting():
            self.init_forward_metadata_out_graph(view)
        captured.append(self.cache._calls)
        self.cache._calls = captured[0]

    def forward(self, q, k, v, layer, batch, *others, **named):
        length = rows if batch.forward_mode.is_decode() else len(q) + 3
        out = attend(self, *(padded(x, torch.nan, length) for x in (q, k, v)), layer, batch, *others, **named)
        assert not out[len(q) :].any()
        return out[: len(q)]

    PackAttention.init_forward_metadata = init_forward_metadata
    PackAttention.forward_decode = PackAttention.forward_extend = forward


def test_steps_keep_to_the_rules_of_graphs(tmp_path):
    with serve(folder := saved("gemma2", tmp_path), "pack8", prepare=as_in_graphs) as server:
        assert_follows(server, folder)
