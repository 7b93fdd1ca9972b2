"""Turns a function into a program: the Python module that inductor writes for it, which calls C++ kernels in turn.

At each call, `torch.compile` checks thousands of guards and gathers its inputs anew, and each process traces the
function again before it finds the result on disk. A program is text that loads in a moment. In return, its user must
know that nothing changes between calls but the contents of its tensors.

None of this is a supported interface of torch. So its private names are imported where they are used, and
`compile_step` goes on without a program if anything here fails.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, fx

from kvpack.cache.operators import define
from kvpack.weights.products import bind_products

MOST_MATRICES = 8  # as in csrc/linear/binding.cpp
_OPTIONS = {
    "size_asserts": False,  # the inputs never change their layout
    "alignment_asserts": False,
    "fx_graph_cache": False,  # the program is kept instead
    "cpp.threads": 1,  # between its products, a step has too few numbers to share out
    "cpp.vec_isa_ok": True,  # trying out each instruction set takes seconds in every process
}

#: Takes an operator's arguments. Returns the tensor for its result, and a call that fills that.
Binder = Callable[..., tuple[Tensor, Callable[[], object]]]


class NotCompilable(Exception):
    """Its message completes a sentence after "because"."""


class Program(NamedTuple):
    source: str
    inputs: list[Any]  # the names of the tensors that it takes


def write_program(function: Callable[[], Tensor], tensors: Mapping[str, Tensor], folder: Path) -> Program:
    """`function` is traced, and does not run. It may read only the named `tensors`. Built kernels go into `folder`."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    names, programs = {id(tensor): name for name, tensor in tensors.items()}, []

    def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        found = [names.get(id(getattr(x, "narrow_values", x))) for x in inputs]
        if None in found:
            unknown = module.graph.find_nodes(op="placeholder")[found.index(None)]
            raise NotCompilable(f"the step reads {unknown.name}, which may change")
        if len(module.graph.output_node().args[0]) != 1:  # type: ignore[arg-type]
            raise NotCompilable("the step keeps results for later ones")

        def keep_source(graph: fx.GraphModule, examples: list[Any], **options: Any) -> Any:
            compiled: Any = compile_fx_inner(graph, examples, **options)
            if compiled.constants or len(examples) != len(inputs) or len(compiled.output_strides) != 1:
                raise NotCompilable("the step needs tensors of the compiler's own")
            programs.append(Program(compiled.source_code, found))
            return compiled

        fuse_products(module)
        compile_fx(module, inputs, inner_compile=keep_source)
        return lambda *_: (torch.empty(0),)

    with _inductor_in(folder), torch._functorch.config.patch(enable_autograd_cache=False):
        try:
            torch.compile(function, backend=backend, fullgraph=True, dynamic=False)()
        finally:
            torch._dynamo.reset_code(function.__code__)  # or it would count toward the limit on recompiling
    (program,) = programs
    return program


class Replay:
    """A program that has run once, as the list of its calls over memory that stays, much like a CUDA graph.

    Running it again allocates nothing and interprets none of the program's Python. Each of kvpack's operators that is
    in `binders` is a direct call too, since torch's dispatcher costs more than most of them.
    """

    def __init__(self, program: Program, tensors: Mapping[str, Tensor], binders: Mapping[str, Binder], folder: Path):
        from torch.utils._python_dispatch import TorchDispatchMode

        self._calls: list[Callable[[], object]] = []
        self._kept: list[object] = []  # a bound call may know only addresses
        module: dict[str, Any] = {"__name__": "kvpack_program"}
        with _inductor_in(folder):
            exec(compile(program.source, "<compiled step>", "exec"), module)
        module |= {name: partial(self._record_kernel, module[name]) for name in module if name.startswith("cpp_fused")}
        record = partial(self._record_operator, {"multiply_each": bind_products, **binders})
        with type("Recorder", (TorchDispatchMode,), {"__torch_dispatch__": lambda *call: record(*call[1:])})():
            (self._result,) = module["call"]([tensors[name] for name in program.inputs])

    def __call__(self) -> Tensor:
        """The result for what the tensors hold now."""
        for call in self._calls:
            call()
        return self._result.clone()

    def _record_kernel(self, kernel: Callable[..., None], *arguments: Any) -> None:
        self._calls.append(partial(kernel, *arguments))
        kernel(*arguments)

    def _record_operator(self, binders: Mapping[str, Binder], func: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
        """Also those that a program leaves to torch, such as the products of float32 weights."""
        name = func.overloadpacket.__name__ if func.namespace == "kvpack" else ""
        if name in binders:
            result, call = binders[name](*args)
            call()
            self._kept += args, result
            self._calls.append(call)
            return result
        result = (call := partial(func, *args, **kwargs or {}))()
        if not all(part is None or isinstance(part, Tensor) for part in _parts(result)):
            raise NotCompilable("the step's Python depends on the numbers in a tensor")
        if not func.is_view:
            self._calls.append(partial(_call_into, _parts(result), call))
        return result


def _parts(result: Any) -> Any:
    return result if isinstance(result, tuple | list) else (result,)


def _call_into(results: Any, call: Callable[[], Any]) -> None:
    for kept, new in zip(results, _parts(call()), strict=True):
        if kept is not new:
            kept.copy_(new)


def fuse_products(module: fx.GraphModule) -> None:
    """In a graph that dynamo has traced, products that share an input become one call: queries, keys and values."""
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


def _multiply_each(*arguments: Any) -> Tensor:
    out, compute = bind_products(*arguments)
    compute()
    return out


define(
    "multiply_each(Tensor x, Tensor[] matrices, Tensor?[] biases) -> Tensor",
    _multiply_each,
    lambda x, matrices, _: x.new_empty(len(x), sum(map(len, matrices))),
    keeps_books=False,
)


@contextmanager
def _inductor_in(folder: Path) -> Iterator[None]:
    """Inductor's own folder is a temporary one."""
    from torch._inductor import config

    options = {name: value for name, value in _OPTIONS.items() if name in config.get_config_copy()}
    with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(folder)), config.patch(options):
        yield
