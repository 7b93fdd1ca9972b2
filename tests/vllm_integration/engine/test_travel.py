"""Pages that leave their engine: to another process through real NIXL, and to disk through vLLM's own tier."""

import time
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from engines import (
    CLOSE,
    distributions,
    divergences,
    engine,
    exact_distributions,
    generate,
    reported,
    spoil_unused_blocks,
    worker_of,
)
from support.ports import free_port
from twins import random_tokens, twin
from vllm import envs
from vllm.config import KVTransferConfig

import kvpack
from kvpack.cache.config import LayerCalibration
from kvpack.calibration.file import write_calibration


def other_statistics(folder):
    plan = kvpack.plan(folder, "cpu", "pack8")
    known = [LayerCalibration(1.0, 1.0, torch.rand(2, 64) / 4 + 1, torch.zeros(2, 64, 64)) for _ in plan.layers]
    write_calibration(folder / "heads.json", plan, known, {})
    return {"additional_config": {"kvpack_calibration": str(folder / "heads.json")}}


@pytest.fixture
def peer(monkeypatch):
    """The reader runs in a process of its own, and the decoder in this one."""

    @contextmanager
    def peer(role, folder, name, **options):
        envs.disable_envs_cache()
        monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(free_port()))
        monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", str(int(role == "kv_producer")))
        transfer = KVTransferConfig("NixlConnector", kv_role=role, kv_load_failure_policy="recompute")
        try:
            with engine(folder, name, kv_transfer_config=transfer, **options) as llm:
                yield llm
        finally:
            envs.disable_envs_cache()

    return peer


def handed_over(reader, decoder, prompt, tokens):
    """As a router does it. Returns the output, and how many tokens of the prompt the decoder had to read."""
    asked = {"kv_transfer_params": {"do_remote_decode": True}}
    [read] = generate(reader, [prompt], [{"max_tokens": 9, "extra_args": asked}])
    spoil_unused_blocks(decoder)
    told = {"kv_transfer_params": read.kv_transfer_params}
    worker = worker_of(decoder)
    with patch.object(worker, "execute_model", wraps=worker.execute_model) as execute:
        [output] = generate(decoder, [prompt], [{"max_tokens": tokens, "logprobs": -1, "extra_args": told}])
    return output, sum(call.args[0].total_num_scheduled_tokens for call in execute.call_args_list) - (tokens - 1)


def error_of(model, output):
    cases = [(output.prompt_token_ids, list(output.outputs[0].token_ids))]
    return divergences(exact_distributions(model, cases), reported([output])).max()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "deepseek", "qwen3.5"])
def test_another_process_goes_on_from_a_prompt(tmp_path, peer, family):
    model, text = twin(tmp_path, family), random_tokens(640)
    with peer("kv_producer", tmp_path, "pack8") as reader:
        with peer("kv_consumer", tmp_path, "pack8", max_num_batched_tokens=300) as decoder:
            # Within the first page; beyond it; then with a hit at both ends; then with a hit that ends a page before.
            for prompt in (random_tokens(9), random_tokens(100), text[:300], text[:530], text[:576]):
                output, read = handed_over(reader, decoder, prompt, 3)
                assert read == 1 and error_of(model, output) < CLOSE
        if family == "qwen3":
            with peer("kv_consumer", tmp_path, "pack8", **other_statistics(tmp_path)) as stranger:
                output, read = handed_over(reader, stranger, text, 2)
                assert (read, bytes_received(stranger)) == (len(text), 0) and error_of(model, output) < CLOSE


def bytes_received(llm):
    return sum(entry.sum for entry in llm.get_metrics() if entry.name == "vllm:nixl_bytes_transferred")


@pytest.mark.slow
def test_a_long_prompt_travels_in_a_third_of_the_bytes_and_gives_the_same_logits(tmp_path, peer):
    """The last chunk is one token, which the decoder reads again, so both ways do the same arithmetic."""
    shape = {"num_hidden_layers": 8, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128}
    twin(tmp_path, "qwen3", **shape, hidden_size=32, max_position_embeddings=8192)
    prompt, options = random_tokens(8001), {"dtype": "bfloat16", "max_model_len": 8192, "max_num_batched_tokens": 2000}
    with (
        peer("kv_producer", tmp_path, "pack4", **options) as reader,
        peer("kv_consumer", tmp_path, "pack4", **options) as decoder,
    ):
        apart, read = handed_over(reader, decoder, prompt, 16)
        share = bytes_received(decoder) / (len(prompt) * 8 * 2 * 128 * 2)
        assert decoder.reset_prefix_cache()
        [alone] = generate(decoder, [prompt], [{"max_tokens": 16, "logprobs": -1}])
    print(f"A prompt of 8,001 tokens travels in {share:.3f} of the bytes of bfloat16")
    assert (read, alone.num_cached_tokens) == (1, 0)
    assert torch.equal(*reported([apart, alone])) and 0.25 < share <= 0.33


def test_a_prefix_on_disk_outlives_the_engine_and_a_wrong_file_is_a_miss(tmp_path):
    model, cases, root = twin(tmp_path, "qwen3"), [(random_tokens(850), random_tokens(2))], tmp_path / "blocks"

    def on_disk(**options):
        tiers = [{"type": "fs", "root_dir": str(root), "n_read_threads": 1, "n_write_threads": 1}]
        settings = {"spec_name": "TieringOffloadingSpec", "cpu_bytes_to_use": 2**24, "secondary_tiers": tiers}
        transfer = KVTransferConfig("OffloadingConnector", kv_role="kv_both", kv_connector_extra_config=settings)
        return engine(tmp_path, "pack8", kv_transfer_config=transfer, **options)

    def answer(llm, hit, files):
        """Returns once the prefix is on disk."""
        spoil_unused_blocks(llm)
        [rows], hits = distributions(llm, cases)
        assert hits == [hit] and divergences(exact_distributions(model, cases), [rows]).max() < CLOSE
        deadline = time.monotonic() + 120
        while sum(".partial-" not in str(path) for path in root.rglob("*.bin")) < files:
            assert time.monotonic() < deadline
            generate(llm, [[8]], [{"max_tokens": 1}])  # stores advance with the engine's steps
        return rows

    with on_disk() as llm:
        answer(llm, 0, 3)
        in_memory = answer(llm, 768, 3)
    first, second, third = sorted(root.rglob("*.bin"), key=lambda path: path.stat().st_mtime_ns)
    with on_disk() as llm:
        assert torch.equal(answer(llm, 768, 3), in_memory)
        whole = third.read_bytes()
        for path, spoilt, hit in (
            (third, whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:], 512),
            (second, first.read_bytes(), 256),
            (first, b"", 0),
        ):
            assert llm.reset_prefix_cache(reset_connector=True)
            path.write_bytes(spoilt)
            answer(llm, hit, 3)
    with on_disk(**other_statistics(tmp_path)) as llm:
        answer(llm, 0, 6)
