"""In plain torch, the kernels of SGLang's that recurrent layers and Gemma 4 cannot do without. None is attention."""

from itertools import pairwise

import torch
from torch.nn import functional

CHUNK = 64


def install():
    """Those that SGLang has only for GPUs. `absent_libraries` hands it the ones whose names end in _cpu."""
    from sglang.kernels.ops.attention.fla.fused_norm_gate import FusedRMSNormGated
    from sglang.srt.arg_groups import mamba_hook
    from sglang.srt.layers.attention import hybrid_linear_attn_backend as backend
    from sglang.srt.layers.attention.mamba import mamba
    from sglang.srt.models import qwen2_moe

    torch.Tensor.pin_memory = lambda self: self
    FusedRMSNormGated.forward = lambda self, x, z: _normed(x, self.weight, x.shape[-1], self.eps) * functional.silu(z)
    qwen2_moe.fused_gate_sigmoid_mul_add = lambda x, gate, shared, out: out.add_((x @ gate).sigmoid()[:, None] * shared)
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    backend.track_mamba_states_if_needed = track_states
    backend.MambaAttnBackendBase._track_pools = lambda self: None
    mamba.causal_conv1d_fn = mamba.causal_conv1d_fn_triton = causal_conv1d_fn_cpu
    mamba.causal_conv1d_update = mamba.causal_conv1d_update_triton = causal_conv1d_update_cpu
    mamba.mamba_chunk_scan_combined, mamba.selective_state_update = scan, scan_one


def track_states(convolved, states, sources, chosen, targets, rows, **_):
    for pool in (convolved, states):
        pool[targets[:rows][chosen[:rows]]] = pool[sources[:rows][chosen[:rows]]]


def causal_conv1d_fn_cpu(x, weight, bias, *, conv_states, has_initial_state, cache_indices, query_start_loc, **_):
    """x is [channels, tokens]."""
    parts = []
    for row, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        state = conv_states[cache_indices[row]]
        goes_on = has_initial_state is not None and has_initial_state[row]
        whole = torch.cat([state.to(x.dtype) if goes_on else x.new_zeros(state.shape), x[:, start:end]], 1)
        state.copy_(whole[:, -state.shape[1] :])
        parts.append(functional.conv1d(whole, weight[:, None], bias, groups=len(x)))
    return functional.silu(torch.cat(parts, 1)).T.contiguous().T


def causal_conv1d_update_cpu(x, states, weight, bias, activation, conv_state_indices):
    whole = torch.cat([states[conv_state_indices].to(x.dtype), x[..., None]], -1)
    states[conv_state_indices] = whole[..., 1:].to(states.dtype)
    return functional.silu((whole * weight).sum(-1) + (0 if bias is None else bias))


def fused_gdn_gating_cpu(log_rate, a, b, bias):
    return (-log_rate.exp() * functional.softplus(a + bias))[None], b.sigmoid()[None]


def chunk_gated_delta_rule_cpu(q, k, v, g, beta, initial_state, cu_seqlens, initial_state_indices, **_):
    """Also returns the state before each chunk of each sequence."""
    q, k = (functional.normalize(x[0], dim=-1).repeat_interleave(v.shape[2] // x.shape[2], 1) for x in (q, k))
    out, before_chunks = torch.empty_like(v), []
    for slot, (start, end) in zip(initial_state_indices, pairwise(cu_seqlens.tolist()), strict=True):
        state = initial_state[slot]  # [heads, value width, key width]
        for at in range(start, end):
            before_chunks += [state.clone()] if (at - start) % CHUNK == 0 else []
            state *= g[0, at].exp()[:, None, None]
            surprise = (v[0, at, ..., None] - state @ k[at, ..., None]) * beta[0, at, :, None, None]
            state += surprise * k[at, :, None]
            out[0, at] = (state @ q[at, ..., None])[..., 0] * q.shape[-1] ** -0.5
    return out, None, torch.stack(before_chunks)[None]


def fused_sigmoid_gating_delta_rule_update_cpu(q, k, v, a, b, dt_bias, initial_state_source, **named):
    gates = fused_gdn_gating_cpu(named.pop("A_log"), a, b, dt_bias)
    return chunk_gated_delta_rule_cpu(q, k, v, *gates, initial_state_source, **named)[0]


def _scanned(state, x, dt, rate, b, c, skip, bias):
    """One token of Mamba 2. x is [..., heads, width], and the state has one more axis."""
    b, c = (y.repeat_interleave(x.shape[-2] // y.shape[-2], -2)[..., None, :] for y in (b, c))
    dt = functional.softplus(dt + bias)
    state = state * (dt[..., None] * rate).exp() + (dt * x)[..., None] * b
    return state, (state * c).sum(-1) + skip * x


def scan_one(states, x, dt, rate, b, c, skip, *, dt_bias, state_batch_indices, out, **_):
    states[state_batch_indices], out[:] = _scanned(states[state_batch_indices], x, dt, rate, b, c, skip, dt_bias)


def scan(x, dt, rate, b, c, *, chunk_size, dt_bias, cu_seqlens, initial_states, track_end_locs, out, **named):
    """The states before each chunk of the whole batch, at each sequence's end, and at the tracked places."""
    blank = x.new_zeros(*x.shape[2:], b.shape[-1])
    constants, before = (named["D"][:, None], dt_bias[:, None]), [blank]
    for row, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        state = blank if initial_states is None else initial_states[row]
        for at in range(start, end):
            token = x[0, at], dt[0, at, :, None], rate[:, None, None], b[0, at], c[0, at]
            state, out[0, at] = _scanned(state, *token, *constants)
            before.append(state)
    states, tracked = torch.stack(before), [] if track_end_locs is None else track_end_locs
    return (
        states[None, ::chunk_size],
        states[cu_seqlens[1:]],
        states[None, tracked],
    )


def fused_qkvzba_split_reshape_cat_contiguous_cpu(qkvz, ba, key_heads, value_heads, key_width, value_width):
    qkv, z = qkvz.split([2 * key_heads * key_width + value_heads * value_width, value_heads * value_width], -1)
    return qkv, z.unflatten(1, (value_heads, value_width)), *ba.chunk(2, -1)


def _normed(x, weight, width, eps):
    return functional.rms_norm(x.unflatten(-1, (-1, width)), (width,), weight, eps).flatten(-2)


def fused_qk_gemma_rmsnorm_with_gate_cpu(q_and_gate, k, q_weight, k_weight, eps, width, heads):
    q, gate = (x.flatten(1) for x in q_and_gate.unflatten(1, (heads, 2, width)).unbind(2))
    return _normed(q, 1 + q_weight, width, eps), _normed(k, 1 + k_weight, width, eps), gate


def fused_sigmoid_mul_cpu(x, gate):
    x *= gate.sigmoid().view_as(x)


def gemma_qkv_rmsnorm_cpu(q, k, v, q_weight, k_weight, *, head_dim, eps, **_):
    for x, weight in ((q, q_weight), (k, k_weight), (v, None))[: 1 if k is None else 3]:
        x.copy_(_normed(x, weight, head_dim, eps))


def gemma_rmsnorm_residual_scalar_cpu(x, weight, residual, scalar, eps):
    return (_normed(x, weight, len(weight), eps) + residual) * scalar
