"""Tiny GGUF files with random weights, one for each kind of attention that llama.cpp has. Their tokens are bytes."""

import gguf
import numpy as np

WIDTH, HEADS, KV_HEADS, HEAD, MLP, LAYERS, WINDOW = 128, 4, 2, 32, 64, 4, 200
VOCABULARY = 259
#: Rotary pairs side by side; half a head apart; windows and a soft cap; sink logits; a recurrent hybrid; MLA;
#: layers that read another's cache, with two head sizes.
FAMILIES = ("llama", "qwen3", "gemma2", "gpt-oss", "lfm2", "deepseek2", "gemma4")
WINDOWED = ("gemma2", "gpt-oss", "gemma4")


def write_twin(path, family, head=HEAD, seed=0):
    writer, random = gguf.GGUFWriter(path, family), np.random.default_rng(seed)
    settings, shapes = _describe(family, head)
    for name, value in settings.items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{family}.{name}", value)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types([2, 3, 3, *[6] * 256])
    writer.add_add_space_prefix(False)
    for name, shape in shapes.items():
        weights = random.standard_normal(shape[::-1], np.float32) / (shape[0] ** 0.5 if len(shape) > 1 else 1)
        weights = np.ones_like(weights) if "norm" in name or "freqs" in name else weights
        # Attention then picks out a few tokens, so that a wrong one shows. Gemma 4 does not scale its scores.
        weights *= (0.4 if family == "gemma4" else 2) if name.endswith(("attn_q", "attn_q_norm", "attn_q_b")) else 1
        writer.add_tensor(name if name.endswith(".bias") else f"{name}.weight", weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _describe(family, head):
    """Shapes are in ggml's order, the input first."""
    settings = {"context_length": 8192, "embedding_length": WIDTH, "block_count": LAYERS, "feed_forward_length": MLP}
    settings |= {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS, "rope.dimension_count": head}
    settings |= {"attention.key_length": head, "attention.value_length": head, "attention.layer_norm_rms_epsilon": 1e-5}
    shapes = {"token_embd": (WIDTH, VOCABULARY), "token_embd_norm" if family == "lfm2" else "output_norm": (WIDTH,)}
    if family in WINDOWED:
        settings["attention.sliding_window"] = WINDOW
    if family != "gemma2":
        shapes["output"] = WIDTH, VOCABULARY
    if family == "gemma2":
        settings["attn_logit_softcapping"] = 3.0
    if family == "gpt-oss":
        settings |= {"expert_count": 2, "expert_used_count": 2, "expert_feed_forward_length": MLP}
    if family == "lfm2":
        settings |= {"shortconv.l_cache": 3, "attention.head_count_kv": [0, KV_HEADS] * (LAYERS // 2)}
    if family == "deepseek2":
        settings |= {"attention.head_count_kv": 1, "attention.q_lora_rank": 64, "attention.kv_lora_rank": 64}
        settings |= {"attention.key_length": 96, "attention.value_length": 64, "rope.dimension_count": 32}
        settings |= {"attention.key_length_mla": 64, "attention.value_length_mla": head, "expert_shared_count": 0}
        settings |= {"leading_dense_block_count": LAYERS, "expert_feed_forward_length": MLP}
    if family == "gemma4":
        settings |= {"attention.sliding_window_pattern": [True, False] * (LAYERS // 2), "attention.shared_kv_layers": 2}
        settings |= {f"attention.{side}_length_swa": head for side in ("key", "value")}
        settings |= {f"attention.{side}_length": 2 * head for side in ("key", "value")}
        settings |= {"rope.dimension_count": 2 * head, "rope.dimension_count_swa": head}
        settings["embedding_length_per_layer_input"], shapes["rope_freqs"] = 0, (head,)
    for index in range(LAYERS):
        size = 2 * head if family == "gemma4" and index % 2 else head
        layer = _mixer(family, index, size) | _feed_forward(family)
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    return settings, shapes


def _mixer(family, index, head):
    shapes = {"attn_norm": (WIDTH,)}
    if family == "lfm2" and index % 2 == 0:
        sizes = {"conv": (3, WIDTH), "in_proj": (WIDTH, 3 * WIDTH), "out_proj": (WIDTH, WIDTH)}
        return shapes | {f"shortconv.{name}": shape for name, shape in sizes.items()}
    shapes["attn_output"] = HEADS * head, WIDTH
    if family == "deepseek2":
        shapes |= {"attn_q_a": (WIDTH, 64), "attn_q_a_norm": (64,), "attn_q_b": (64, HEADS * 64)}
        shapes |= {"attn_kv_a_mqa": (WIDTH, 96), "attn_kv_a_norm": (64,)}
        return shapes | {"attn_k_b": (32, 64, HEADS), "attn_v_b": (64, head, HEADS)}
    shapes |= {"attn_q": (WIDTH, HEADS * head), "attn_k": (WIDTH, KV_HEADS * head), "attn_v": (WIDTH, KV_HEADS * head)}
    if family in ("qwen3", "lfm2", "gemma4"):
        shapes |= {"attn_q_norm": (head,), "attn_k_norm": (head,)}
    if family in ("gemma2", "gpt-oss", "gemma4"):
        shapes["post_attention_norm"] = (WIDTH,)
    return shapes | ({"attn_sinks": (HEADS,), "attn_output.bias": (WIDTH,)} if family == "gpt-oss" else {})


def _feed_forward(family):
    matrices = {"ffn_gate": (WIDTH, MLP), "ffn_up": (WIDTH, MLP), "ffn_down": (MLP, WIDTH)}
    if family != "gpt-oss":
        return matrices | {"ffn_norm": (WIDTH,)} | ({"post_ffw_norm": (WIDTH,)} if family.startswith("gemma") else {})
    shapes = {f"{name}_exps": (*shape, 2) for name, shape in matrices.items()} | {"ffn_gate_inp": (WIDTH, 2)}
    return shapes | {f"{name}.bias": shape[1:] for name, shape in shapes.items()}
