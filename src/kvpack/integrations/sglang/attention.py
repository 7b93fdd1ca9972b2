"""SGLang's attention backend for kvpack's formats: its batches and requests, translated for the served cache."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from sglang.srt.hf_transformers import get_tokenizer
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.runtime_context import get_forward, get_memory, get_model, get_serving
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.integrations.sglang.arguments import refusal
from kvpack.integrations.sglang.pool import PackPool
from kvpack.methods.pages import PAGE_TOKENS, SINK_TOKENS
from kvpack.planning.engines.sglang_pack import BACKEND
from kvpack.served import Arrival


class PackAttention(AttentionBackend):
    def __init__(self, runner: Any) -> None:
        self.runner, self.token_to_kv_pool = runner, runner.token_to_kv_pool
        self.req_to_token_pool, self.runner_ids = runner.req_to_token_pool, runner.runner_ids
        if not isinstance(pool := getattr(self.token_to_kv_pool, "full_kv_pool", self.token_to_kv_pool), PackPool):
            raise ValueError(f"--attention-backend {BACKEND} needs one of kvpack's formats: --kv-cache-dtype pack4.")
        self.cache, self._is_measured = pool.cache, False
        #: By slot, the requests that have been given a row and have not run yet. Their hits are not known yet.
        self._arrivals: dict[int, Arrival] = {}
        self._watch(self.req_to_token_pool)
        if any(store.config.latent for store in self.cache.stores.values()):
            _always_absorb()

    def _watch(self, requests: Any) -> None:
        allocate, clear = requests.alloc, requests.clear

        def alloc(batch: Sequence[Any]) -> Any:
            new = [request for request in batch if not request.kv.holds_kv]  # the others go on with their next chunk
            if (rows := allocate(batch)) is not None:
                for one in new:
                    opening = (*one.origin_input_ids[:SINK_TOKENS], *one.output_ids[:SINK_TOKENS])
                    self._arrivals[one.kv.req_pool_idx] = Arrival(0, opening, (one.extra_key, one.cache_salt))
            return rows

        def flush() -> None:
            """SGLang has dropped every page, as it does for new weights."""
            clear()
            self._is_measured = False

        requests.alloc, requests.clear = alloc, flush

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """The cache has had its fixed addresses since it was allocated."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        batch, slots = forward_batch, forward_batch.req_pool_indices
        # Read in every step, because the radix cache replaces a request's pages by equal ones that it already has.
        firsts = [self.req_to_token_pool.req_to_token[:, ::PAGE_TOKENS][slots]]
        if len(self.cache.pages) > 1:  # a page that has left the window becomes page 0
            firsts.append(self.token_to_kv_pool.translate_loc_from_full_to_swa(firsts[0]))
        tables = [first // PAGE_TOKENS for first in firsts]
        if batch.forward_mode.is_decode():
            self.cache.begin_decoding(slots, batch.seq_lens - 1, tables)
        elif not batch.forward_mode.is_idle():
            self.cache.begin(slots, batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, tables)

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        """A layer that reads another's cache has that one's `layer_id`, and no keys."""
        config = self.cache.stores[layer.layer_id].config
        if config.latent and k is not None:
            k, v = k.split([config.key_dim, config.value_dim], -1)
        sizes = None if k is None or v is None else (*k.shape[1:], v.shape[2])
        if others or sizes != ((config.kv_heads, config.key_dim, config.value_dim) if save_kv_cache else None):
            raise refusal(f"the attention of this model's layer {layer.layer_id}, which is not as its config describes")
        self.kv_layers.read(layer.layer_id)  # waits for the pages that are on their way from the host
        # SGLang's window does not count the query itself.
        window = layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else None
        sinks = None if sinks is None else sinks.float()
        options = AttentionOptions(float(layer.scaling), window, softcap=layer.logit_cap or None, sinks=sinks)
        return self.cache.attend(layer.layer_id, q.reshape(len(q), layer.tp_q_head_num, -1), k, v, options).flatten(1)

    forward_decode = forward_extend

    def admit(self, batch: Any) -> None:
        """Before each pass: readies the slots of the requests that start in it, or return after a retraction."""
        if not self._arrivals or not batch.forward_mode.is_extend():
            return
        if not self._is_measured:
            self.measure()
        slots = batch.req_pool_indices if batch.req_pool_indices_cpu is None else batch.req_pool_indices_cpu
        hits = zip(slots.tolist(), batch.extend_prefix_lens_cpu, strict=True)
        new = {slot: self._arrivals.pop(slot)._replace(hit=hit) for slot, hit in hits if slot in self._arrivals}
        # Our own passes have one spare recurrent state, so a hybrid's requests take turns.
        for arrivals in [{slot: new[slot]} for slot in new] if self.req_to_token_pool.holds_state_slots else [new]:
            self.cache.admit(arrivals, self._read)

    def measure(self) -> None:
        options, model, tokenizer = get_serving(), self.runner.model_config, None
        if self.cache.unmeasured and not options.skip_tokenizer_init:
            known = {"trust_remote_code": get_model().trust_remote_code, "revision": get_model().revision}
            tokenizer = get_tokenizer(options.tokenizer_path, tokenizer_mode=options.tokenizer_mode, **known)
        self.cache.measure(tokenizer, model.vocab_size, model.context_len - 1, self._read)
        self._is_measured = True
        if get_memory().enable_hierarchical_cache:  # stored pages outlive a flush, so their statistics must too
            self.cache.unmeasured = []

    @torch.no_grad()
    def _read(self, prompts: Mapping[int, Sequence[int]]) -> None:
        """A pass of the cache's own, which every rank makes alike. To SGLang, it runs in the row that pads."""
        batch, backend = _batch_of(list(prompts.values()), self.cache.device), self.runner.attn_backend
        context = forward_context(ForwardContext(attn_backend=backend), forward_batch=batch)
        with context, get_forward().scoped(forward_batch=batch):
            if backend is not self:
                backend.linear_attn_backend.state_pool.clear_slots(batch.req_pool_indices)
                backend.linear_attn_backend.init_forward_metadata(batch)
            self.runner.model.forward(batch.input_ids, batch.positions, batch)


def _batch_of(prompts: list[Sequence[int]], device: torch.device) -> ForwardBatch:
    counts = [len(tokens) for tokens in prompts]
    ids = torch.tensor([token for tokens in prompts for token in tokens], device=device)
    positions = torch.cat([torch.arange(count) for count in counts]).to(device)
    lengths = torch.tensor(counts, device=device)
    return ForwardBatch(
        forward_mode=ForwardMode.EXTEND,
        batch_size=len(counts),
        input_ids=ids,
        positions=positions,
        mrope_positions=positions.repeat(3, 1),
        req_pool_indices=torch.zeros_like(lengths),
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


def _always_absorb() -> None:
    """For prompts too, where SGLang would expand the latents and store them by itself."""
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod

    AttentionBackendRegistry.register(BACKEND, lambda *_: AttnForwardMethod.MLA)
