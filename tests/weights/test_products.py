"""The products with 16-bit weights, against torch in float64, on every instruction set."""

import struct
import subprocess

import pytest
import torch
from support.replay import BUILDS, FLAGS, REPLAYED, ROOT

from kvpack.backends.isa import runnable_instruction_sets
from kvpack.bench.timing import using_threads
from kvpack.weights import products
from kvpack.weights.products import FEW_ROWS, NARROW_DTYPES, linear, multiply

# Rows, depth and columns: every size of tile, and depths and columns that fill no vector, line or stream.
SHAPES = [(1, 576, 192), (2, 64, 1), (3, 33, 7), (4, 1, 5), (7, 95, 66), (FEW_ROWS, 48, 1001)]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """tests/native/multiply.cpp, for an emulator or under sanitizers."""
    folder = tmp_path_factory.mktemp("multiply")

    def command(name):
        build = BUILDS[name]
        if missing := build.missing():
            pytest.skip(f"{name} needs {', '.join(missing)}: see docs/development.md")
        if not (folder / name).exists():
            names = [f"-DKVPACK_ISA={build.isa}", f'-DKVPACK_VECTOR_HEADER="kernels/vector/{build.isa}.h"']
            flags = [*FLAGS.split(), *build.flags.split(), *names, "-o", folder / name]
            subprocess.run([build.compiler, "tests/native/multiply.cpp", *flags], cwd=ROOT, check=True)
        return [*build.emulator, folder / name]

    return command


@pytest.fixture(params=[*runnable_instruction_sets(), *REPLAYED])
def product(request, monkeypatch, programs):
    def in_another_process(x, matrix, bias):
        header = struct.pack("4q", matrix.dtype == torch.bfloat16, *x.shape, len(matrix))
        data = b"".join(tensor.view(torch.uint8).numpy().tobytes() for tensor in (x, matrix, bias))
        done = subprocess.run(programs(request.param), input=header + data, stdout=subprocess.PIPE, check=True)
        return torch.frombuffer(bytearray(done.stdout), dtype=torch.float32).view(len(x), -1)

    if request.param not in REPLAYED:
        monkeypatch.setenv("KVPACK_CPU_ISA", request.param)
    products.kernel_for.cache_clear()
    yield in_another_process if request.param in REPLAYED else multiply
    products.kernel_for.cache_clear()


def operands(rows, depth, columns, dtype=torch.bfloat16):
    return torch.randn(rows, depth), torch.randn(columns, depth).to(dtype), torch.randn(columns)


def assert_product(actual, x, matrix, bias):
    """Float32 sums err by a few 1e-7 of their terms' size. 16-bit arithmetic would err a thousand times as much."""
    expected = x.double() @ matrix.double().T + bias
    assert actual.dtype == torch.float32 and actual.shape == expected.shape
    assert ((actual - expected).abs() <= 5e-7 * (x.abs() @ matrix.float().abs().T + abs(bias))).all()


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
def test_it_is_the_float32_product(product, dtype):
    for shape in SHAPES:
        given = operands(*shape, dtype)
        assert_product(product(*given), *given)


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
def test_every_16_bit_number_is_widened_exactly(product, dtype):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    matrix = torch.zeros(len(numbers), 33, dtype=dtype)
    matrix[torch.arange(len(numbers)), torch.arange(len(numbers)) % 33] = numbers
    actual = product(torch.ones(1, 33), matrix, torch.zeros(len(numbers)))
    torch.testing.assert_close(actual[0], numbers.float(), rtol=0, atol=0, equal_nan=True)


def test_a_row_does_not_depend_on_its_batch_or_the_threads():
    x, matrix, bias = operands(7, 100, 25_001)
    with using_threads(3):
        together = multiply(x, matrix, bias)
    assert torch.equal(together, torch.stack([multiply(row, matrix, bias) for row in x]))


@pytest.mark.parametrize("isa", runnable_instruction_sets())
@pytest.mark.parametrize("at_once", [1000, 10_000])
@pytest.mark.parametrize("has_bias", [False, True])
def test_many_rows_are_multiplied_whole_or_in_parts(monkeypatch, has_bias, at_once, isa):
    monkeypatch.setenv("KVPACK_CPU_ISA", isa)
    monkeypatch.setattr(products, "WIDENED_AT_ONCE", at_once)
    x, matrix, bias = operands(FEW_ROWS + 1, 48, 101)
    assert_product(multiply(x, matrix, bias if has_bias else None), x, matrix, bias * has_bias)


def test_any_layout_of_rows():
    x, matrix, bias = operands(6, 80, 9)
    matrix = matrix[:, :40].contiguous()
    for rows in (x[:, ::2], x.view(2, 3, 80)[..., :40].transpose(0, 1), x[0, :40], x[:0, :40]):
        assert_product(multiply(rows, matrix, bias), rows, matrix, bias)


def test_operands_that_do_not_fit_are_refused():
    x, matrix, bias = operands(2, 16, 4)
    for given in (
        (x[:, :8], matrix, bias),
        (x.double(), matrix, bias),
        (x, matrix, bias[:3]),
        (x, matrix.float(), bias),
    ):
        with pytest.raises(ValueError, match="float"):
            multiply(*given)


def test_gradients_reach_the_rows_and_the_bias(monkeypatch):
    monkeypatch.setattr(products, "WIDENED_AT_ONCE", 100)
    x, matrix, bias = operands(6, 20, 13)
    x, bias, upstream = x.view(2, 3, 20).requires_grad_(), bias.requires_grad_(), torch.randn(2, 3, 13)
    expected = torch.autograd.grad(torch.nn.functional.linear(x, matrix.float(), bias), (x, bias), upstream)
    torch.testing.assert_close(torch.autograd.grad(linear(x, matrix, bias), (x, bias), upstream), expected)
    torch.testing.assert_close(torch.autograd.grad(linear(x, matrix, None), x, upstream), expected[:1])
