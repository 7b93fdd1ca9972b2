"""Small configs of the kinds that checkpoint producers write, and a way to run the command."""

import json

from kvpack.cli.main import main

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 32000,
    "torch_dtype": "bfloat16",
}
MLA = {**LLAMA, "model_type": "deepseek_v3", "kv_lora_rank": 512, "qk_rope_head_dim": 64}


def llama(**changes):
    return {**LLAMA, **changes}


def modelopt(algorithm="FP8", base=LLAMA, **more):
    return {**base, "quantization_config": {"quant_method": "modelopt", "kv_cache_quant_algo": algorithm, **more}}


def compressed(base=LLAMA, **changes):
    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False, **changes}
    return {**base, "quantization_config": {"quant_method": "compressed-tensors", "kv_cache_scheme": scheme}}


def sidecar(algorithm="FP8"):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": algorithm}}


def write_checkpoint(folder, config=LLAMA, quant=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if quant is not None:
        (folder / "hf_quant_config.json").write_text(json.dumps(quant))
    return folder


def run_command(capsys, *words):
    """The exit code, stdout and stderr."""
    code = main([str(word) for word in words])
    return (code, *capsys.readouterr())
