"""Cache files: exact round trips, refusals with their cause, fuzzing, and a kill during `save`."""

import copy
import json
import os
import random
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.generation import generate, padded_batch
from support.tiny_models import tiny_config, tiny_model, token_ids

import kvpack
from kvpack import PackedCache
from kvpack.backends.call import AttentionOptions
from kvpack.cache import file as cache_file

CONFIG = tiny_config(
    "gemma2", num_hidden_layers=2, num_key_value_heads=1, layer_types=["full_attention", "sliding_attention"]
)


def sample_cache():
    """Two rows that share pages, a window that has freed some, and a mix of formats."""
    cache, generator = PackedCache(CONFIG, "pack4,1:int8"), torch.Generator().manual_seed(0)
    for index in range(2):
        cache.update(*torch.randn(2, 1, 1, 200, 16, generator=generator).half(), index)
    cache.batch_repeat_interleave(2)
    return cache


def contents(cache):
    return torch.cat([torch.cat([layer.keys, layer.values], 3) for layer in cache.layers], 2)


@pytest.fixture
def saved(tmp_path):
    sample_cache().save(tmp_path / "cache")
    return tmp_path / "cache"


@pytest.mark.parametrize(
    ("family", "kv_cache_dtype"),
    [("llama", name) for name in ("auto", "pack4", "pack2/fp8", "nvfp4/pack3,1:int8")]
    + [(family, "pack4") for family in ("gemma4_text", "qwen3_next", "falcon_h1", "deepseek_v3")],
)
def test_a_loaded_cache_continues_bit_for_bit(family, kv_cache_dtype, tmp_path):
    model = tiny_model(family)
    kvpack.enable(model, kv_cache_dtype)
    ids, mask = padded_batch(250, [0, 41])
    with torch.no_grad():
        cache = model(ids[:, :-1], attention_mask=mask[:, :-1]).cache
    with torch.inference_mode():
        cache.save(tmp_path / "cache")
        loaded = PackedCache.load(tmp_path / "cache", model.config)
    assert (loaded.get_seq_length(), loaded.plan.kv_cache_dtype) == (249, cache.plan.kv_cache_dtype)
    # Long enough to seal a page, which uses the saved statistics, and to read it.
    first, second = (generate(model, ids, 12, attention_mask=mask, cache=each) for each in (cache, loaded))
    assert torch.equal(torch.stack(first.logits), torch.stack(second.logits))


def test_shared_pages_stay_shared(saved):
    assert len(load_file(saved)["layers.0.pages.keys"]) == 2
    assert PackedCache.load(saved, CONFIG).nbytes <= sample_cache().nbytes


def test_an_empty_cache(tmp_path):
    PackedCache(CONFIG, "pack3").save(tmp_path / "cache")
    loaded = PackedCache.load(tmp_path / "cache", CONFIG)
    assert (loaded.get_seq_length(), loaded.plan.kv_cache_dtype) == (0, "pack3")


def test_a_loaded_cache_does_not_depend_on_its_file(saved):
    loaded = PackedCache.load(saved, CONFIG)
    with open(saved, "r+b") as file:
        file.write(bytes(saved.stat().st_size))
    assert torch.equal(contents(loaded), contents(sample_cache()))


@torch.no_grad()
def test_another_instruction_set_continues_within_kernel_error(tmp_path, monkeypatch):
    model, ids = tiny_model("llama", num_hidden_layers=1), token_ids(1, 300)
    kvpack.enable(model, "pack8")
    cache = model(ids[:, :-1]).cache
    cache.save(tmp_path / "cache")
    expected = model(ids[:, -1:], cache=cache).logits
    monkeypatch.setenv("KVPACK_CPU_ISA", "portable")
    actual = model(ids[:, -1:], cache=PackedCache.load(tmp_path / "cache", model.config)).logits
    assert (actual - expected).norm() < 0.01 * expected.norm()


def with_metadata(path, **changes):
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    header["__metadata__"] |= changes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[8 + length :])


def flipped(data, position, bit=0):
    return data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "no such file"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes() + b"more"), "corrupted"),
        (lambda path: path.write_bytes(flipped(path.read_bytes(), path.stat().st_size - 9)), "checksum"),
        (lambda path: path.write_bytes((2**60).to_bytes(8, "little") + path.read_bytes()[8:]), "header claims"),
        (lambda path: path.write_bytes((10**6).to_bytes(8, "little") + b'{"a":' * 200_000), "corrupted"),
        (lambda path: torch.save({"keys": torch.zeros(3)}, path), "not a kvpack cache"),
        (lambda path: save_file({"keys": torch.zeros(3)}, path), "not a kvpack cache"),
        (lambda path: with_metadata(path, version="99"), "version 99 is newer"),
        (lambda path: with_metadata(path, contents="{}"), "checksum"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(saved, damage, cause):
    damage(saved)
    with pytest.raises(ValueError, match=f"Cannot load the cache file .*{cause}"):
        PackedCache.load(saved, CONFIG)


@pytest.mark.parametrize("change", [{"num_key_value_heads": 2}, {"sliding_window": 48}, {"hidden_size": 128}])
def test_another_models_file_is_refused(saved, change):
    other = type(CONFIG)(**CONFIG.to_dict() | change)
    for config in (other, tiny_config("llama", num_hidden_layers=2, num_key_value_heads=1)):
        with pytest.raises(ValueError, match="another model"):
            PackedCache.load(saved, config)


def test_fuzzed_bytes_are_refused_or_change_nothing(saved):
    data, expected, chance = saved.read_bytes(), contents(sample_cache()), random.Random(0)
    header = 8 + int.from_bytes(data[:8], "little")
    for _ in range(500):
        position = chance.randrange(chance.choice([header, header, len(data)]))
        spliced = data[:position] + chance.randbytes(chance.randrange(9)) + data[position + chance.randrange(9) :]
        saved.write_bytes(chance.choice([flipped(data, position, chance.randrange(8)), data[:position], spliced]))
        try:
            loaded = PackedCache.load(saved, CONFIG)
        except ValueError:
            continue
        assert torch.equal(contents(loaded), expected)


def mutate_json(node, chance):
    key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node[key], dict | list) and node[key] and chance.random() < 0.85:
        return mutate_json(node[key], chance)
    node[key] = chance.choice(
        [None, True, -1, 0, 1, 32, 2**31, 10**30, 1.5, "", "pack2", "float32", "/dev/zero", [], {}]
    )


def mutate_tensor(tensors, chance):
    name = chance.choice([name for name in tensors if chance.random() < 0.5 or tensors[name].dtype == torch.int32])
    tensor = tensors.pop(name)
    if tensor.dtype == torch.int32 and chance.random() < 0.8:
        entry = tensor.view(-1)[chance.randrange(tensor.numel())]
        entry.fill_(chance.choice([-2, -1, 0, 1, 3, 64, 2**31 - 1, entry + 1, entry - 1, entry + 64, entry - 64]))
        tensors[name] = tensor
    elif change := chance.choice([None, torch.Tensor.double, torch.flatten, lambda x: x.reshape(-1, *x.shape[1:])[1:]]):
        tensors[name] = change(tensor).clone()


def test_lies_under_a_valid_checksum_are_refused_or_harmless(saved):
    """Whatever loads is then attended to and extended, so that the kernels meet it."""
    original, chance, refused = copy.deepcopy(cache_file.read_cache_file(saved)), random.Random(0), 0
    for _ in range(400):
        lie = copy.deepcopy(original)
        mutate_json(lie.contents, chance) if chance.random() < 0.4 else mutate_tensor(lie.tensors, chance)
        cache_file.write_cache_file(saved, lie)
        try:
            loaded = PackedCache.load(saved, CONFIG)
        except ValueError:
            refused += 1
            continue
        for tokens in (1, 130):
            for layer in loaded.layers:
                rows = torch.ones(2, 1, tokens, 16, dtype=layer.store.config.dtype)
                chunk = loaded.batch.take(layer.index, rows, rows)
                assert chunk.of.attend(chunk, rows, AttentionOptions()).isfinite().all()
    assert 300 < refused < 400


KILLED_WHILE_SAVING = """
import os, signal, sys, torch
from kvpack.cache import file

def half_written(tensors, path, metadata, whole=file.save_file):
    whole(tensors, path, metadata)
    os.truncate(path, 100)
    os.kill(os.getpid(), signal.SIGKILL)

file.save_file = half_written
file.write_cache_file(sys.argv[1], file.CacheFile({}, {"keys": torch.zeros(1000)}))
"""


def test_a_kill_during_save_leaves_the_old_file_whole(saved):
    before = saved.read_bytes()
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, saved]).returncode == -signal.SIGKILL
    assert saved.read_bytes() == before


def test_a_path_that_cannot_be_written(tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        sample_cache().save(tmp_path / "missing" / "cache")
