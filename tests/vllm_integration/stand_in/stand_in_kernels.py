"""vLLM's CPU worker, with plain torch for what its compiled kernels do: recurrent layers, and copies to the host."""

import ctypes
from dataclasses import replace
from itertools import pairwise

import torch
from torch.nn.functional import normalize, silu, softplus
from triton.runtime.interpreter import interpreter_builder
from vllm import _cpu_ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.sample import sampler

__all__ = ["CPUWorker"]

# Checking every sum for overflow takes the interpreter longer than the kernels themselves.
interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False


def replaces(module):
    return lambda function: setattr(module, function.__name__, function) or function


@replaces(sampler)
def gumbel_sample(logits, requests, temperature, *args, stock=sampler.gumbel_sample, **kwargs):
    """The interpreter takes seconds to find the largest logit of a real vocabulary."""
    if logits.shape[1] > 1024 and not temperature[requests].any():
        return logits.argmax(-1)
    return stock(logits, requests, temperature, *args, **kwargs)


@replaces(torch.ops._C)
def causal_conv1d_update_cpu_vec(x, conv_state, weight, bias, activation, conv_state_indices, *_):
    indices, kept = conv_state_indices.flatten(), weight.shape[1] - 1
    window = torch.cat([conv_state[indices, :, :kept], x[..., None]], -1)
    conv_state[indices, :, :kept] = window[..., 1:]
    out = (window * weight).sum(-1) + (0 if bias is None else bias)
    return silu(out) if activation else out


def delta_rule(state, q, k, v, g, beta):
    """Yields the output and the state [heads, key width, value width] after each token."""
    group = v.shape[1] // k.shape[1]
    q, k = (normalize(rows.float(), dim=-1, eps=1e-3).repeat_interleave(group, 1) for rows in (q, k))
    for query, key, value, decay, rate in zip(q * q.shape[-1] ** -0.5, k, v, g.exp(), beta, strict=True):
        state = state * decay[:, None, None]
        state = state + key[..., None] * (rate[:, None, None] * (value[:, None] - key[:, None] @ state))
        yield (query[:, None] @ state)[:, 0].to(v.dtype), state


def scan(states, q, k, v, g, beta, bounds, first, after):
    """Sequence i starts from `states[first[i]]`, and `after[i]` says where its last or each of its states goes."""
    out = torch.empty_like(v)
    for row, (start, end) in enumerate(pairwise(bounds.tolist())):
        steps = delta_rule(states[first[row]].float(), *(rows[start:end] for rows in (q, k, v, g, beta)))
        for token, (out[start + token], state) in enumerate(steps):
            if after.dim() == 2 or start + token + 1 == end:
                states[after[row, token] if after.dim() == 2 else after[row]] = state
    return out


@replaces(_cpu_ops)
def fused_gdn_gating_cpu(A_log, a, b, dt_bias):
    return -A_log.float().exp() * softplus(a.float() + dt_bias), b.float().sigmoid()


@replaces(_cpu_ops)
def chunk_gated_delta_rule_cpu(query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **_):
    indices = initial_state_indices
    return scan(initial_state, query[0], key[0], value[0], g, beta, cu_seqlens, indices, indices)[None], None


@replaces(_cpu_ops)
def fused_sigmoid_gating_delta_rule_update_cpu(A_log, dt_bias, q, k, v, a, b, cu_seqlens, **states):
    indices, gates = states["initial_state_indices"], fused_gdn_gating_cpu(A_log, a, b, dt_bias)
    return scan(states["initial_state_source"], q[0], k[0], v[0], *gates, cu_seqlens, indices, indices)[:, None]


@replaces(_cpu_ops)
def fused_sigmoid_gating_delta_rule_update_spec_cpu(A_log, dt_bias, q, k, v, a, b, cu_seqlens, **states):
    indices, gates = states["spec_state_indices"], fused_gdn_gating_cpu(A_log, a, b, dt_bias)
    first = indices[torch.arange(len(indices)), states["num_accepted_tokens"] - 1]
    return scan(states["initial_state_source"], q, k, v, *gates, cu_seqlens, first, indices)


def selective_step(state, x, dt, A, B, C, D):
    """One token of Mamba 2. `state` is [..., heads, width, size], and B and C are [..., groups, size]."""
    B, C = (rows.repeat_interleave(x.shape[-2] // rows.shape[-2], -2)[..., None, :] for rows in (B, C))
    state = state * (dt[..., None] * A).exp() + (dt * x)[..., None] * B
    return (state * C).sum(-1) + D * x, state


@replaces(_cpu_ops)
def mamba_chunk_scan_fwd_cpu(out, states, x, dt, A, B, C, D, z, cu_seqlens, chunk_states, cu_chunk_seqlens):
    ends = [] if chunk_states is None else cu_chunk_seqlens[1:].tolist()
    for row, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        for at in range(start, end):
            token = (x[at], dt[at, :, None], A[:, None, None], B[at], C[at], D[:, None])
            out[at], states[row] = selective_step(states[row], *token)
            if at + 1 in ends:
                chunk_states[ends.index(at + 1)] = states[row]


@replaces(_cpu_ops)
def selective_state_update_cpu(states, x, dt, A, B, C, D, z, dt_bias, _, sources, targets, null_block, out, *rest):
    out[:], state = selective_step(states[sources.flatten()], x, softplus(dt + dt_bias), A, B, C, D)
    states[(sources if targets is None else targets).flatten()] = state


@replaces(gdn_attention)
def cpu_gdn_attention_core(
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
    layer_name: gdn_attention.LayerNameType,
) -> None:
    """vLLM's own, without its demand for bfloat16."""
    context = get_forward_context()
    if context.attn_metadata is not None:
        layer = context.no_compile_layers[gdn_attention._resolve_layer_name(layer_name)]
        sizes = layer.conv1d.weight.shape[-1], gdn_attention._conv_buffer_view(layer).shape[-1]
        batch = context.attn_metadata[layer.prefix]
        gdn_attention._cpu_gdn_attention_spec_aware(layer, batch, mixed_qkv, b, a, core_attn_out, *sizes)


class HostCopies(base.OffloadingWorker):
    """Copies the very bytes that vLLM would give to the card's copy engine."""

    def __init__(self, spec):
        self.finished, self.region = [], None
        if isinstance(spec, TieringOffloadingSpec):  # the scheduler's process reads and writes it too
            sizes = spec.num_chunks, 0, spec.kv_bytes_per_chunk, spec.cpu_page_size_per_worker
            self.region = SharedOffloadRegion(spec.config.engine_id, *sizes, populate=False)
        size = spec.num_chunks * spec.kv_bytes_per_chunk
        self.memory = self.region.base_tensor if self.region else torch.empty(size, dtype=torch.uint8)
        self.chunk_bytes = spec.kv_bytes_per_chunk

    def regions(self, pointers, host):
        """A chunk is one whole block."""
        for chunk, address, size in zip(host.chunk_ids.tolist(), pointers.ptrs, pointers.sizes, strict=True):
            yield self.memory.data_ptr() + chunk * self.chunk_bytes, int(address), int(size)

    def submit_store(self, job_id, device_ptrs, dst_spec):
        for host, device, size in self.regions(device_ptrs, dst_spec):
            ctypes.memmove(host, device, size)
        return self.finish(job_id)

    def submit_load(self, job_id, src_spec, device_ptrs, expedited=False):
        for host, device, size in self.regions(device_ptrs, src_spec):
            ctypes.memmove(device, host, size)
        return self.finish(job_id)

    def shutdown(self):
        self.memory = None
        if self.region:
            self.region.cleanup()

    def finish(self, job_id):
        self.finished.append(base.TransferResult(job_id, True))
        return True

    def get_finished(self):
        finished, self.finished = self.finished, []
        return finished

    def wait(self, job_ids):
        pass

    make_compute_wait = wait


CPUOffloadingSpec.get_worker = lambda self, kv_caches: HostCopies(self)
