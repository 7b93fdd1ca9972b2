"""Random histories of append, crop, reorder, copy, save and load, against plain lists of tensors."""

import copy
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.tiny_models import WINDOW, tiny_config

from kvpack import PackedCache

HEADS, WIDTH = 1, 32
CONFIG = tiny_config(
    "gemma2",
    num_hidden_layers=2,
    num_key_value_heads=HEADS,
    head_dim=WIDTH,
    layer_types=["full_attention", "sliding_attention"],
)
AWKWARD = st.sampled_from([1, 3, 4, 5, 63, 64, 65, 127, 128, 129, 200]) | st.integers(1, 140)
WHICH = st.integers(0, 5)


class Histories(RuleBasedStateMachine):
    """Each cache is paired with its rows: a list of tensors [keys and values, heads, tokens, width]."""

    kv_cache_dtype: str
    #: How far a stored token may be from its original, over the original's length. Another token is 1.4 away.
    tolerance: float

    @initialize(batch=st.integers(1, 2))
    def start(self, batch):
        self.generator = torch.Generator().manual_seed(0)
        self.pairs = [(PackedCache(CONFIG, self.kv_cache_dtype), [torch.zeros(2, HEADS, 0, WIDTH)] * batch)]

    def pick(self, which):
        return self.pairs[which % len(self.pairs)]

    @rule(which=WHICH, tokens=AWKWARD)
    def append(self, which, tokens):
        cache, rows = self.pick(which)
        new = torch.randn(len(rows), 2, HEADS, tokens, WIDTH, generator=self.generator)
        for index in range(2):
            cache.update(new[:, 0], new[:, 1], index)
        rows[:] = [torch.cat(pair, 2) for pair in zip(rows, new, strict=True)]

    @rule(which=WHICH)
    def record(self, which):
        self.pick(which)[0].activate_past_recording()

    @rule(which=WHICH, tokens=AWKWARD)
    def crop(self, which, tokens):
        cache, rows = self.pick(which)
        if not cache.can_crop(tokens):
            with pytest.raises(ValueError, match="forgotten"):
                cache.crop(-tokens)
        else:
            cache.crop(-tokens)
            rows[:] = [row[:, :, :-tokens] for row in rows]

    @rule(which=WHICH, order=st.lists(WHICH, min_size=1, max_size=3))
    def reorder(self, which, order):
        cache, rows = self.pick(which)
        order = [row % len(rows) for row in order]
        cache.reorder_cache(torch.tensor(order))
        rows[:] = [rows[row] for row in order]

    @precondition(lambda self: len(self.pairs) < 3)
    @rule(which=WHICH)
    def copy(self, which):
        cache, rows = self.pick(which)
        self.pairs.append((copy.deepcopy(cache), list(rows)))

    @precondition(lambda self: len(self.pairs) > 1)
    @rule(which=WHICH)
    def forget(self, which):
        del self.pairs[which % len(self.pairs)]

    @rule(which=WHICH)
    def save_and_load(self, which):
        cache, rows = self.pick(which)
        with tempfile.TemporaryDirectory() as folder:
            cache.save(Path(folder, "cache"))
            loaded = PackedCache.load(Path(folder, "cache"), CONFIG)
        if cache.get_seq_length():
            assert all(torch.equal(a.keys, b.keys) for a, b in zip(cache.layers, loaded.layers, strict=True))
        self.pairs[which % len(self.pairs)] = loaded, rows

    @invariant()
    def every_cache_holds_its_rows(self):
        for cache, rows in self.pairs:
            assert cache.get_seq_length() == cache.get_seq_length(1) == rows[0].shape[2]
            if not cache.get_seq_length():
                continue
            whole = torch.stack(rows)
            for layer, expected in zip(cache.layers, (whole, whole[:, :, :, 1 - WINDOW :]), strict=True):
                error = torch.stack([layer.keys, layer.values], 1) - expected
                assert (error.norm(dim=-1) <= self.tolerance * expected.norm(dim=-1)).all()


@pytest.mark.parametrize(("name", "limit"), [("float32", 0), ("pack8", 0.03), ("pack4/int8", 0.3)])
def test_histories(name, limit):
    class Machine(Histories):
        kv_cache_dtype, tolerance = name, limit

    quick = settings(
        max_examples=30,
        stateful_step_count=25,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Machine, settings=quick)
