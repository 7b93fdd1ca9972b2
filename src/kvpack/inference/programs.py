"""Turns a function into a program: the Python module that inductor writes for it, which calls C++ kernels in turn.

At each call, `torch.compile` checks thousands of guards and gathers its inputs anew, and each process traces the
function again before it finds the result on disk. A program is text that loads in a moment. In return, its user must
know that nothing changes between calls but the contents of its tensors.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from kvpack.weights.fusing import fuse_products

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


def write_program(function: Callable[[], Tensor], tensors: Mapping[str, Tensor], folder: Path) -> str:
    """`function` is traced, and does not run. It may read only the named `tensors`. Built kernels go into `folder`."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    names, sources = {id(tensor): name for name, tensor in tensors.items()}, []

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
            sources.append(f"{compiled.source_code}\nINPUTS = {found!r}\n")
            return compiled

        fuse_products(module)
        compile_fx(module, inputs, inner_compile=keep_source)
        return lambda *_: (torch.empty(0),)

    with _inductor_in(folder), torch._functorch.config.patch(enable_autograd_cache=False):
        try:
            torch.compile(function, backend=backend, fullgraph=True, dynamic=False)()
        finally:
            torch._dynamo.reset_code(function.__code__)  # or it would count toward the limit on recompiling
    (source,) = sources
    return source


class Replay:
    """A program that has run once, as the list of its calls over memory that stays, much like a CUDA graph.

    Running it again allocates nothing and interprets none of the program's Python. Each of kvpack's operators that is
    in `binders` is a direct call too, since torch's dispatcher costs more than most of them.
    """

    def __init__(self, source: str, tensors: Mapping[str, Tensor], binders: Mapping[str, Binder], folder: Path) -> None:
        self._calls: list[Callable[[], object]] = []
        self._kept: list[object] = []  # a bound call may know only addresses
        program: dict[str, Any] = {"__name__": "kvpack_program"}
        for name, binder in binders.items():
            source = source.replace(f"torch.ops.kvpack.{name}.default(", f"kvpack_{name}(")
            program[f"kvpack_{name}"] = partial(self._record_bound, binder)
        with _inductor_in(folder):
            exec(compile(source, "<compiled step>", "exec"), program)
        for name in re.findall(r"^(\w+) = async_compile\.", source, re.MULTILINE):
            program[name] = partial(self._record_kernel, program[name])
        with _Dispatched(self._calls):
            (self._result,) = program["call"]([tensors[name] for name in program["INPUTS"]])

    def __call__(self) -> Tensor:
        """The result for what the tensors hold now."""
        for call in self._calls:
            call()
        return self._result.clone()

    def _record_kernel(self, kernel: Callable[..., None], *arguments: Any) -> None:
        self._calls.append(partial(kernel, *arguments))
        kernel(*arguments)

    def _record_bound(self, binder: Binder, *arguments: Any) -> Tensor:
        with _disable_current_modes():
            out, call = binder(*arguments)
            call()
        self._calls.append(call)
        self._kept += arguments, out
        return out


class _Dispatched(TorchDispatchMode):
    """Records what a program leaves to torch, such as the products of float32 weights."""

    def __init__(self, calls: list[Callable[[], object]]) -> None:
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = (call := partial(func, *args, **kwargs or {}))()
        if not all(leaf is None or isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            raise NotCompilable("the step's Python depends on the numbers in a tensor")
        if not func.is_view:
            self.calls.append(partial(_call_into, result, call))
        return result


def _call_into(results: Any, call: Callable[[], Any]) -> None:
    for kept, new in zip(tree_leaves(results), tree_leaves(call()), strict=True):
        if kept is not new:
            kept.copy_(new)


@contextmanager
def _inductor_in(folder: Path) -> Iterator[None]:
    """Inductor's own folder is a temporary one."""
    from torch._inductor import config

    options = {name: value for name, value in _OPTIONS.items() if name in config.get_config_copy()}
    with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(folder)), config.patch(options):
        yield
