"""SGLang's attention backend for kvpack's formats: each forward pass as a `Step`, and each layer as one call."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from sglang.srt.hf_transformers import get_tokenizer
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.runtime_context import get_forward, get_model, get_serving
from torch import Tensor

from kvpack.backends.call import AttentionOptions, Span
from kvpack.cache.shared_pages import replace_statistics, shared_spans
from kvpack.cache.store import Step
from kvpack.codecs.statistics import HeadStatistics
from kvpack.integrations.sglang.arguments import refusal
from kvpack.integrations.sglang.plugin import logger
from kvpack.integrations.sglang.pool import PackPool
from kvpack.integrations.starting import passages_for_statistics
from kvpack.methods.pages import PAGE_TOKENS, pages_for
from kvpack.planning.engines.sglang_pack import BACKEND

#: SGLang gives row 0 and page 0 to no request. It pads with them, and the plugin's own passes write there.
SPARE_SLOT = 0
_TOKENS = Span._fields.index("tokens")


class PackAttention(AttentionBackend):
    def __init__(self, runner: Any) -> None:
        if not isinstance(runner.token_to_kv_pool, PackPool):
            raise ValueError(f"--attention-backend {BACKEND} needs one of kvpack's formats: --kv-cache-dtype pack4.")
        self.runner, self.token_to_kv_pool = runner, runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        self._device, slots = self.token_to_kv_pool.layout.device, len(self.req_to_token_pool.req_to_token)
        #: By slot, the first position that its request wrote there: the length of its prefix hit.
        self._first_exact = [0] * slots
        self._first_exact_on_device = torch.zeros(slots, dtype=torch.int32, device=self._device)
        self._observers: dict[int, HeadStatistics] = {}
        self._passages: list[list[int]] = []
        self.init_cuda_graph_state(slots, slots)
        if any(store.config.latent for store in self.token_to_kv_pool.stores):
            _always_absorb()

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Captured graphs hold these addresses."""
        if max_bs > len(getattr(self, "_spans", ())):
            self._table = self._first_exact_on_device.new_zeros(max_bs, pages_for(self.req_to_token_pool.row_width))
            self._spans = self._table.new_zeros(max_bs, len(Span._fields))
            self._offsets = torch.arange(max_bs + 1, dtype=torch.int32, device=self._device)
            self._steps: dict[int, Step] = {}

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """A decoding step is described on the device, and without waiting for it."""
        batch, slots = forward_batch, forward_batch.req_pool_indices
        if batch.forward_mode.is_idle():
            return
        if batch.forward_mode.is_decode():
            step = self._begin(batch.batch_size, None)
            offsets, first_exact = self._offsets[: batch.batch_size + 1], self._first_exact_on_device[slots]
            step.spans.copy_(shared_spans(slots, first_exact, batch.seq_lens - 1, offsets, drafts=0))
            step.spans[:, _TOKENS] = slots != SPARE_SLOT  # a row that pads a graph has no token
        else:
            rows = _slots_of(batch)
            hits = [self._first_exact[slot] for slot in rows]
            step = self._begin_chunks(rows, hits, batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu)
        # Read in every step, because the radix cache replaces a request's pages by equal ones that it already has.
        firsts = self.req_to_token_pool.req_to_token[:, ::PAGE_TOKENS][slots]
        torch.floor_divide(firsts, PAGE_TOKENS, out=step.block_table)

    def _begin(self, rows: int, host_spans: list[Span] | None) -> Step:
        if rows not in self._steps:
            self._steps[rows] = Step(self._table[:rows], self._spans[:rows])
        self.forward_metadata = step = self._steps[rows]
        step.host_spans, step.padded = host_spans, host_spans is None
        return step

    def _begin_chunks(self, slots: list[int], hits: list[int], lengths: list[int], counts: list[int]) -> Step:
        known, offsets = torch.tensor([slots, hits, lengths]), torch.tensor([0, *accumulate(counts)])
        spans = shared_spans(known[0], known[1], known[2], offsets, drafts=0)
        step = self._begin(len(slots), [Span(*row) for row in spans.tolist()])
        step.spans.copy_(spans.int(), non_blocking=True)
        return step

    def forward_extend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, forward_batch: Any, save_kv_cache: bool = True, **others: Any
    ) -> Tensor:
        """q is [tokens, heads * width] or [tokens, heads, width], and k and v are [tokens, KV heads, width]."""
        store = self.token_to_kv_pool.stores[layer.layer_id]
        config, q = store.config, q.reshape(len(q), layer.tp_q_head_num, -1)
        if config.latent:
            k, v = k.split([config.key_dim, config.value_dim], -1)
        if (
            others
            or not save_kv_cache
            or (*k.shape[1:], v.shape[2]) != (config.kv_heads, config.key_dim, config.value_dim)
        ):
            raise refusal(f"the attention of this model's layer {layer.layer_id}, which is not as its config describes")
        if observer := self._observers.get(layer.layer_id):
            observer.add((torch.zeros_like(k) if config.latent else q).transpose(0, 1), k.transpose(0, 1))
        step: Step = self.forward_metadata
        out = (q.new_zeros if step.padded else q.new_empty)((*q.shape[:2], config.output_dim))
        # SGLang's window does not count the query itself.
        window = layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else None
        options = AttentionOptions(float(layer.scaling), window, softcap=layer.logit_cap or None)
        rows = len(q) if step.host_spans is None else 1
        q, k, v, result = (x.unflatten(0, (rows, -1)).transpose(1, 2) for x in (q, k, v, out))
        store.run(step, q, k, v, options, out=result)
        return out.flatten(1)

    forward_decode = forward_extend

    def admit(self, batch: Any) -> None:
        """Before each pass: readies the slots of the requests that start in it, or return after a retraction."""
        pool = self.token_to_kv_pool
        if not pool.arrivals or not batch.forward_mode.is_extend():
            return
        self.fix_statistics()
        missing = {}
        for slot, hit in zip(_slots_of(batch), batch.extend_prefix_lens_cpu, strict=True):
            if (opening := pool.arrivals.pop(slot, None)) is not None:
                self._first_exact[slot] = hit
                if hit and not pool.load_sinks(slot, opening):
                    missing[slot] = opening
        self._first_exact_on_device.copy_(torch.tensor(self._first_exact, dtype=torch.int32), non_blocking=True)
        if missing:  # sinks depend on nothing but their own tokens, so a pass over those makes them again
            self._read({slot: opening.tokens for slot, opening in missing.items()})
            for slot, opening in missing.items():
                pool.keep_sinks(slot, opening)

    def fix_statistics(self) -> None:
        """While no page is in use. They come from built-in text, so no request's data enters them."""
        pool = self.token_to_kv_pool
        if pool.statistics_are_current or not pool.layout.unmeasured:
            return
        self._passages = self._passages or _sample(self.runner)
        self._observers = {layer: HeadStatistics() for layer in pool.layout.unmeasured}
        for passage in self._passages:
            self._read({SPARE_SLOT: passage})
        for layer, seen in self._observers.items():
            replace_statistics(pool.stores[layer], seen.balance(), seen.query_moment())
        self._observers, pool.statistics_are_current = {}, True

    @torch.no_grad()
    def _read(self, prompts: dict[int, Sequence[int]]) -> None:
        """A pass of the plugin's own, which every rank makes alike. It fills these slots, and writes only to page 0."""
        counts, zeros = [len(tokens) for tokens in prompts.values()], [0] * len(prompts)
        self._begin_chunks(list(prompts), zeros, zeros, counts).block_table.zero_()
        batch = _batch_of(prompts, self._device)
        context = forward_context(ForwardContext(attn_backend=self), forward_batch=batch)
        with context, get_forward().scoped(forward_batch=batch):
            self.runner.model.forward(batch.input_ids, batch.positions, batch)


def _slots_of(batch: Any) -> list[int]:
    slots = batch.req_pool_indices_cpu
    return (batch.req_pool_indices if slots is None else slots).tolist()


def _batch_of(prompts: dict[int, Sequence[int]], device: torch.device) -> ForwardBatch:
    counts = [len(tokens) for tokens in prompts.values()]
    ids = torch.tensor([token for tokens in prompts.values() for token in tokens], device=device)
    lengths = torch.tensor(counts, device=device)
    return ForwardBatch(
        forward_mode=ForwardMode.EXTEND,
        batch_size=len(counts),
        input_ids=ids,
        positions=torch.cat([torch.arange(count) for count in counts]).to(device),
        req_pool_indices=torch.tensor(list(prompts), device=device),
        out_cache_loc=torch.zeros_like(ids),
        seq_lens=lengths,
        seq_lens_cpu=torch.tensor(counts),
        seq_lens_sum=len(ids),
        extend_num_tokens=len(ids),
        extend_seq_lens=lengths,
        extend_seq_lens_cpu=counts,
        extend_prefix_lens=torch.zeros_like(lengths),
        extend_prefix_lens_cpu=[0] * len(counts),
        extend_start_loc=lengths.cumsum(0) - lengths,
        capture_hidden_mode=CaptureHiddenMode.NULL,
    )


def _sample(runner: Any) -> list[list[int]]:
    options, model, tokenizer = get_serving(), runner.model_config, None
    if not options.skip_tokenizer_init:
        known = {"trust_remote_code": get_model().trust_remote_code, "revision": get_model().revision}
        tokenizer = get_tokenizer(options.tokenizer_path, tokenizer_mode=options.tokenizer_mode, **known)
    return passages_for_statistics(tokenizer, model.vocab_size, model.context_len - 1, logger)


def _always_absorb() -> None:
    """For prompts too, where SGLang would expand the latents and store them by itself."""
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod

    AttentionBackendRegistry.register(BACKEND, lambda *_: AttnForwardMethod.MLA)
