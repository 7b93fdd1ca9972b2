"""Compilation for cards that are not here. It needs a process in which Triton does not interpret."""

import os
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
from support.configs import LLAMA
from support.paged import FORMATS

import kvpack
from kvpack.planning.engines.native import COMPILED_FOR

SCRIPTS = Path(__file__).parents[2] / "scripts"
TARGETS = ["sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx90a", "gfx942"]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return import_module("compile_kernels")


def compile_kernels(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, SCRIPTS / "compile_kernels.py", "--jobs", "1", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]


@pytest.mark.parametrize("target", TARGETS)
def test_the_sample_compiles_within_its_resources(target):
    compile_kernels("--sample", "--target", target)


def test_the_sample_covers_every_target_format_and_head_size(script):
    targets, formats, head_dims, *_ = map(set, zip(*script.planned_cases(script.SAMPLE), strict=True))
    assert (targets, formats, head_dims) == (set(TARGETS), set(script.FORMATS), {64, 128, 256, 512})
    assert set(FORMATS) < formats
    assert list(script.ARCHITECTURES) == list(COMPILED_FOR) == TARGETS


def test_the_planner_selects_the_kernels_for_every_format_on_every_target(script):
    requests = [(target, name, 128, "bfloat16", "decode") for target in TARGETS for name in script.FORMATS]
    assert [case[:2] for case in script.planned_cases(requests)] == [request[:2] for request in requests]


@pytest.mark.parametrize(
    ("devices", "words"),
    [("V100,T4", "for sm_70, sm_75 and"), ("gfx1100", "for other architectures (not for gfx1100) and")],
)
def test_the_plan_says_what_was_checked_for_its_cards(devices, words):
    plan = kvpack.plan(LLAMA, devices, "pack4", log=False)
    assert any(f"compiled {words} interpreted, but never run on a GPU" in reason for reason in plan.reasons)
    assert any("save memory and may be slower" in warning for warning in plan.warnings) == (devices == "V100,T4")


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"spilled_bytes": 8}, "spills"),
        ({"shared_bytes": 2**16 + 1}, "shared memory"),
        ({"wide_loads": 0}, "small pieces"),
        ({"narrow_strides": ("%table_stride",)}, "32 bits"),
        ({"matrix_instructions": 0}, "tensor cores"),
        ({"fp8_conversions": ("v_cvt_pk_f32_fp8",)}, "converts FP8"),
    ],
)
def test_each_shortfall_is_a_fault(script, change, fault):
    case = script.Case("gfx942", "int8", 128, "float16")
    good = script.Resources("attend_pages", 128, 0, 2**16, 8, (), (), 16, ())
    assert not script.faults_of(case, good)
    (found,) = script.faults_of(case, replace(good, **change))
    assert fault in found


@pytest.mark.parametrize("name", ["fp8_e4m3", "pack4", "pack2+3+4+5+6+8+4+4"])
@pytest.mark.parametrize("tokens", [1, 8])
def test_a_decode_step_is_two_launches_that_read_no_tensor(script, name, tokens):
    """These tensors are on the meta device. Reading one fails, where on a card it would make the host wait."""
    launches = script.launches_of(script.Case("sm_90", name, 128, "bfloat16", tokens=tokens))
    assert [launch.kernel.fn.__name__ for launch in launches] == ["attend_pages", "finish_step"]


def test_a_stride_that_is_not_widened_is_noticed(script):
    source = """tt.func public @kernel(%keys_3: i32, %table_stride: i32) {
        %0 = arith.extsi %table_stride : i32 to i64
        %1 = arith.muli %block, %keys_3 : i32"""
    assert import_module("offline_compiler").narrow_strides(source) == ("%keys_3",)
