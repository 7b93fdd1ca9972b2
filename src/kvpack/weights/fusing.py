"""In a traced decode step, the products that share an input become one call: queries, keys and values, for example."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from kvpack import _native
from kvpack.weights.products import kernel_for

MOST_MATRICES = 8  # as in csrc/linear/binding.cpp


def bind_products(x: Tensor, matrices: list[Tensor], biases: list[Tensor | None]) -> tuple[Tensor, Callable[[], None]]:
    """A tensor for the products side by side, and a call that computes them from what `x` then holds.

    The caller keeps the tensors alive. `fuse_products` has seen to their shapes, dtypes and strides.
    """
    out, numbers = x.new_empty(len(x), sum(map(len, matrices))), list[int]()
    for matrix, bias in zip(matrices, biases, strict=True):
        numbers += matrix.data_ptr(), 0 if bias is None else bias.data_ptr(), len(matrix)
    kernel, threads = kernel_for(matrices[0].dtype), torch.get_num_threads()
    return out, partial(_native.multiply, kernel, threads, x.data_ptr(), out.data_ptr(), *x.shape, *numbers)


@torch.library.custom_op("kvpack::multiply_each", mutates_args=(), device_types="cpu")
def _multiply_each(x: Tensor, matrices: list[Tensor], biases: list[Tensor | None]) -> Tensor:
    out, compute = bind_products(x, matrices, biases)
    compute()
    return out


_multiply_each.register_fake(lambda x, matrices, biases: x.new_empty(len(x), sum(map(len, matrices))))


def fuse_products(module: fx.GraphModule) -> None:
    """Rewrites, in place, a graph that dynamo has traced."""
    groups: dict[tuple[Any, ...], list[fx.Node]] = defaultdict(list)
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.kvpack.linear.default):
        x, matrix, bias = node.args
        if _is_dense_input(matrix) and (bias is None or _is_dense_input(bias)) and not _example(x)._version:
            groups[x, _example(matrix).dtype].append(node)
    for nodes in groups.values():
        for first in range(0, len(nodes), MOST_MATRICES):
            _fuse(module.graph, nodes[first : first + MOST_MATRICES])
    # Dynamo puts each input where it is first used, which may now be too late.
    for node in module.graph.find_nodes(op="placeholder")[::-1]:
        if node is not (first_node := next(iter(module.graph.nodes))):
            first_node.prepend(node)
    module.recompile()


def _fuse(graph: fx.Graph, nodes: list[fx.Node]) -> None:
    matrices, biases = ([node.args[position] for node in nodes] for position in (1, 2))
    with graph.inserting_before(nodes[0]):
        x = fx.Proxy(nodes[0].all_input_nodes[0])
        rows = x.reshape(-1, _example(x.node).shape[-1]).contiguous()
        joined = fx.Proxy(graph.call_function(torch.ops.kvpack.multiply_each.default, (rows.node, matrices, biases)))
        parts: Any = joined.split([len(_example(matrix)) for matrix in matrices], 1)
        for index, node in enumerate(nodes):
            node.replace_all_uses_with(parts[index].contiguous().view(_example(node).shape).node)
    for node in nodes:
        graph.erase_node(node)


def _example(node: Any) -> Tensor:
    return node.meta["example_value"]


def _is_dense_input(node: Any) -> bool:
    return node.op == "placeholder" and _example(node).is_contiguous()
