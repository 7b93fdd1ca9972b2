"""MLA with DeepSeek's 512 + 64 channels: attention beside torch and llama.cpp, and a model's step beside stock."""

import argparse
import copy
from collections.abc import Callable
from functools import partial

import ggml_peer
import torch
from llama_peer import FORMS
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, DeepseekV2Config, DynamicCache

import kvpack
from kvpack import LayerCache
from kvpack.bench.attention import Candidate, kernel_error, layer_count
from kvpack.bench.timing import median_seconds
from kvpack.cli.console.output import print_table

CPU = torch.device("cpu")
LATENT, ROTARY = 512, 64
SELECTED = 2048
# With one KV head, its flash attention is three to twelve times slower than these.
LLAMA_FORMS = [(name, flash) for name, flash in FORMS if not flash]


def as_matmuls(q: Tensor, rows: Tensor) -> Tensor:
    """With two axes, since a batched product would copy the latent's columns out first."""
    q, rows = q[0, 0], rows[0, 0]
    return ((q * q.shape[1] ** -0.5 @ rows.T).softmax(-1) @ rows[:, :LATENT])[None, None]


def as_sdpa(q: Tensor, rows: Tensor) -> Tensor:
    """The fused kernel needs values as wide as the keys."""
    return scaled_dot_product_attention(q, rows, rows)[..., :LATENT]


def torch_peers(q: Tensor, rows: Tensor) -> list[Candidate]:
    """The heads are folded into the token axis, so that the latent is read once."""
    found = []
    for dtype in (torch.float32, torch.bfloat16):
        folded, nbytes = q.transpose(1, 2).to(dtype), rows.numel() * dtype.itemsize
        caches = [rows.to(dtype, copy=True) for _ in range(layer_count(nbytes, CPU))]
        for name, form in (("matmuls", as_matmuls), ("sdpa", as_sdpa)):
            error = kernel_error(form(folded, caches[0]).transpose(1, 2), q, caches[0], caches[0][..., :LATENT])
            layers: list[Callable[[], Tensor]] = [partial(form, folded, cache) for cache in caches]
            found.append(Candidate(f"torch {str(dtype)[6:]}, {name}", "torch", layers, nbytes, nbytes, error))
    return found


def llama_peers(q: Tensor, rows: Tensor) -> list[Candidate]:
    """Its values get a copy of their own, already transposed, and its heads are folded too. Both favour it."""
    return ggml_peer.peers(q.transpose(1, 2), rows, rows[..., :LATENT], LLAMA_FORMS)


def packed(name: str, q: Tensor, rows: Tensor, selected: Tensor | None = None) -> Candidate:
    def filled() -> LayerCache:
        layer = LayerCache(name, 1, LATENT, value_dim=ROTARY, latent=True)
        layer.append(*rows.split([LATENT, ROTARY], -1))
        return layer

    first = filled()
    caches = [first, *(filled() for _ in range(layer_count(first.nbytes, CPU) - 1))]
    held = torch.cat(first.dequantize(torch.float32), -1)[:, :, slice(None) if selected is None else selected[0, 0]]
    error = kernel_error(first.attend(q, selected=selected), q, held, held[..., :LATENT])
    layers: list[Callable[[], Tensor]] = [partial(cache.attend, q, selected=selected) for cache in caches]
    label = name if selected is None else f"{name}, {SELECTED:,} selected"
    return Candidate(label, first.backend, layers, first.nbytes, first.nbytes, error)


def attention(args: argparse.Namespace) -> None:
    rows = torch.randn(1, 1, args.context, LATENT + ROTARY)
    selected = torch.randperm(args.context)[None, None, :SELECTED].int()
    for heads in args.heads:
        q = 2 * torch.randn(1, heads, 1, LATENT + ROTARY)
        peers = torch_peers(q, rows), llama_peers(q, rows)
        everyone = [*(packed(name, q, rows) for name in args.formats), packed("pack4", q, rows, selected)]
        everyone += [*peers[0], *peers[1]]
        seconds = median_seconds({each.name: each.run for each in everyone}, args.rounds, CPU)
        taken = {each.name: seconds[each.name] / len(each.layers) for each in everyone}
        fastest = [min(taken[peer.name] for peer in kind) for kind in peers]
        table = [
            [
                each.name,
                f"{8 * each.nbytes / rows.numel():.2f}",
                f"{taken[each.name] * 1e3:.2f}",
                *(f"{peer / taken[each.name]:.2f}x" for peer in fastest),
                f"{each.error:.1e}",
            ]
            for each in everyone
        ]
        print_table([f"{heads} heads, {args.context:,} tokens", "bits", "ms", "torch", "llama.cpp", "error"], table)
        print()


def model_step(args: argparse.Namespace, context: int = 4096) -> None:
    """Two layers of DeepSeek-V2-Lite's attention. The MLPs and the vocabulary are small, and the weights random."""
    config = DeepseekV2Config(
        num_hidden_layers=2,
        first_k_dense_replace=2,
        hidden_size=2048,
        intermediate_size=1408,
        vocab_size=1024,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=None,
        max_position_embeddings=2 * context,
    )
    narrow = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    models = {
        f"{name}, {dtype}": copy.deepcopy(narrow) for dtype in ("float32", "bfloat16") for name in ("stock", "pack4")
    }
    models["pack4, 16-bit weights"] = kvpack.keep_16bit_weights(narrow)
    past, token = torch.randn(1, 1, context, LATENT + ROTARY), torch.zeros(1, 1, dtype=torch.long)
    steps = {}
    for name, model in models.items():
        if name.endswith("float32"):
            model.float()
        if name.startswith("pack4"):
            kvpack.enable(model, "pack4")
        cache = kvpack.PackedCache(model.config, "pack4") if name.startswith("pack4") else DynamicCache(config=config)
        for layer in range(config.num_hidden_layers):
            cache.update(*past.to(model.dtype).split([LATENT, ROTARY], -1), layer)
        steps[name] = partial(model, token, cache=cache)
    seconds = median_seconds(steps, args.rounds, CPU)
    stock = {name: seconds["stock, bfloat16" if name.endswith("bfloat16") else "stock, float32"] for name in seconds}
    table = [[name, f"{taken * 1e3:.1f}", f"{stock[name] / taken:.1f}x"] for name, taken in seconds.items()]
    print_table([f"A step at {context:,} tokens", "ms", "speed beside stock"], table)


if __name__ == "__main__":
    parts = {"attention": attention, "model": model_step}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--heads", type=int, nargs="+", default=[16, 128])
    parser.add_argument("--formats", nargs="+", default=["pack4", "pack8", "fp8_e4m3", "bfloat16"])
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    for part in [arguments.only] if arguments.only else parts:
        parts[part](arguments)
