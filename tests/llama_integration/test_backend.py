"""The backend inside libllama, beside llama.cpp's own f16 cache."""

import ctypes
import math
import random

import numpy as np
import pytest
import torch
from support.gguf_twins import FAMILIES, LAYERS, VOCABULARY, WINDOWED

from kvpack import LayerCache
from kvpack.integrations.llama_cpp.driver import Model, Session, library
from kvpack.integrations.llama_cpp.reader import GgufReader
from kvpack.planning import plan

F16, Q8 = ("f16", "f16"), ("q8_0", "q8_0")
#: Each token's logits, beside the f16 cache's. One wrong token among those that it attends to moves them by far more.
CLOSE = {"float16": 0.01, "pack8": 0.06}


def text(count, seed=0):
    return random.Random(seed).choices(range(3, VOCABULARY), k=count)


def errors(found, expected):
    return np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def logits_of(model, cache, tokens):
    """Of a prompt in chunks, and then of single steps across the end of a page."""
    session = Session(model, cache, 1024, 1)
    parts = [tokens[:150], tokens[150:153], tokens[153:630], *([token] for token in tokens[630:])]
    return np.concatenate([session.predict(part) for part in parts])


def first_layer_keys(session, shape):
    """A state ends with its tensors, each after 12 bytes, and the first is float16 in any format."""
    size = 2 * math.prod(shape)
    start = len(state := session.save()) - 2 * LAYERS * (12 + size) + 12
    return torch.from_numpy(state[start : start + size].copy().view(np.float16)).view(shape).float()


def memory_call(name, session, *numbers):
    call = getattr(library(), f"llama_memory_seq_{name}")
    call.restype = ctypes.c_bool
    return call(ctypes.c_void_p(session.memory), *numbers)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_packed_and_follows_the_f16_cache(twin, family, capfd):
    model, tokens = Model(twin(family)), text(650)
    exact = logits_of(model, F16, tokens)
    found = {name: errors(logits_of(model, name, tokens), exact) for name in (*CLOSE, "pack4", "pack2")}
    assert found["float16"].max() < CLOSE["float16"]
    assert found["pack8"].max() < errors(logits_of(model, Q8, tokens), exact).max()
    means = [each[200:].mean() for each in found.values()]
    assert means == sorted(means) and 4 * means[1] < means[2] < 0.25
    assert "NOT packed" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "bound"),
    [
        *(("float32", 0.005), ("bfloat16", 0.03), ("int8", 0.05), ("fp8_e4m3", 0.2), ("fp8_e5m2", 0.35)),
        *(("nvfp4", 0.45), ("fp4_mx_block16", 0.5), ("mxfp4", 0.5), ("pack6", 0.08), ("pack5", 0.15), ("pack3", 0.45)),
        *(("pack8/int8", 0.05), ("int8/pack8", 0.05), ("pack8+6/pack6+8,1-2:float16,3:int8/pack8", 0.06)),
    ],
)
def test_every_format_runs(twin, name, bound):
    model, tokens = Model(twin("qwen3")), text(650)
    assert errors(logits_of(model, name, tokens), logits_of(model, F16, tokens))[200:].mean() < bound


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_pages_are_those_of_the_library(twin, family):
    """The first layer's rows depend on no cache."""
    reader, tokens, seen = GgufReader(plan(twin(family), log=False), 1), text(400), []
    reader.read(tokens, None, seen.append)
    q, k, v = seen[0].q, seen[0].k.half(), seen[0].v.half()
    layer = LayerCache("pack4", k.shape[1], k.shape[3], torch.float16)
    layer.step(q.half(), k, v)
    expected = layer.dequantize(torch.float32)[0][0].transpose(0, 1)

    session = Session(reader.model, "pack4", 512, 1)
    session.read(tokens)
    found = first_layer_keys(session, expected.shape)
    found = torch.cat([found[..., 0::2], found[..., 1::2]], -1) if family == "llama" else found
    coded = slice(128, 320)
    same = (found[coded] - expected[coded]).norm(dim=-1) < 0.005 * expected[coded].norm(dim=-1)
    assert same.float().mean() > 0.9  # the queries differ in their last bits, which tips a few roundings
    assert (found[coded] - k[0].transpose(0, 1)[coded]).norm() > 0.05 * expected[coded].norm()


class Trio:
    """Does everything to a packed cache, and to llama.cpp's own q8_0 and f16."""

    def __init__(self, model, name, unified, seed):
        self.sessions = [Session(model, cache, 3 * 1024, 2, sequences=3, unified=unified) for cache in (name, Q8, F16)]
        self.random, self.unified, self.saved, self.errors = random.Random(seed), unified, [], []

    def length(self, sequence):
        return self.sessions[-1].length(sequence)

    def call(self, name, *numbers):
        for session in self.sessions:
            memory_call(name, session, *numbers)

    def decode(self):
        entries = []
        for sequence in self.random.sample(range(3), self.random.randint(1, 3)):
            if self.length(sequence) > 800:
                self.call("rm", sequence, -1, -1)
            count, first = self.random.choice([1, 1, 1, 2, 5, 33, 64, 130]), self.length(sequence)
            entries += [
                (token, at, sequence, True) for at, token in enumerate(text(count, self.random.random()), first)
            ]
        if self.random.random() < 0.2:
            entries.sort(key=lambda entry: entry[1] - self.length(entry[2]))  # the sequences in turns
        *found, exact = (session.run(entries) for session in self.sessions)
        self.errors.append([errors(each, exact) for each in found])

    def cut(self):
        sequence = self.random.randrange(3)
        lost = self.random.choice([1, 3, 70, self.random.randint(0, self.length(sequence))])
        self.call("rm", sequence, max(self.length(sequence) - lost, 0), -1)

    def share(self):
        source, target = self.random.sample(range(3), 2)
        self.call("rm", target, -1, -1)
        self.call("cp", source, target, -1, self.random.randint(1, self.length(source) + 1) if self.unified else -1)
        self.decode()  # llama.cpp copies a stream with its next batch

    def park(self):
        sequence = self.random.randrange(3)
        if self.length(sequence):
            self.saved.append([session.save(sequence) for session in self.sessions])
            sequence = self.random.randrange(3)
            self.call("rm", sequence, -1, -1)
            for session, state in zip(self.sessions, self.random.choice(self.saved), strict=True):
                session.restore(state, sequence)

    def shift(self):
        """As --context-shift does. Shared cells would move under the other sequence too."""
        sequence = self.random.randrange(3)
        if (length := self.length(sequence)) > 20:
            for session in self.sessions:
                session.restore(session.save(sequence), sequence)
            first, lost = self.random.randint(0, length // 2), self.random.randint(1, length // 3)
            self.call("rm", sequence, first, first + lost)
            self.call("add", sequence, first + lost, -1, -lost)
            self.decode()


def cases(seeds):
    return [(family, unified, seed) for family in FAMILIES for unified in (True, False) for seed in seeds]


@pytest.mark.parametrize("name", CLOSE)
@pytest.mark.parametrize(
    ("family", "unified", "seed"),
    [*cases([0]), *(pytest.param(*case, marks=pytest.mark.slow) for case in cases([1, 2, 3]))],
)
def test_random_operations(twin, family, unified, seed, name):
    trio = Trio(Model(twin(family)), name, unified, f"{family} {seed}")
    operations = [*[trio.decode] * 5, trio.cut, trio.cut, trio.share, trio.park]
    if family == "lfm2":  # a recurrent state cannot be cut
        operations = [*[trio.decode] * 3, trio.park]
    elif family in ("llama", "qwen3", "deepseek2"):
        operations.append(trio.shift)
    for _ in range(70):
        trio.random.choice(operations)()
    ours, q8_0 = np.concatenate(trio.errors, 1)
    assert ours.max() < (CLOSE[name] if name == "float16" else q8_0.max()) and ours.mean() < q8_0.mean()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("length", [140, 300, 900])
def test_parking_a_slot_again_and_again_adds_no_error(twin, family, length):
    model, tokens = Model(twin(family)), text(length + 20)
    session, own = (Session(model, cache, 2048, 1) for cache in ("pack4", F16))
    session.read(tokens[:length]), own.read(tokens[:length])
    state, exact, unparked = session.save(), own.predict(tokens[length:]), session.predict(tokens[length:])
    for _ in range(12):
        session.restore(state)
        state = session.save()
    parked = session.predict(tokens[length:])
    if family in WINDOWED or length == 140:  # a few rows leave no room for a snapshot
        assert errors(parked, exact).mean() < 1.5 * errors(unparked, exact).mean()
    else:
        assert np.array_equal(parked, unparked)


def test_a_slot_keeps_nothing_of_its_last_client(twin):
    """The next one reuses the opening of the chat template, and runs beside another."""
    model, template, question = Model(twin("llama")), text(30), text(400, 1)

    def answer(earlier, neighbour):
        session = Session(model, "pack2", 2048, 1, sequences=2)
        session.read(template + earlier)
        memory_call("rm", session, 0, len(template), -1)
        steps = zip(range(len(question)), question, neighbour, strict=True)
        return [session.run([(own, 30 + at, 0, True), (other, at, 1, False)]) for at, own, other in steps]

    assert np.array_equal(answer(text(300, 2), text(400, 3)), answer([7] * 300, text(400, 4)))


def test_a_state_of_another_format_or_a_damaged_one_fails_without_harm(twin, capfd):
    model, tokens = Model(twin("llama")), text(700)
    saving, session = Session(model, "pack4", 1024, 1), Session(model, "pack3", 1024, 1)
    saving.read(tokens)
    session.restore(state := saving.save())
    with pytest.raises(ValueError, match="failed"):
        session.predict([5])
    assert "saved as pack4 for 2 heads of 32 and 32, but is pack3" in capfd.readouterr().err

    expected, start = saving.predict([5]), state.tobytes().index(b"\xff\x7fkvpack")
    for at in range(start + 12, start + 112):
        damaged = state.copy()
        damaged[at] ^= 0x55
        saving.restore(damaged)
        saving.restore(state)
        assert np.array_equal(saving.predict([5]), expected)


def test_a_state_of_the_f16_cache_is_packed(twin):
    model, tokens = Model(twin("llama")), text(700)
    own, session = Session(model, F16, 1024, 1), Session(model, "pack8", 1024, 1)
    own.read(tokens[:600])
    session.restore(own.save())
    assert 1e-3 < errors(session.predict(tokens[600:]), own.predict(tokens[600:])).max() < CLOSE["pack8"]


@pytest.mark.parametrize(
    ("options", "name", "flash", "reason"),
    [
        ({"head": 24}, "pack4", True, "multiple of 16 channels up to 512, not 24: layers 0 1 2 3."),
        ({}, "pack8,2:pack4+3+2", True, "pack4+3+2 is not for 2 KV heads: layers 2."),
        ({}, "pack4", False, "flash attention"),
    ],
)
def test_what_cannot_be_packed_stays_with_llama_cpp_and_says_so(twin, options, name, flash, reason, capfd):
    model, tokens = Model(twin("qwen3", **options)), text(300)
    session, own = (Session(model, cache, 512, 1, flash=flash) for cache in (name, F16))
    assert reason in capfd.readouterr().err
    session.read(tokens[:250]), own.read(tokens[:250])
    session.restore(session.save())
    assert errors(session.predict(tokens[250:]), own.predict(tokens[250:])).max() < CLOSE["pack8"]


def test_tokens_that_see_each_other(twin):
    """As those of an image do."""
    model, tokens, found = Model(twin("gemma2")), text(500), []
    for cache in ("pack8", F16):
        session = Session(model, cache, 1024, 1)
        session.read(tokens[:300])
        library().llama_set_causal_attn(ctypes.c_void_p(session.handle), False)
        image = session.predict(tokens[300:480])
        library().llama_set_causal_attn(ctypes.c_void_p(session.handle), True)
        found.append(np.concatenate([image, session.predict(tokens[480:])]))
    assert errors(*found).max() < CLOSE["pack8"]


@pytest.mark.parametrize("chunk", [1, 50, 512])
def test_keys_that_outgrow_the_opening_get_a_balance_of_their_own(twin, chunk):
    """In a run of one token, the slow rotary channels stand still."""
    model, found = Model(twin("qwen3", head=128)), []
    for opening in ([7] * 130, text(130, 1)):
        tokens, keys = opening + text(900), []
        for cache in ("pack4", F16):
            session = Session(model, cache, 2048, 1)
            for first in range(0, len(tokens), chunk):
                session.read(tokens[first : first + chunk])
            keys.append(first_layer_keys(session, (len(tokens), 2, 128))[400:900].numpy())
        found.append(errors(*keys).mean())
    assert found[0] < 1.1 * found[1]
