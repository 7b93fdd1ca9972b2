"""A call that would reach outside its memory is refused before it changes anything."""

import copy
from dataclasses import replace

import pytest
import torch
from support.paged import PLAIN, Rig
from torch.utils.dlpack import to_dlpack

from kvpack import _native
from kvpack.backends import cpu
from kvpack.backends.call import Span


@pytest.fixture(params=["exchange API", "capsules"])
def either_torch(request):
    """Older releases of torch show their tensors only through capsules."""
    exchange_api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    _native.view_tensors_with(exchange_api if request.param == "exchange API" else None, to_dlpack)
    yield
    _native.view_tensors_with(exchange_api, to_dlpack)


def prepared(bind):
    rig = Rig(bind, "pack4/fp8", 2, 32, 320)
    rig.store([torch.randn(2, 255, 32)], [torch.randn(2, 255, 32)])
    q, k, v = torch.randn(3, 1, 2, 1, 32)
    return rig, rig.describe([k[0]], writing=True), {"q": q, "k": k, "v": v, "out": torch.empty_like(q)}


def assert_refused(rig, kernels, tensors, message):
    before = [memory.clone() for memory in rig.memory.values()]
    with pytest.raises(ValueError, match=message):
        kernels.step(**tensors, options=PLAIN)
    assert all(map(torch.equal, before, rig.memory.values()))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("slot", 1, "slot is 1"),
        ("slot", -1, "slot is -1"),
        ("start", -1, "start is -1"),
        ("length", 2**31 - 1, "length is"),
        ("length", 1000, "sealed length"),
        ("sealed", 256, "sealed length is 256"),
        ("seal_to", 320, "seal_to is 320"),
        ("seal_to", 200, "whole pages"),
        ("offset", 1, "offset is 1"),
        ("tokens", 2, "token count is 2"),
        ("tokens", -1, "token count is -1"),
    ],
)
def test_bad_spans(bind, field, value, message):
    rig, kernels, tensors = prepared(bind)
    rig.kv.sequences[0, Span._fields.index(field)] = value
    assert_refused(rig, kernels, tensors, message)


@pytest.mark.parametrize("page", [0, 2, 3])
@pytest.mark.parametrize("block", [-1, 6])
def test_blocks_outside_the_pool(bind, page, block):
    rig, kernels, tensors = prepared(bind)
    rig.kv.block_table[0, page] = block
    assert_refused(rig, kernels, tensors, f"block table entry is {block}")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("q", torch.zeros(1, 3, 1, 32), "multiple of the KV heads"),
        ("k", torch.zeros(1, 2, 1, 16), r"k must have the shape \[1, 2, 1, 32\]"),
        ("k", torch.zeros(1, 2, 1, 32).half(), "dtype of the exact rows"),
        ("v", torch.zeros(1, 1, 1, 32), "v must have the shape"),
        ("out", torch.zeros(1, 2, 2, 32), "out must have the shape"),
    ],
)
def test_tensors_that_do_not_fit(bind, name, tensor, message):
    rig, kernels, tensors = prepared(bind)
    assert_refused(rig, kernels, tensors | {name: tensor}, message)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.zeros(1, 2, 1, 64)[..., ::2], "dense"),
        (torch.zeros(2, 1, 32), r"4 axes.*\[2, 1, 32\]"),
        (torch.zeros(1, 2, 1, 32).double(), "float64"),
        (torch.zeros(1, 2, 1, 32, device="meta"), "meta"),
    ],
)
def test_tensors_that_the_binding_cannot_read(either_torch, tensor, message):
    rig, kernels, tensors = prepared(cpu.bind)
    assert_refused(rig, kernels, tensors | {"q": tensor}, message)


def test_arrays_are_never_copied_to_make_them_fit(either_torch):
    kv = prepared(cpu.bind)[0].kv
    with pytest.raises(ValueError, match="dense"):
        cpu.bind(replace(kv, balance=torch.zeros(1, 2, 64)[..., ::2]))
    with pytest.raises(ValueError, match="page_bytes"):
        cpu.bind(replace(kv, keys=replace(kv.keys, pages=kv.keys.pages[..., :-1])))


def test_a_view_into_a_larger_tensor_is_read_where_it_starts(either_torch):
    rig, q = prepared(cpu.bind)[0], torch.randn(3, 2, 2, 32)[1:2, :, 1:]
    kernels, outs = rig.describe([q[0]], writing=False), torch.zeros(2, 1, 2, 1, 32)
    kernels.attend(q, outs[1], None, PLAIN, False)
    assert torch.equal(outs[1, 0], rig.attend([q[0].clone()])[0][0]) and not outs[0].any()


@pytest.mark.parametrize(("field", "value"), [("bits", 7), ("bits", 1), ("head_bits", (4, 9)), ("family", "fp4")])
def test_a_format_that_the_kernels_lack(field, value):
    kv = prepared(cpu.bind)[0].kv
    method = copy.copy(kv.keys.method)
    setattr(method, field, value)
    with pytest.raises(ValueError, match="have no format"):
        cpu.bind(replace(kv, keys=replace(kv.keys, method=method)))


def test_a_page_that_fills_before_the_balance_can_be_set(bind):
    rig = Rig(bind, "pack4", 1, 32, 128)
    rig.kv = replace(rig.kv, encodes_when_full=True)
    with pytest.raises(ValueError, match="frozen statistics"):
        rig.store([torch.randn(1, 64, 32)], [torch.randn(1, 64, 32)])
