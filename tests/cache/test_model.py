"""The runtime with several layers: ragged passes, and sequences that join and leave."""

import copy
import gc
import random
import resource

import pytest
import torch

from kvpack import LayerCache
from kvpack.backends.call import AttentionOptions
from kvpack.cache import memory
from kvpack.cache.config import LayerCalibration, LayerConfig
from kvpack.cache.model import ModelCache
from kvpack.cache.store import backend_on
from kvpack.cache.table import Paging
from kvpack.methods import LayerFormat

CPU, WINDOW = torch.device("cpu"), 70
LAYERS = {0: ("pack4", None), 1: ("pack5+3/int8", None), 2: ("pack4", None), 3: ("float16", WINDOW)}


def new_model():
    formats = {index: LayerFormat.parse(name) for index, (name, _) in LAYERS.items()}
    model = ModelCache({index: Paging.of(formats[index], window) for index, (_, window) in LAYERS.items()})
    for index, stored in formats.items():
        config = LayerConfig(stored, 2, 32, 32, torch.float32, index, None, LayerCalibration())
        model.open(config, backend_on(config, CPU), CPU)
    return model


def test_layers_that_page_alike_share_a_table():
    model = new_model()
    assert len(model.tables) == 3 and model.table_of[0] is model.table_of[2]


@pytest.mark.parametrize("seed", range(3))
def test_ragged_sequences_that_come_and_go_equal_caches_of_their_own(seed):
    chance, model, alone = random.Random(seed), new_model(), []
    for _ in range(30):
        rows = [row for row in range(len(alone)) if chance.random() < 0.85]
        rows = (rows + chance.sample([None, *rows], chance.randrange(2)))[-4:] or [None]
        model.select(rows)
        fresh = {index: LayerCache(name, 2, 32) for index, (name, _) in LAYERS.items()}
        alone = [copy.deepcopy(fresh if row is None else alone[row]) for row in rows]
        counts = [chance.choice([1, 1, 0, 7, 31]) for _ in rows]
        counts[0] = counts[0] or 1
        if sum(counts) >= 32:  # longer passes take torch's attention, which rounds otherwise
            counts = [min(count, 31 // len(counts)) for count in counts]
        model.begin(counts)
        for index, (_, window) in LAYERS.items():
            chunk, options = (
                [torch.randn(1, heads, sum(counts), 32) for heads in (4, 2, 2)],
                AttentionOptions(window=window),
            )
            parts = zip(alone, *(x.split(counts, 2) for x in chunk), strict=True)
            expected = torch.cat([caches[index].step(*part, options) for caches, *part in parts], 2)
            torch.testing.assert_close(model.run(index, *chunk, options), expected, atol=1e-5, rtol=0)
        model.commit()
        model.slide_windows()
    assert [s.length for s in model.sequences] == [caches[0].lengths[0] if caches[0].lengths else 0 for caches in alone]
    model.select([])
    assert not any(table.pool.references.any() for table in model.tables)


def test_a_pass_that_some_layers_missed_is_refused():
    model = new_model()
    model.select([None])
    model.begin([3])
    model.begin([2])  # no layer has run, so nothing is lost
    model.append(0, *torch.randn(2, 1, 2, 2, 32))
    for use in (lambda: model.begin([1]), lambda: model.select([0]), model.copy):
        with pytest.raises(RuntimeError, match="interrupted"):
            use()


def test_a_sequence_joins_and_a_mask_selects():
    layer, rows = LayerCache("pack4", 1, 32), torch.randn(3, 1, 10, 32)
    layer.append(rows, rows, padding=[0, 1, 2])
    layer.select(torch.tensor([True, False, True]))
    assert layer.lengths == [10, 8]
    layer.select([1, None, 0])
    layer.append(rows, rows, padding=[9, 0, 10])
    assert layer.lengths == [9, 10, 10]
    assert torch.equal(layer.dequantize()[0][1], rows[1].half().float())
    with pytest.raises(ValueError, match="batch of 3"):
        layer.select([True, False])


def test_frozen_statistics_are_held_once_and_give_the_bytes_of_any_chunking():
    mixing = torch.randn(2, 32, 32)
    known = LayerCalibration(balance=torch.rand(2, 32) + 0.5, query_moment=mixing @ mixing.mT, frozen=True)
    whole, parts = (LayerCache("pack4", 2, 32, calibration=known) for _ in range(2))
    q, k = torch.randn(2, 4, 2, 300, 32)
    whole.append(k, k)
    for queries, keys in zip(q.split(50, 2), k.split(50, 2), strict=True):
        parts.step(queries, keys, keys)
    assert torch.equal(whole.dequantize()[0], parts.dequantize()[0])
    stores = [cache._model.stores[0] for cache in (whole, parts)]
    assert stores[0].frozen is stores[1].frozen and stores[0].slots.keys() == {"keys", "values"}


def test_a_deleted_copy_frees_its_blocks_at_once():
    layer, rows = LayerCache("float16", 1, 64), torch.randn(1, 1, 640, 64)
    layer.append(rows, rows)
    twin = copy.deepcopy(layer)
    twin.append(rows, rows)
    del twin
    gc.collect()
    assert layer._model.tables[0].pool.references.sum() == 10


def test_little_address_space_is_reserved_under_a_limit(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**40, 2**40))
    pool = memory.ReservedMemory((1, 4096))
    for blocks in (1, 100, 1000):
        pool.grow(blocks)
        pool.blocks[blocks - 1] = 7
        assert blocks <= len(pool.blocks) <= 1.25 * blocks
    assert pool.blocks[[0, 99, 999]].eq(7).all()


def test_a_key_offset_past_float16_spoils_no_other_channel(caplog):
    q, k, v = torch.randn(3, 1, 1, 1024, 64).bfloat16()
    k[..., 5], q[..., 5] = 3e5, 0
    layer = LayerCache("pack8", 1, 64, torch.bfloat16)
    layer.append(k, v, queries=q)
    exact = torch.nn.functional.scaled_dot_product_attention(q[:, :, -1:].float(), k.float(), v.float())
    assert (layer.attend(q[:, :, -1:]) - exact).norm() < 0.05 * exact.norm()
    assert layer.backend == "torch" and "float16 page means" in caplog.text
