import pytest
import torch

from kvpack import LayerCache
from kvpack.backends.call import AttentionOptions
from kvpack.backends.isa import instruction_set
from kvpack.cache.config import LayerCalibration

GOOD = {"q": torch.zeros(1, 4, 3, 64), "k": torch.zeros(1, 2, 3, 64), "v": torch.zeros(1, 2, 3, 64)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_cache_dtype": "pack7"}, "Unknown KV cache quantization method: 'pack7'"),
        ({"head_dim": 72}, "multiple of 16 up to 512, not 72"),
        ({"head_dim": 528}, "not 528"),
        ({"kv_cache_dtype": "mxfp4", "head_dim": 80}, "multiple of 32 up to 512, not 80"),
        ({"kv_heads": 0}, "kv_heads must be"),
        ({"kv_heads": 2.0}, "kv_heads must be"),
        ({"dtype": torch.float64}, "not torch.float64"),
        ({"backend": "cuda"}, "Unknown backend 'cuda'"),
        ({"device": "meta"}, "meta"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"calibration": LayerCalibration(key_scale=0.0)}, "positive and finite, not 0.0"),
        ({"calibration": LayerCalibration(value_scale=torch.ones(3))}, "1 or 2 numbers"),
    ],
)
def test_construction(changes, message):
    with pytest.raises(ValueError, match=message):
        LayerCache(**{"kv_cache_dtype": "pack4", "kv_heads": 2, "head_dim": 64} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": torch.zeros(2, 3, 64)}, r"k must have the shape \[batch, heads, tokens, 64\], not \[2, 3, 64\]"),
        ({"k": torch.zeros(1, 2, 3, 32)}, "k must have the shape"),
        ({"k": torch.zeros(1, 4, 3, 64)}, "k has 4 heads"),
        ({"v": torch.zeros(1, 2, 4, 64)}, "v has the shape"),
        ({"q": torch.zeros(1, 3, 3, 64)}, "not a multiple of kv_heads=2"),
        ({"q": torch.zeros(1, 4, 1, 64)}, "batch and tokens of k"),
        ({"v": torch.zeros(1, 2, 3, 64).half()}, "v is torch.float16, but this cache was made for torch.float32"),
        ({"q": torch.zeros(1, 4, 3, 64, device="meta")}, "q is on the device meta"),
        ({name: x.expand(2, -1, -1, -1) for name, x in GOOD.items()}, "batch has 2 sequences, but this cache holds 1"),
        ({"options": AttentionOptions(window=0)}, "window"),
        ({"options": AttentionOptions(window=2.5)}, "window"),
        ({"options": AttentionOptions(scale=float("nan"))}, "scale"),
        ({"options": AttentionOptions(sinks=torch.zeros(2))}, "sinks"),
        ({"options": AttentionOptions(sinks=torch.zeros(8)[::2])}, "sinks"),
        ({"padding": [4]}, "padding"),
        ({"mask": torch.ones(1, 3, 4, dtype=torch.bool)}, "mask"),
        ({name: x.repeat(1, 1, 9, 1) for name, x in GOOD.items()}, "218 tokens long, but max_tokens is 200"),
    ],
)
def test_a_refused_step_leaves_the_cache_unchanged(changes, message):
    layer = LayerCache("pack4", 2, 64, max_tokens=200)
    layer.append(*torch.randn(2, 1, 2, 191, 64))
    before = layer.dequantize()
    with pytest.raises(ValueError, match=message):
        layer.step(**GOOD | changes)
    assert all(map(torch.equal, layer.dequantize(), before))
    assert layer.step(**GOOD).isfinite().all()


def test_a_refused_first_chunk_fixes_nothing():
    layer = LayerCache("pack4", 2, 64)
    with pytest.raises(ValueError, match="meta"):
        layer.append(GOOD["k"].to("meta"), GOOD["v"].to("meta"))
    assert layer.nbytes == 0
    layer.append(GOOD["k"], GOOD["v"])
    assert layer.lengths == [3]


def test_reading_more_than_is_there():
    layer = LayerCache("pack4", 2, 64)
    for read in (layer.dequantize, lambda: layer.attend(GOOD["q"])):
        with pytest.raises(ValueError, match="empty"):
            read()
    layer.append(GOOD["k"][:, :, :2], GOOD["v"][:, :, :2])
    with pytest.raises(ValueError, match="q has 3 tokens"):
        layer.attend(GOOD["q"])
    with pytest.raises(ValueError, match="tokens to drop"):
        layer.drop_last(3)
    with pytest.raises(ValueError, match="rows to select"):
        layer.select([1])


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("KVPACK_CPU_ISA", "sse9")
    for use in (instruction_set, lambda: LayerCache("pack4", 2, 64).append(GOOD["k"], GOOD["v"])):
        with pytest.raises(ValueError, match=r"'sse9'.*avx2"):
            use()


def test_the_instruction_set_can_be_capped(monkeypatch):
    monkeypatch.setenv("KVPACK_CPU_ISA", " Portable")
    assert instruction_set() == "portable"
