"""llama.cpp's decode attention as a peer: the tensor library of our installation, called in this process."""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvpack.bench.attention import Candidate, kernel_error, layer_count
from kvpack.integrations.llama_cpp.installation import Installation

TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8}
BITS = {"f32": 32, "f16": 16, "q4_0": 4.5, "q8_0": 8.5}
PRECISION_F32, PRECISION_BF16 = 10, 15
# llama.cpp rounds its cache up to this many tokens. Only such contexts are timed, so nothing needs masking.
CONTEXT_STEP = 256


class InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


POINTER = c_void_p
SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, and then the arguments
    "ggml_init": (POINTER, InitParams),
    "ggml_free": (None, POINTER),
    "ggml_new_tensor_4d": (POINTER, POINTER, c_int, *[c_int64] * 4),
    "ggml_get_data": (POINTER, POINTER),
    "ggml_quantize_chunk": (c_size_t, c_int, POINTER, POINTER, *[c_int64] * 3, POINTER),
    "dequantize_row_q4_0": (None, POINTER, POINTER, c_int64),
    "dequantize_row_q8_0": (None, POINTER, POINTER, c_int64),
    "ggml_permute": (POINTER, POINTER, POINTER, *[c_int] * 4),
    "ggml_cont": (POINTER, POINTER, POINTER),
    "ggml_mul_mat": (POINTER, *[POINTER] * 3),
    "ggml_soft_max_ext": (POINTER, *[POINTER] * 3, c_float, c_float),
    "ggml_flash_attn_ext": (POINTER, *[POINTER] * 5, *[c_float] * 3),
    "ggml_prec_set_acc": (c_bool, POINTER, c_int),
    "ggml_new_graph_custom": (POINTER, POINTER, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, POINTER, POINTER),
    "ggml_backend_cpu_init": (POINTER,),
    "ggml_backend_cpu_buffer_type": (POINTER,),
    "ggml_backend_cpu_set_n_threads": (None, POINTER, c_int),
    "ggml_backend_graph_compute": (c_int, POINTER, POINTER),
    "ggml_backend_free": (None, POINTER),
    "ggml_gallocr_new": (POINTER, POINTER),
    "ggml_gallocr_alloc_graph": (c_bool, POINTER, POINTER),
    "ggml_gallocr_free": (None, POINTER),
}


@cache
def library() -> ctypes.CDLL:
    ggml = ctypes.CDLL(str(next(Path(Installation.find().programs).glob("libggml-cpu.*"))))
    for name, (result, *arguments) in SIGNATURES.items():
        getattr(ggml, name).restype, getattr(ggml, name).argtypes = result, arguments
    return ggml


class Graph:
    """Attention of all layers in one graph, as in a model. Arguments are [batch, heads, tokens, head_dim]."""

    def __init__(self, name: str, flash: bool, q: Tensor, k: Tensor, v: Tensor) -> None:
        ggml, value_type = library(), name if flash else "f16"
        self.layer_bytes = int((k.numel() * BITS[name] + v.numel() * BITS[value_type]) / 8)
        self.layers = layer_count(self.layer_bytes, q.device)
        self._data = ggml.ggml_init(InitParams(self.layers * self.layer_bytes + 2**26, None, False))
        nodes = ggml.ggml_init(InitParams(2**24, None, True))
        self._graph = ggml.ggml_new_graph_custom(nodes, 16 * self.layers, False)

        def by_head(tensor: int) -> int:
            return ggml.ggml_permute(nodes, tensor, 0, 2, 1, 3)

        # Its cache has the tokens outermost, but without flash attention the values are transposed.
        rows = k.transpose(1, 2).float().contiguous(), v.transpose(*(1, 2) if flash else (2, 3)).float().contiguous()
        query, scale = by_head(self._stored(q.transpose(1, 2), "f32")), q.shape[3] ** -0.5
        mask = self._stored(torch.zeros(len(q), 1, q.shape[2], k.shape[2]), "f16" if flash else "f32")
        for _ in range(self.layers):
            keys, values = self._stored(rows[0], name), self._stored(rows[1], value_type)
            if flash:
                out = ggml.ggml_flash_attn_ext(nodes, query, by_head(keys), by_head(values), mask, scale, 0, 0)
                ggml.ggml_prec_set_acc(out, PRECISION_F32)
            else:
                scores = ggml.ggml_mul_mat(nodes, by_head(keys), query)
                ggml.ggml_prec_set_acc(scores, PRECISION_BF16)
                weights = ggml.ggml_soft_max_ext(nodes, scores, mask, scale, 0)
                out = ggml.ggml_cont(nodes, by_head(ggml.ggml_mul_mat(nodes, values, weights)))
            ggml.ggml_build_forward_expand(self._graph, out)

        self._backend = ggml.ggml_backend_cpu_init()
        ggml.ggml_backend_cpu_set_n_threads(self._backend, torch.get_num_threads())
        allocator = ggml.ggml_gallocr_new(ggml.ggml_backend_cpu_buffer_type())
        for context in (self._data, nodes):
            weakref.finalize(self, ggml.ggml_free, context)
        weakref.finalize(self, ggml.ggml_gallocr_free, allocator)
        weakref.finalize(self, ggml.ggml_backend_free, self._backend)
        if not ggml.ggml_gallocr_alloc_graph(allocator, self._graph):
            raise MemoryError("llama.cpp could not allocate its graph.")
        self.compute()
        held_keys = _numbers(keys, name, rows[0].shape).transpose(1, 2)
        held_values = _numbers(values, value_type, rows[1].shape).transpose(*(1, 2) if flash else (2, 3))
        self.error = kernel_error(_numbers(out, "f32", q.shape[:3] + v.shape[3:]), q, held_keys, held_values)

    def compute(self) -> None:
        if library().ggml_backend_graph_compute(self._backend, self._graph):
            raise RuntimeError("llama.cpp could not compute its graph.")

    def _stored(self, numbers: Tensor, name: str) -> int:
        ggml, numbers = library(), numbers.float().contiguous()
        tensor = ggml.ggml_new_tensor_4d(self._data, TYPES[name], *reversed(numbers.shape))
        width, target = numbers.shape[3], ggml.ggml_get_data(tensor)
        ggml.ggml_quantize_chunk(TYPES[name], numbers.data_ptr(), target, 0, numbers.numel() // width, width, None)
        return tensor


@dataclass(frozen=True)
class GraphCandidate(Candidate):
    """Any one of `layers` computes them all."""

    def run(self) -> None:
        self.layers[0]()


def peers(q: Tensor, k: Tensor, v: Tensor, forms: list[tuple[str, bool]]) -> list[Candidate]:
    if k.shape[2] % CONTEXT_STEP:
        raise ValueError(f"llama.cpp is timed at multiples of {CONTEXT_STEP} tokens, not at {k.shape[2]}.")
    found: list[Candidate] = []
    for name, flash in forms:
        graph = Graph(name, flash, q, k, v)
        layers: list[Callable[[], Any]] = [graph.compute] * graph.layers
        label = f"llama.cpp {name}{'' if flash else ', no flash'}"
        found.append(GraphCandidate(label, "ggml", layers, graph.layer_bytes, graph.layer_bytes, graph.error))
    return found


def _numbers(tensor: int, name: str, shape: torch.Size) -> Tensor:
    data = library().ggml_get_data(tensor)
    numbers = torch.empty(shape, dtype=torch.float16 if name == "f16" else torch.float32)
    if name in ("f16", "f32"):
        ctypes.memmove(numbers.data_ptr(), data, numbers.nbytes)
    else:
        getattr(library(), f"dequantize_row_{name}")(data, numbers.data_ptr(), numbers.numel())
    return numbers
