"""Drives a backend through the raw call shape, on pools that are as awkward as the contract allows."""

import copy

import torch

from kvpack.backends import reference
from kvpack.backends.call import AttentionOptions, PagedKV, Pool, Span
from kvpack.backends.page_io import SequenceRows
from kvpack.codecs.statistics import moment_size
from kvpack.methods import LayerFormat
from kvpack.methods.pages import EXACT_ROWS, pages_for, sealed_tokens

FORMATS = [
    *("float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2", "int8", "nvfp4", "fp4_mx_block16", "mxfp4"),
    *("pack8", "pack4", "pack3", "pack2"),
]
PACK_FORMATS = [name for name in FORMATS if name.startswith("pack")]
STANDARD_FORMATS = [name for name in FORMATS if name not in PACK_FORMATS]
# It is NaN in every float type, so reading what was never written shows.
CANARY = 0xFF
PLAIN = AttentionOptions()


def relative_error(got, wanted):
    return float((got.double() - wanted.double()).norm() / wanted.double().norm())


def allowed_error(name):
    """What the kernels promise, against float64 on the stored values."""
    layer_format = LayerFormat.parse(name)
    return 0.005 if min(layer_format.keys.bits, layer_format.values.bits) >= 8 else 0.025


def exact_attention(q, k, v, first_position, options=PLAIN):
    """float64, and written apart from the product. q is [heads, queries, width]. Returns the log-sum-exp too."""
    k, v = (x.double().repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    scores = q.double() @ k.mT * (q.shape[-1] ** -0.5 if options.scale is None else options.scale)
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    for row in range(q.shape[1]):
        position = first_position + row
        oldest = max(position + 1 - (options.window or position + 1), position - position % (options.chunk or 2**31))
        scores[:, row, :oldest] = scores[:, row, position + 1 :] = -torch.inf
    lse = scores.logsumexp(-1)
    if options.sinks is not None:
        lse = torch.logaddexp(lse, options.sinks.double()[:, None])
    return (scores - lse[..., None]).exp() @ v, lse


class Rig:
    """Sequences in shuffled blocks and slots, with gaps between pages. Chunks are lists of [heads, tokens, width]."""

    def __init__(self, bind, name, kv_heads, width, tokens, *, sequences=1, value_width=None, dtype=torch.float32):
        self.bind, self.dtype = bind, dtype
        layer_format, pages = LayerFormat.parse(name), pages_for(tokens)
        self.memory = {}

        def pool(side, method, width):
            rows, size = method.block_shape(kv_heads, width, side)
            self.memory[side] = torch.full((rows, sequences * pages + 1, size + 32), CANARY, dtype=torch.uint8)
            exact = torch.full((sequences, kv_heads, EXACT_ROWS, width), torch.nan, dtype=dtype)
            scale = torch.linspace(0.7, 1.9, kv_heads)
            blocks = self.memory[side].transpose(0, 1)[..., 16:-16]
            return Pool(method, width, blocks, scale, exact if method.exact_rows else None)

        statistics = layer_format.keys.statistics
        self.kv = PagedKV(
            keys=pool("keys", layer_format.keys, width),
            values=pool("values", layer_format.values, value_width or width),
            block_table=torch.randperm(sequences * pages, dtype=torch.int32).view(sequences, pages),
            sequences=torch.zeros(sequences, len(Span._fields), dtype=torch.int32),
            balance=torch.zeros(sequences, kv_heads, width) if statistics else None,
            moment=torch.zeros(sequences, kv_heads, moment_size(width)) if statistics else None,
        )
        self.spans = [Span(slot, 0, 0, 0, 0, 0, 0) for slot in torch.randperm(sequences).tolist()]

    def with_reference(self):
        """The same bytes, on the torch backend."""
        twin = copy.deepcopy(self)
        twin.bind = reference.bind
        return twin

    def store(self, keys, values, queries=None):
        kernels = self.describe(keys, writing=True)
        kernels.store(self._join(keys), self._join(values), queries and self._join(queries))
        self._commit()

    def step(self, queries, keys, values, options=PLAIN):
        kernels, out = self.describe(keys, writing=True), self._output(queries)
        kernels.step(self._join(queries), self._join(keys), self._join(values), out, options)
        self._commit()
        return self._split(out, queries)

    def attend(self, queries, options=PLAIN, ahead=False):
        kernels, out = self.describe(queries, writing=False), self._output(queries)
        lse = torch.full(out.shape[:3], torch.nan)
        kernels.attend(self._join(queries), out, lse, options, ahead)
        return self._split(out, queries), self._split(lse, queries)

    def stored(self, index=0):
        span = self.spans[index]
        return [SequenceRows(self.kv, index, span, side).read(0, span.length) for side in ("keys", "values")]

    def cut(self, length, index=0):
        span = self.spans[index]
        self.spans[index] = span._replace(length=length, sealed=min(span.sealed, length))

    def canaries_are_whole(self):
        gaps = [gap for memory in self.memory.values() for gap in (memory[..., :16], memory[..., -16:], memory[:, -1])]
        return all((gap == CANARY).all() for gap in gaps)

    def describe(self, chunks, writing):
        offset = 0
        for index, (span, chunk) in enumerate(zip(self.spans, chunks, strict=True)):
            tokens = chunk.shape[1]
            seal_to = max(span.sealed, sealed_tokens(span.length + tokens)) if writing else span.sealed
            self.spans[index] = span._replace(seal_to=seal_to, offset=offset, tokens=tokens)
            offset += tokens
        self.kv.sequences.copy_(torch.tensor(self.spans))
        return self.bind(self.kv)

    def _commit(self):
        self.spans = [span._replace(length=span.length + span.tokens, sealed=span.seal_to) for span in self.spans]

    def _join(self, chunks):
        """Tokens outermost, as servers lay them out."""
        return torch.cat([chunk.transpose(0, 1) for chunk in chunks]).to(self.dtype).transpose(0, 1)[None]

    def _output(self, queries):
        return torch.full((*self._join(queries).shape[:3], self.kv.values.width), torch.nan)

    def _split(self, result, queries):
        return result[0].split([chunk.shape[1] for chunk in queries], 1)
