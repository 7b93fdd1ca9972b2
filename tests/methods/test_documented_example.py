"""The examples in docs/reference.md, and its method above all, run as they are printed."""

import json
import re
from pathlib import Path

import pytest
import torch
from support.configs import LLAMA, run_command
from support.generation import letter_tokenizer
from support.tiny_models import tiny_model

import kvpack

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


@pytest.fixture(autouse=True)
def example(restored_registry):
    source = EXAMPLES[-1]
    assert len(source.splitlines()) < 40
    exec(source, {})


def test_the_other_examples_run():
    exec("\n".join(EXAMPLES[:-1]), {})


def test_it_is_planned():
    plan = kvpack.plan(LLAMA, "cpu", "MinMax4")
    assert (plan.kv_cache_dtype, plan.backend, plan.bytes_per_token) == ("minmax4", "torch", 4 * 8 * 2 * 72)
    assert "slow torch backend" in plan.warnings[0]
    assert not kvpack.is_kv_cache_dtype_supported("minmax4", model=LLAMA, devices="H100", engine="vllm")


def test_it_stores_within_half_a_step_and_attends():
    torch.manual_seed(0)
    keys, values = torch.randn(2, 1, 2, 300, 32).half().float()  # as the exact rows hold them
    query = torch.randn(1, 2, 1, 32)
    layer = kvpack.LayerCache("minmax4", kv_heads=2, head_dim=32, dtype=torch.float32)
    layer.append(keys, values)
    stored = layer.dequantize()
    for exact, rounded in zip((keys, values), stored, strict=True):
        half_step = (exact.amax(-1, keepdim=True) - exact.amin(-1, keepdim=True)) / 30
        assert ((rounded - exact).abs() <= half_step + 1e-6).all() and not torch.equal(rounded, exact)
    assert layer.backend == "torch"
    torch.testing.assert_close(layer.attend(query), torch.nn.functional.scaled_dot_product_attention(query, *stored))


@pytest.fixture
def encoded_pages(example, monkeypatch):
    method, calls = kvpack.KV_CACHE_QUANT_REGISTRY["minmax4"], []
    encode = method.encode
    monkeypatch.setattr(method, "encode", lambda *args: calls.append(args) or encode(*args))
    return calls


def test_it_generates(tmp_path, capsys, encoded_pages):
    tiny_model("llama", max_position_embeddings=512).save_pretrained(tmp_path)
    letter_tokenizer().save_pretrained(tmp_path)
    flags = ("--kv-cache-dtype", "minmax4", "--prompt", "a long prompt " * 15, "--max-new-tokens", 4)
    code, out, err = run_command(capsys, "generate", tmp_path, *flags)
    assert code == 0 and out and "torch backend" in err and encoded_pages


def test_it_is_benchmarked(capsys, encoded_pages):
    flags = ("--kv-cache-dtype", "minmax4", "--context", 256, "--shape", "2/1x32", "--rounds", 1, "--json")
    code, out, _ = run_command(capsys, "bench", *flags)
    assert code == 0 and "minmax4" in json.dumps(json.loads(out)) and encoded_pages
