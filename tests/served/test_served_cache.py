"""The served cache under a scheduler of a few lines, which reaches more lengths and batches than an engine's tests."""

import random
from dataclasses import dataclass, field

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from kvpack.backends.call import AttentionOptions
from kvpack.calibration.file import statistics_fields
from kvpack.planning.capacity import KEPT_SINKS
from kvpack.planning.model.layers import LayerGeometry
from kvpack.served import TOKENS_AFTER_HIT, Arrival, Place, ServedCache, ServedLayer
from kvpack.served.passes import BOUND_SIZES, LONG_CHUNK

CPU, WIDTH, VOCABULARY, LONGEST = torch.device("cpu"), 32, 50, 1024
FULL = LayerGeometry("full", 4, 2, WIDTH, WIDTH)
SLIDING = LayerGeometry("sliding", 4, 2, WIDTH, WIDTH, window=100)
LATENT = LayerGeometry("full", 4, 1, 2 * WIDTH, WIDTH, latent=True)


def cache_of(name, *shapes, backend="cpu", **options):
    layers = {index: ServedLayer(shape, name, backend) for index, shape in enumerate(shapes or [FULL])}
    return ServedCache(layers, CPU, torch.float32, **options)


class Model:
    """A token's rows depend on it and on its position, so equal prefixes have equal pages."""

    def __init__(self, cache, outliers=1.0):
        self.cache, self.outliers, chance = cache, outliers, torch.Generator().manual_seed(0)
        self.tables = {}
        for index, layer in cache.layers.items():
            shape, config = layer.geometry, cache.stores[index].config
            sizes = (4, config.query_dim), (shape.kv_heads, shape.key_dim), (shape.kv_heads, shape.value_dim)
            self.tables[index] = [torch.randn(VOCABULARY + LONGEST, *size, generator=chance) / 2 for size in sizes]

    def rows(self, layer, tokens, first=0):
        positions = VOCABULARY + first + torch.arange(len(tokens))
        q, k, v = (table[list(tokens)] + table[positions] for table in self.tables[layer])
        return q / self.outliers, k * self.outliers, v

    def options(self, layer):
        return AttentionOptions(window=self.cache.layers[layer].geometry.window)

    def forward(self, layer, chunks, **options):
        """Each chunk is its tokens and its first position."""
        q, k, v = map(torch.cat, zip(*(self.rows(layer, *chunk) for chunk in chunks), strict=True))
        return self.cache.attend(layer, q, k, v, self.options(layer), **options)

    def read(self, prompts):
        for layer in self.tables:
            self.forward(layer, [(tokens, 0) for tokens in prompts.values()])

    def error(self, layer, tokens, out, image=None):
        """Of the outputs for the last tokens."""
        q, k, v = (x.transpose(0, 1) for x in self.rows(layer, tokens))
        if self.cache.layers[layer].geometry.latent:
            k, v = torch.cat([k, v], -1), k
        behind = torch.arange(len(tokens))[:, None] - torch.arange(len(tokens))
        visible = (behind >= 0) & (behind < (self.options(layer).window or LONGEST))
        if image:
            visible[image, image] = True
        exact = scaled_dot_product_attention(q[:, -len(out) :], k, v, visible[-len(out) :], enable_gqa=True)
        return ((out.transpose(0, 1) - exact).norm() / exact.norm()).item()


@dataclass
class Request:
    tokens: list
    slot: int
    length: int = 0
    pages: list = field(default_factory=list)


class Scheduler:
    """Shares full pages by their tokens, and spoils whatever a request leaves behind."""

    def __init__(self, cache, seed, slots=6, pages=600):
        self.cache, self.model, self.chance = cache, Model(cache), random.Random(seed)
        cache.allocate([pages, pages], slots, LONGEST, tables={1: 1})
        self.slots, self.fresh = list(range(1, slots)), iter(range(1, pages))
        self.running, self.shared, self.finished, self.hits = [], {}, [self.draw(200)], 0
        self.top = pages

    def draw(self, count):
        return [self.chance.randrange(VOCABULARY) for _ in range(count)]

    def arrive(self):
        known = self.chance.choice(self.finished)[: self.chance.choice([0, 130, 300])]
        request = Request(known + self.draw(self.chance.choice([1, 3, 70, 70, LONG_CHUNK])), self.slots.pop())
        while (end := request.length + 64) <= len(request.tokens) - TOKENS_AFTER_HIT:
            if (page := self.shared.get(tuple(request.tokens[:end]))) is None:
                break
            request.length, request.pages = end, [*request.pages, page]
        for store in self.cache.stores.values():
            for rows in store.slots.values():
                rows[request.slot] = torch.nan
        self.hits += request.length > 0
        self.running.insert(self.chance.randint(0, len(self.running)), request)
        return request.slot, Arrival(request.length, request.tokens)

    def step(self):
        """Yields the error of each request in each layer."""
        chance, running = self.chance, self.running
        count = min(chance.choice([0, 0, 1, 2]), len(self.slots))
        self.cache.admit(dict(self.arrive() for _ in range(count or not running)), self.model.read)
        chunks = []
        for request in running:
            rest = request.tokens[request.length :][: chance.choice([40, LONGEST])]
            drafts = chance.randint(0, self.cache.drafts) if request.length == len(request.tokens) - 1 else 0
            chunks.append((rest + self.draw(drafts), request.length))
            while 64 * len(request.pages) < request.length + len(chunks[-1][0]):
                request.pages.append(next(self.fresh))
        padding = [0] * chance.randint(0, 1)
        table = torch.tensor([(one.pages + [0] * 16)[:16] for one in running] + [[0] * 16] * len(padding))
        counts = [len(tokens) for tokens, _ in chunks]
        slots, lengths = [one.slot for one in running] + padding, [one.length for one in running] + padding
        self.cache.begin(slots, lengths, counts + padding, [table, (self.top - table) % self.top])
        for layer in self.cache.layers:
            for request, (tokens, _), out in zip(
                running, chunks, self.model.forward(layer, chunks).split(counts), strict=True
            ):
                yield self.model.error(layer, request.tokens[: request.length] + tokens, out)
        for request, (tokens, _) in zip(list(running), chunks, strict=True):
            self.advance(request, tokens)

    def advance(self, request, tokens):
        known = len(request.tokens) - request.length
        request.tokens += tokens[known : known + self.chance.randint(0, self.cache.drafts)]  # the accepted drafts
        request.length = min(request.length + len(tokens), len(request.tokens))
        request.tokens += self.draw(request.length == len(request.tokens))
        for index, page in enumerate(request.pages[: request.length // 64]):
            self.shared.setdefault(tuple(request.tokens[: 64 * index + 64]), page)
        if self.chance.random() < 0.08 or request.length > 900:
            self.running.remove(request)
            self.slots.append(request.slot)
            self.finished.append(request.tokens)


@pytest.mark.parametrize(
    ("backend", "drafts", "seed", "steps"),
    [("cpu", 0, 0, 70), ("cpu", 1, 1, 70), ("cpu", 16, 2, 70), ("torch", 4, 0, 25)],
)
def test_random_traffic_gets_exact_attention(backend, drafts, seed, steps):
    scheduler = Scheduler(cache_of("pack8", FULL, SLIDING, LATENT, backend=backend, drafts=drafts), seed)
    errors = [error for _ in range(steps) for error in scheduler.step()]
    assert all(error < 0.02 for error in errors) and len(errors) > 3 * steps and scheduler.hits


def run(cache, model, tokens, length, slot=1, **options):
    cache.begin([slot], [length], [len(tokens) - length], [torch.arange(1, 17)[None]], **options)
    return model.forward(0, [(tokens[length:], length)], sees_images=True)


def started(name, **options):
    cache = cache_of(name, **options)
    cache.allocate([17], 40, LONGEST)
    return cache, Model(cache), random.Random(0).choices(range(VOCABULARY), k=600)


@pytest.mark.parametrize("prompts_first", [False, True])
def test_decoding_rows_and_prompts_get_a_call_each(prompts_first, monkeypatch):
    cache, model, tokens = started("pack4")
    counts, shapes = [1, 1, 1, 30, LONG_CHUNK, 1, 9][:: -1 if prompts_first else 1], []

    def record(step, q, *_):
        shapes.append((q.shape[0], step.spans[:, -1].tolist(), step.host_spans is not None))

    monkeypatch.setattr(cache.stores[0], "run", record)
    cache.begin(range(1, 8), [0] * 7, counts, [torch.zeros(7, 9)])
    model.forward(0, [(tokens[:count], 0) for count in counts])
    short = [9, 1, 30] if prompts_first else [30, 1, 9]
    assert shapes == [(3, [1, 1, 1], False), (1, short, False), (1, [LONG_CHUNK], True)]


def test_a_replayed_decoding_step_follows_its_buffers():
    """As in a CUDA graph, the kernels that were bound for a padded batch run again without being asked for."""
    cache, model, tokens = started("pack8")
    run(cache, model, tokens[:200], 0)
    table, store = torch.arange(1, 17).repeat(4, 1), cache.stores[0]
    cache.begin_decoding(torch.zeros(4, dtype=torch.long), torch.zeros(4, dtype=torch.long), [table])
    captured = store.bind(cache._calls[0].step(0, 0, False))
    for rows in range(1, 2 * BOUND_SIZES):
        cache.begin_decoding(*torch.zeros(2, rows, dtype=torch.long), [torch.zeros(rows, 1)])
    assert cache._passes._decoding_steps.cache_info().currsize == BOUND_SIZES
    cache.begin_decoding(torch.tensor([1, 0, 0, 0]), torch.tensor([200, 0, 0, 0]), [table])
    q, k, v = (x.repeat(4, 1, 1)[:, :, None] for x in model.rows(0, tokens[200:201], 200))
    captured.step(q, k, v, out := torch.zeros_like(q), AttentionOptions())
    assert model.error(0, tokens[:201], out[:1, :, 0]) < 0.02 and not out[1:].any()


def test_a_layer_reads_what_another_has_stored():
    cache, model, tokens = started("pack8", shared=True)
    for length, end in ((0, 200), (200, 201), (201, 270)):
        run(cache, model, tokens[:end], length)
        out = cache.attend(0, model.rows(0, tokens[length:end], length)[0], None, None, AttentionOptions())
        assert model.error(0, tokens[:end], out) < 0.02


def test_an_image_sees_itself_whole():
    cache, model, tokens = started("pack8")
    run(cache, model, tokens[:70], 0)
    out = run(cache, model, tokens[:100], 70, images={0: [(10, 20), (75, 95), (120, 130)]})
    assert model.error(0, tokens[:100], out, image=slice(75, 96)) < 0.02 < model.error(0, tokens[:100], out)


@pytest.mark.parametrize("name", ["pack8", "pack3+5"])
def test_a_full_page_is_never_written_again(name):
    cache, model, tokens = started(name)
    run(cache, model, tokens[:128], 0)
    for pages in cache.stores[0].pages:
        pages[1:3] = 0
    for length, end in ((128, 191), (191, 192), (192, 400)):
        run(cache, model, tokens[:end], length)
    assert not any(pages[1:3].any() for pages in cache.stores[0].pages)


def test_sinks_are_kept_for_the_latest_openings_of_each_namespace():
    cache, model, _ = started("pack4")
    made = []

    def admit(token, namespace=None):
        cache.admit({1: Arrival(64, [token] * 5, namespace)}, lambda prompts: made.append(model.read(prompts)))
        return len(made)

    assert [admit(0), admit(0), admit(0, "salt")] == [1, 1, 2]
    assert [admit(token) for token in range(1, KEPT_SINKS)][-1] == admit(0, "salt") == admit(0) - 1
    with pytest.raises(ValueError, match="whole pages"):
        cache.admit({1: Arrival(63, [0] * 5)})


def test_measured_statistics_tame_outlier_channels_and_change_the_digest():
    cache, model, tokens = started("pack4")
    model.outliers = torch.ones(WIDTH).index_fill(0, torch.tensor([3, 3 + WIDTH // 2]), 30)
    errors, digests = [], []
    for _ in range(2):
        run(cache, model, tokens[:448], 0)
        errors.append(model.error(0, tokens[:500], run(cache, model, tokens[:500], 448)))
        digests.append(cache.digest())
        cache.measure(None, VOCABULARY, LONGEST, model.read)
    assert errors[1] < 0.15 and errors[1] < errors[0] / 2
    assert digests[0] != digests[1] == cache.digest()


def test_the_digest_covers_what_pages_mean():
    def digest(rank=0, dtype=torch.float32, **fields):
        return ServedCache({0: ServedLayer(FULL, "pack4/fp8", "cpu")._replace(**fields)}, CPU, dtype, rank, 2).digest()

    known = statistics_fields(torch.rand(2, WIDTH) + 1, torch.eye(WIDTH).repeat(2, 1, 1))
    others = [{"format": "pack3/fp8"}, {"value_scale": [2.0]}, {"dtype": torch.float16}, {"statistics": known}]
    digests = [digest(), *(digest(**fields) for fields in others), digest(1, statistics=known)]
    assert len(set(digests)) == len(digests) and digest(backend="torch") == digests[0]


@pytest.mark.parametrize(("ranks", "heads"), [(1, [[0, 1]]), (2, [[0], [1]]), (4, [[0], [0], [1], [1]])])
def test_ranks_split_or_copy_the_heads_and_count_their_bytes_alike(ranks, heads):
    balance = torch.rand(2, WIDTH) + 1
    layer = ServedLayer(FULL, "pack3+5", "cpu", statistics=statistics_fields(balance, torch.zeros(2, WIDTH, WIDTH)))
    caches = [ServedCache({0: layer}, CPU, torch.bfloat16, rank, ranks) for rank in range(ranks)]
    stores = [cache.stores[0] for cache in caches]
    assert all(torch.equal(store.frozen.balance, balance[own]) for store, own in zip(stores, heads, strict=True))
    assert {cache.page_bytes() for cache in caches} == {max(sum(x.nbytes for x in store.pages) for store in stores)}
    assert {cache.slot_bytes() for cache in caches} == {sum(rows.nbytes for rows in stores[0].slots.values())}


def test_an_engines_own_memory_serves_like_ours():
    ours, model, tokens = started("pack4")
    placed, pool = cache_of("pack4"), torch.zeros(17, ours.slot_bytes() + ours.page_bytes() + 128, dtype=torch.uint8)
    placed.place({0: Place(pool[:, ours.slot_bytes() :], pool)}, 17, LONGEST, 2)
    for length, end in ((0, 300), (300, 301)):
        assert torch.equal(run(placed, Model(placed), tokens[:end], length), run(ours, model, tokens[:end], length))
