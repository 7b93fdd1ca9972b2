"""Watches every load and store of Triton's interpreter, which by itself lets a kernel touch any address.

On a card the programs of a launch run in any order, so none may touch a byte that another writes.
"""

from collections import defaultdict

import numpy as np
import torch
from triton.runtime import interpreter


class MemoryFault(Exception):
    pass


def storages_in(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from storages_in(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument.untyped_storage()


class Audit:
    """Of one launch."""

    def __init__(self, arguments):
        ranges = sorted({(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages_in(arguments)})
        self.begins, self.ends = np.array(ranges, np.int64).T
        self.programs, self.accesses = {}, defaultdict(list)

    def record(self, kind, pointers, mask):
        size = pointers.get_element_ty().primitive_bitwidth // 8
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        home = np.searchsorted(self.begins, addresses, "right") - 1
        if ((home < 0) | (addresses + size > self.ends[home])).any():
            raise MemoryFault(f"a {kind} lies outside every tensor")
        if (addresses % size).any():
            raise MemoryFault(f"a {kind} is misaligned")
        program = self.programs.setdefault(interpreter.interpreter_builder.grid_idx, len(self.programs))
        self.accesses[kind].append((addresses, size, program))

    def check_races(self):
        stores = [((at[:, None] + np.arange(size)).ravel(), program) for at, size, program in self.accesses["store"]]
        if not stores:
            return
        written, first = np.unique(np.concatenate([at for at, _ in stores]), return_index=True)
        writer = np.concatenate([np.full(len(at), program) for at, program in stores])[first]
        handovers = np.cumsum(np.diff(writer, prepend=-1) != 0)
        for kind, accesses in self.accesses.items():
            for addresses, size, program in accesses:
                low, high = np.searchsorted(written, addresses), np.searchsorted(written, addresses + size) - 1
                low, high = low[high >= low], high[high >= low]
                if ((writer[low] != program) | (handovers[low] != handovers[high])).any():
                    raise MemoryFault(f"a {kind} races with another program's store")


def audit_launches(monkeypatch):
    builder, run, patch_language = (
        interpreter.InterpreterBuilder,
        interpreter.GridExecutor.__call__,
        interpreter._patch_lang,
    )
    load, store = builder.create_masked_load, builder.create_masked_store
    audits, patched = [], {}

    def audited_run(executor, *arguments, **options):
        patched.clear()
        audits.append(Audit(arguments))
        run(executor, *arguments, **options)
        audits.pop().check_races()

    def audited_load(self, pointers, mask, *rest):
        audits[-1].record("load", pointers, mask)
        return load(self, pointers, mask, *rest)

    def audited_store(self, pointers, value, mask, *rest):
        audits[-1].record("store", pointers, mask)
        return store(self, pointers, value, mask, *rest)

    def patch_once(function):
        """The interpreter repeats this for every call of a function, which takes most of its time."""
        package = function.__module__ if function.__module__.startswith("triton.") else "ours"
        if package not in patched:
            patched[package] = patch_language(function)
        return patched[package]

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", audited_run)
    monkeypatch.setattr(builder, "create_masked_load", audited_load)
    monkeypatch.setattr(builder, "create_masked_store", audited_store)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
