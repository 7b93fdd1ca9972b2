"""What the plan says of the plugin, and how layers are cut into blocks. None of it needs vLLM."""

import pytest
from support.configs import LLAMA
from support.shared import shared_path

import kvpack
from kvpack.planning.engines.vllm_pack import block_tokens, cheapest_split


def test_the_plan_accepts_every_sample_checkpoint():
    folders = [folder for folder in shared_path("checkpoints").iterdir() if folder.is_dir()]
    assert {kvpack.plan(folder, "8xH100", "pack4", "vllm", tensor_parallel_size=1).backend for folder in folders} == {
        "CUSTOM"
    }


@pytest.mark.parametrize("name", ["pack5", "pack4/pack2", "pack3,0:bfloat16", "fp8_e4m3,0:int8", "bfloat16/int8"])
def test_what_vllm_has_no_name_for_goes_to_the_plugin(name):
    plan = kvpack.plan(LLAMA, "cpu", name, "vllm")
    assert plan.engine_args[:2] == ["--kv-cache-dtype", name]
    assert (plan.backend, {layer.backend for layer in plan.layers}) == ("CUSTOM", {"cpu"})


@pytest.mark.parametrize(("layers", "stages", "tokens"), [(32, 1, 64), (32, 8, 128), (4, 1, 128), (2, 1, 256)])
def test_a_block_grows_until_it_holds_a_ring(layers, stages, tokens):
    plan = kvpack.plan({**LLAMA, "num_hidden_layers": layers}, "H100", "pack4", "vllm")
    assert block_tokens([(layer.geometry, layer.format) for layer in plan.layers], "bfloat16", stages) == tokens


def test_kinds_are_cut_to_the_size_of_the_pages_that_grow():
    def kind(prefix, count, size, blocks):
        return {f"{prefix}{index}": size for index in range(count)}, blocks

    full, sliding = kind("f", 10, 100, lambda tokens: tokens // 64), kind("s", 50, 200, lambda tokens: 16)
    full_groups, sliding_groups, rings = cheapest_split([full, sliding, kind("r", 12, 330, lambda tokens: 1)])
    assert [list(map(len, groups)) for groups in (full_groups, sliding_groups, rings)] == [[10], [5] * 10, [3] * 4]
    assert rings[0] == ["r0", "r4", "r8"]  # each stage of a pipeline gets a share
