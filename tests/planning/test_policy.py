import dataclasses
import logging
import subprocess
import sys

import pytest
from support.configs import LLAMA, MLA, compressed, llama, modelopt

import kvpack
from kvpack.backends import isa
from kvpack.backends.selection import Backend
from kvpack.planning import geometry_of

FP8 = modelopt()


@pytest.mark.parametrize("engine", ["kvpack", "vllm"])
@pytest.mark.parametrize(
    ("devices", "stored"),
    [
        *[(devices, "fp8_e4m3") for devices in ("A100", "RTX 3090", "2xH100", "B200", "MI300X", "gfx950")],
        *[(devices, "float16") for devices in ("V100", "T4", "T4,V100", "A100,T4", "T4,H100")],
        *[(devices, "bfloat16") for devices in ("gfx1100", "gfx90a", "gfx942,gfx1100")],
    ],
)
def test_a_directive_needs_a_fast_path_on_every_device(devices, stored, engine):
    plan = kvpack.plan(FP8, devices, engine=engine)
    assert (plan.kv_cache_dtype, plan.cache_dtype_from_checkpoint) == (stored, stored == "fp8_e4m3")


@pytest.mark.parametrize(
    ("kernels", "ours", "vllm"), [("portable", False, False), ("avx2", True, False), ("avx512", True, True)]
)
def test_a_cpu_is_judged_by_its_vector_kernels(monkeypatch, kernels, ours, vllm):
    monkeypatch.setattr(isa, "instruction_set", lambda: kernels)
    assert kvpack.plan(FP8, "cpu").cache_dtype_from_checkpoint == ours
    assert kvpack.plan(FP8, "cpu", engine="vllm").cache_dtype_from_checkpoint == vllm


@pytest.mark.parametrize("engine", ["kvpack", "vllm"])
def test_an_ignored_directive_is_one_info_line_and_reaches_no_layer(caplog, engine):
    with caplog.at_level(logging.INFO, "kvpack"):
        plan = kvpack.plan(compressed(), "A100,T4", engine=engine)
    (line,) = [record.getMessage() for record in caplog.records if record.levelno == logging.INFO]
    assert "fp8_e4m3" in line and "T4" in line and "--kv-cache-dtype" in line
    assert plan.reasons.count(line) == 1
    assert {layer.format.name for layer in plan.layers} == {"float16"}
    assert plan.engine_args[:2] == ["--kv-cache-dtype", "float16"]
    override = line.rpartition("--kv-cache-dtype ")[2].rstrip(".")
    assert kvpack.plan(compressed(), "A100,T4", override, engine).kv_cache_dtype == override


def test_nothing_is_logged_by_a_question_or_an_honoured_directive(caplog):
    with caplog.at_level(logging.INFO, "kvpack"):
        assert kvpack.is_kv_cache_dtype_supported("auto", model=FP8, devices="V100", engine="vllm")
        kvpack.plan(FP8, "H100")
    assert not caplog.records


@pytest.mark.parametrize(("devices", "name"), [("V100", "fp8_e4m3"), ("H100", "fp8_e4m3"), ("H100", "float16")])
def test_an_explicit_request_is_kept_and_is_not_from_the_checkpoint(devices, name):
    plan = kvpack.plan(FP8, devices, name)
    assert (plan.kv_cache_dtype, plan.checkpoint_directive, plan.cache_dtype_from_checkpoint) == (
        name,
        "fp8_e4m3",
        False,
    )


def test_a_refusal_names_exactly_the_formats_that_work():
    config = llama(head_dim=80)
    with pytest.raises(ValueError, match="multiple of 32 up to 512, not 80") as refusal:
        kvpack.plan(config, "A100", "mxfp4")
    offered = str(refusal.value).partition("would work: ")[2].rstrip(".").split(", ")
    assert offered == [name for name in (*kvpack.KV_CACHE_QUANT_REGISTRY, "mix4") if name != "mxfp4"]


@pytest.mark.parametrize("head_dim", [72, 1024])
def test_heads_that_no_format_holds_stay_on_the_stock_cache(head_dim):
    config = modelopt(base=llama(head_dim=head_dim))
    for name in ("auto", "bfloat16"):
        plan = kvpack.plan(config, "A100", name)
        assert (plan.kv_cache_dtype, plan.backend) == ("bfloat16", "transformers")
        assert plan.bytes_per_token == 4 * 8 * 2 * head_dim * 2
        assert all(layer.format is None for layer in plan.layers)
        assert any("Layers 0-3 stay on the stock" in reason for reason in plan.reasons)
    assert not kvpack.is_kv_cache_dtype_supported("pack4", model=config, devices="A100")


def test_a_model_without_attention_has_nothing_to_quantize():
    config = {"model_type": "mamba", "num_hidden_layers": 2}
    assert kvpack.plan(config, "A100").bytes_per_token == 0
    with pytest.raises(ValueError, match="no attention layer"):
        kvpack.plan(config, "A100", "int8")


@pytest.mark.parametrize(
    ("name", "per_head"),
    [("fp32", 1024), ("bf16", 512), ("fp8", 256), ("int8", 264), ("nvfp4", 144), ("mxfp4", 136), ("pack4", 136)],
)
def test_bytes_per_token(name, per_head):
    plan = kvpack.plan(LLAMA, "2xA100", name, tensor_parallel_size=2)
    assert (plan.bytes_per_token, plan.bytes_per_token_16bit) == (4 * 8 * per_head, 4 * 8 * 512)


def test_formats_by_side_and_layer():
    plan = kvpack.plan(LLAMA, "A100", " BF16 / fp8 , 1 - 2 : INT8")
    assert [layer.format.name for layer in plan.layers] == ["bfloat16/fp8_e4m3", "int8", "int8", "bfloat16/fp8_e4m3"]
    assert plan.bytes_per_token == 8 * (2 * 384 + 2 * 264)
    with pytest.raises(ValueError, match="layer 4, but the model has 4 layers"):
        kvpack.plan(LLAMA, "A100", "pack4,4:pack4")
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.kv_cache_dtype = "fp8"


@pytest.mark.parametrize(
    ("devices", "backend"),
    [("cpu", "cpu"), ("V100", "triton"), ("gfx1100", "triton"), ("P100", "torch"), ("mps", "torch")],
)
def test_our_backend(devices, backend):
    plan = kvpack.plan(LLAMA, devices, "pack4")
    assert plan.backend == backend and backend not in plan.rejected and len(plan.rejected) == 2
    assert any("slow torch backend" in warning for warning in plan.warnings) == (backend == "torch")
    assert any("never run on a GPU" in reason for reason in plan.reasons) == (backend == "triton")


def test_kernels_that_are_not_installed_count_only_on_this_machine(monkeypatch):
    monkeypatch.setattr(Backend, "missing", lambda self: ["it is not built"])
    assert kvpack.plan(LLAMA, "cpu", "pack4").backend == "torch"
    assert not kvpack.plan(FP8, "cpu").cache_dtype_from_checkpoint
    assert kvpack.plan(LLAMA, "A100", "pack4").backend == "triton"
    assert kvpack.plan(LLAMA, "A100", "pack4", without="triton").backend == "torch"


@pytest.mark.parametrize(
    ("config", "devices", "name", "warning"),
    [
        (llama(model_type="qwen2"), "L40S", "fp8", "constant offsets"),
        (LLAMA, "T4", "pack4", "may be slower"),
        (llama(model_type="gemma2"), "T4", "auto", "overflow"),
    ],
)
def test_warnings(config, devices, name, warning):
    plan = kvpack.plan(config, devices, name)
    (found,) = plan.warnings
    assert warning in found and found in plan.reasons


@pytest.mark.parametrize(
    ("saved", "devices", "engine", "running"),
    [
        ("float32", "cpu", "kvpack", "float32"),
        ("float32", "A100", "vllm", "bfloat16"),
        ("torch.float16", "H100", "sglang", "float16"),
        ("bfloat16", "T4", "kvpack", "float16"),
        (None, "cpu", "kvpack", "float32"),
        (None, "A100", "kvpack", "bfloat16"),
    ],
)
def test_the_running_dtype(saved, devices, engine, running):
    plan = kvpack.plan(llama(torch_dtype=saved), devices, engine=engine)
    assert plan.kv_cache_dtype == plan.model_dtype == running


def test_latent_attention_is_fused_but_its_quality_is_unmeasured():
    plan = kvpack.plan(MLA, "H100", "int8")
    assert not plan.warnings and any("MLA" in reason and "unmeasured" in reason for reason in plan.reasons)


def test_planning_needs_no_native_module():
    script = f"""
import sys
sys.modules["kvpack._native"] = None
import kvpack
print(*(kvpack.plan({LLAMA}, devices, "pack4").backend for devices in ("A100", "cpu")))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["triton", "torch"]


def test_the_geometry_and_the_storage_backend_are_those_of_the_plan():
    config = llama(layer_types=["linear_attention", "full_attention"] * 2)
    plan, geometry = kvpack.plan(config, "A100", "pack4"), geometry_of(config)
    assert geometry.cache_shapes == plan.cache_shapes == (None, (8, 128, 128)) * 2
    assert [layer.storage_backend for layer in plan.layers] == [None, "triton"] * 2
