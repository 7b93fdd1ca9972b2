"""Checks an installed kvpack, with none of its extras: the planner, the native kernels and their threads."""

import psutil
import torch

import kvpack
from kvpack.cli.main import main

assert main(["methods"]) == 0
config = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 256}
assert kvpack.plan(config, devices="A100").bytes_per_token == 2048

layer = kvpack.LayerCache("pack4", kv_heads=2, head_dim=64)
keys, values = torch.randn(2, 1, 2, 3000, 64)
q = torch.randn(1, 2, 1, 64)
layer.append(keys, values)
wanted = torch.nn.functional.scaled_dot_product_attention(q, *layer.dequantize())
assert layer.backend == "cpu" and (layer.attend(q) - wanted).norm() < 0.025 * wanted.norm()

if psutil.LINUX:
    libraries = {region.path for region in psutil.Process().memory_maps()}
    runtimes = {path for path in libraries if path.rpartition("/")[2].startswith(("libgomp", "libomp", "libiomp"))}
    assert len(runtimes) == 1, runtimes
