"""A Llama with random weights, for timing a whole model where no checkpoint can be downloaded."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, LlamaConfig


class Shape(NamedTuple):
    layers: int
    hidden: int
    query_heads: int
    kv_heads: int
    head_dim: int

    def __str__(self) -> str:
        heads = f"{self.query_heads}/{self.kv_heads}x{self.head_dim}"
        return f"{self.layers} layers, {self.hidden} wide, with heads of {heads}"


# A GPU gets the attention of an 8B model. Both have few and narrow layers, so that they are soon made and loaded.
SHAPES = {"cpu": Shape(4, 512, 8, 2, 64), "cuda": Shape(8, 2048, 32, 8, 128)}


@contextmanager
def random_checkpoint(shape: Shape, dtype: torch.dtype, positions: int) -> Iterator[str]:
    """Yields a temporary folder."""
    config = LlamaConfig(
        vocab_size=2048,
        hidden_size=shape.hidden,
        intermediate_size=3 * shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.query_heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        max_position_embeddings=positions,
    )
    with tempfile.TemporaryDirectory(prefix="kvpack-") as folder:
        AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
        yield folder
