import pytest
from support.configs import LLAMA, MLA, compressed, llama, modelopt

import kvpack
from kvpack.planning import gathering

FP8 = modelopt()


def flags(*args, **options):
    return " ".join(kvpack.plan(*args, **options).engine_args)


def test_vllm_fp8_without_flashinfer():
    assert kvpack.plan(LLAMA, "A100", "fp8", "vllm").backend == "FLASHINFER"
    plan = kvpack.plan(LLAMA, "L40S", "fp8", "vllm", without="FlashInfer")
    assert plan.backend == "TRITON_ATTN" and {"FLASH_ATTN", "FLASHINFER"} <= set(plan.rejected)
    with pytest.raises(
        ValueError, match=r"sm_89.*would work: bfloat16, int8, pack8, pack6, pack5, pack4, pack3, pack2, mix4\.$"
    ):
        kvpack.plan(LLAMA, "A100", "fp8", "vllm", without=["flashinfer"])
    assert kvpack.plan(FP8, "A100", engine="vllm", without="flashinfer").kv_cache_dtype == "bfloat16"


@pytest.fixture
def fake_vllm(tmp_path, monkeypatch):
    def install(name):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise RuntimeError('the planner must not import this')")
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_flashinfer_is_absent_only_where_vllm_is_installed_without_it(fake_vllm):
    fake_vllm("vllm")
    assert kvpack.plan(LLAMA, "L40S", "fp8", "vllm").backend == "TRITON_ATTN"
    fake_vllm("flashinfer")
    assert kvpack.plan(LLAMA, "L40S", "fp8", "vllm").backend == "FLASHINFER"


def test_one_vllm_backend_serves_all_devices_and_layers():
    assert kvpack.plan(LLAMA, "H100,A100", "fp8", "vllm").backend == "FLASHINFER"
    two_sizes = llama(layer_types=["sliding_attention", "full_attention"] * 2, sliding_window=64, global_head_dim=512)
    assert kvpack.plan(two_sizes, "A100", engine="vllm").backend == "FLASHINFER"


def test_vllm_flags():
    assert flags(FP8, "2xV100,T4", engine="vllm", tensor_parallel_size=2) == (
        "--kv-cache-dtype float16 --dtype float16 --tensor-parallel-size 2"
    )
    assert flags(LLAMA, "A100", "int8,0:bf16,3:bf16", "vllm") == (
        "--kv-cache-dtype int8_per_token_head --kv-cache-dtype-skip-layers 0 3"
    )
    assert flags(LLAMA, "cpu", engine="vllm") == "--kv-cache-dtype bfloat16"
    assert flags(LLAMA, "2xA100", "pack4", "vllm") == "--kv-cache-dtype pack4 --tensor-parallel-size 2"
    assert "--attention-backend" not in flags({**MLA, "index_topk": 2048}, "H100", engine="vllm")


@pytest.mark.parametrize(
    ("config", "devices", "name", "engine", "cause"),
    [
        (LLAMA, "H100", "mxfp4", "vllm", "no format with the numerics"),
        ({**MLA, "model_type": "minicpm3"}, "H100", "pack4", "vllm", "latent attention"),
        ({**LLAMA, "head_dim": 72}, "H100", "pack4", "vllm", "72"),
        ({**LLAMA, "layer_types": ["linear_attention", "full_attention"] * 2}, "H100", "pack4", "vllm", "recurrent"),
        (compressed(strategy="attn_head"), "H100", "pack4", "vllm", "scales for each head"),
        (MLA | {"index_topk": 2048}, "H100", "pack4", "sglang", "sparse attention"),
        (LLAMA, "H100", "float16", "vllm", "--dtype float16.*would work: bfloat16"),
        (LLAMA, "T4", "bfloat16", "vllm", "sm_80.*would work: float16"),
        (LLAMA, "P40", "auto", "vllm", "sm_70"),
        (LLAMA, "A100,MI300X", "auto", "vllm", "one kind of device"),
        (MLA, "B200", "nvfp4", "vllm", "cannot read nvfp4"),
        (compressed(), "A100", "fp8_e5m2", "vllm", "scales are for fp8_e4m3"),
        (compressed(type="int"), "H100", "auto", "vllm", "whatever the cache stores"),
        (compressed(strategy="attn_head"), "A100", "auto", "vllm", "scales for each head"),
        (LLAMA, "H100", "nvfp4", "sglang", "sm_100 and sm_120"),
        (LLAMA, "B200", "mxfp4", "sglang", "no format"),
        (LLAMA, "H100", "int8", "sglang", "no format"),
        (LLAMA, "MI300X", "fp8_e5m2", "sglang", "e4m3 instead"),
        (LLAMA, "H100", "fp8,0:bf16", "sglang", "every layer"),
        (LLAMA, "MI300X", "fp4_mx_block16", "sglang", "only on NVIDIA"),
        (LLAMA, "cpu", "fp4_mx_block16", "sglang", "only on NVIDIA"),
        (llama(model_type="llama4_text"), "A100", "fp8", "sglang", "forbids it for llama4"),
        ({**LLAMA, "layer_types": ["linear_attention", "full_attention"] * 2}, "H100", "pack4", "sglang", "recurrent"),
        (llama(model_type="olmo2"), "H100", "pack4", "sglang", "olmo2 models"),
        (LLAMA, "MI300X", "pack4", "sglang", "AMD cards"),
    ],
)
def test_refusals(config, devices, name, engine, cause):
    with pytest.raises(ValueError, match=cause):
        kvpack.plan(config, devices, name, engine)


@pytest.mark.parametrize("method", ["awq", "gptq", "compressed-tensors"])
def test_e5m2_goes_with_weights_that_bring_no_cache_scales(method):
    config = llama(quantization_config={"quant_method": method})
    assert kvpack.plan(config, "A100", "fp8_e5m2", "vllm").backend == "FLASHINFER"


def test_a_directive_that_no_backend_reads_is_ignored():
    plan = kvpack.plan(modelopt("NVFP4", base=MLA), "RTX PRO 6000", engine="vllm")
    assert (plan.kv_cache_dtype, plan.backend) == ("bfloat16", "TRITON_MLA")
    assert kvpack.plan(modelopt("FP8_K_NVFP4_V"), "B200", engine="vllm").kv_cache_dtype == "bfloat16"


@pytest.mark.parametrize(
    ("config", "devices", "name", "spelling", "backend"),
    [
        (LLAMA, "H100", "auto", "bf16", "fa3"),
        (LLAMA, "H100", "fp8", "fp8_e4m3", "fa3"),
        (LLAMA, "H100", "fp8_e5m2", "fp8_e5m2", "triton"),
        (LLAMA, "A100", "fp8", "fp8_e4m3", "flashinfer"),
        (LLAMA, "B200", "nvfp4", "nvfp4", "trtllm_mha"),
        (LLAMA, "T4", "auto", "auto", "flashinfer"),
        (llama(model_type="gpt_oss"), "A100", "auto", "bf16", "triton"),
        (FP8, "MI300X", "auto", "fp8_e4m3", "aiter"),
        (compressed(strategy="attn_head"), "H100", "auto", "bf16", "fa3"),
        (MLA, "B200", "auto", "bf16", "trtllm_mla"),
        (MLA, "A100", "auto", "bf16", "triton"),
        (llama(model_type="llama4_text"), "A100", "auto", "bf16", "triton"),
        (llama(model_type="llama4_text"), "RTX 5090", "auto", "bf16", "triton"),
        (llama(model_type="olmo2"), "A100", "auto", "bf16", "fa3"),
        (llama(model_type="exaone4"), "A100", "auto", "bf16", "fa3"),
        (llama(model_type="gemma4_text"), "B200", "auto", "bf16", "trtllm_mha"),
        (llama(head_dim=192), "A100", "fp8", "fp8_e4m3", "flashinfer"),
        (llama(head_dim=80), "A100", "auto", "bf16", "triton"),
        (MLA, "B200", "fp4_mx_block16", "fp4_mx_block16", "trtllm_mla"),
    ],
)
def test_sglang_is_left_to_its_own_backend(config, devices, name, spelling, backend):
    plan = kvpack.plan(config, devices, name, "SGLang")
    assert plan.backend == backend
    assert plan.engine_args[:2] == ["--kv-cache-dtype", spelling] and "--attention-backend" not in plan.engine_args


@pytest.mark.parametrize(
    ("config", "devices", "name", "engine", "backend"),
    [
        (LLAMA, "H100,A100", "fp8", "vllm", "FLASHINFER"),
        (llama(model_type="gemma4_text"), "A100", "fp8", "vllm", "FLASHINFER"),
        (LLAMA, "A100", "fp4_mx_block16", "sglang", "triton"),
        (FP8, "gfx1100", "auto", "sglang", "triton"),
        (llama(model_type="lfm2"), "H100", "fp8_e5m2", "sglang", "flashinfer"),
        (llama(model_type="olmo2"), "L40S", "fp8", "sglang", "triton"),
        (MLA, "H100", "fp4_mx_block16", "sglang", "flashinfer"),
    ],
)
def test_a_backend_is_pinned_where_the_engine_s_own_would_fail(config, devices, name, engine, backend):
    assert f"--attention-backend {backend}" in flags(config, devices, name, engine)


#: What vLLM 0.35.0 answers on simulated cards, or "-" where nothing starts.
CAPABILITIES = ("7.5", "8.0", "8.9", "9.0", "10.0", "12.0")
VLLM_CHOICES = [
    (LLAMA, "auto", "TRITON_ATTN FLASH_ATTN FLASH_ATTN FLASH_ATTN FLASHINFER FLASH_ATTN"),
    (llama(model_type="gpt_oss"), "auto", "TRITON_ATTN TRITON_ATTN TRITON_ATTN FLASH_ATTN FLASHINFER FLASHINFER"),
    (LLAMA, "fp8", "- FLASHINFER FLASHINFER FLASH_ATTN FLASHINFER FLASHINFER"),
    (llama(model_type="gpt_oss"), "fp8", "- - TRITON_ATTN FLASH_ATTN FLASHINFER FLASHINFER"),
    (llama(head_dim=80), "fp8", "- - TRITON_ATTN FLASH_ATTN FLASH_ATTN TRITON_ATTN"),
    (llama(head_dim=192), "fp8", "- - TRITON_ATTN FLASH_ATTN TRITON_ATTN TRITON_ATTN"),
    (compressed(strategy="attn_head"), "fp8", "- - - FLASH_ATTN FLASH_ATTN -"),
    (LLAMA, "fp8_e5m2", "-" + " FLASHINFER" * 5),
    (LLAMA, "int8", "TRITON_ATTN " * 6),
    (LLAMA, "nvfp4", "-" + " FLASHINFER" * 5),
    (llama(head_dim=64), "nvfp4", "- - - - FLASHINFER -"),
    (MLA, "auto", "TRITON_MLA TRITON_MLA TRITON_MLA FLASH_ATTN_MLA FLASHINFER_MLA TRITON_MLA"),
    (MLA, "fp8", "- - TRITON_MLA FLASHMLA FLASHINFER_MLA TRITON_MLA"),
]


@pytest.mark.parametrize(("config", "name", "backends"), VLLM_CHOICES)
def test_vllm_is_left_to_the_backend_that_it_chooses(config, name, backends):
    for capability, backend in zip(CAPABILITIES, backends.split(), strict=True):
        if backend == "-":
            assert not kvpack.is_kv_cache_dtype_supported(name, config, capability, "vllm")
        else:
            plan = kvpack.plan(config, capability, name, "vllm")
            assert plan.backend == backend and "--attention-backend" not in plan.engine_args


@pytest.mark.parametrize(
    ("model_type", "backend"),
    [("llama", "ROCM_ATTN"), ("gpt_oss", "ROCM_AITER_UNIFIED_ATTN"), ("gemma4_text", "TRITON_ATTN")],
)
def test_vllm_on_rocm(model_type, backend):
    plan = kvpack.plan(llama(model_type=model_type), "MI300X", engine="vllm")
    assert (plan.backend, plan.engine_args) == (backend, ["--kv-cache-dtype", "bfloat16"])


@pytest.mark.parametrize(("devices", "engine"), [("MI300X", "vllm"), ("B200", "sglang")])
def test_a_backend_that_drops_the_soft_cap_is_a_warning(devices, engine):
    assert "cap on attention scores" in kvpack.plan(llama(model_type="gemma2"), devices, engine=engine).warnings[0]
    assert not kvpack.plan(LLAMA, devices, engine=engine).warnings


def test_vllm_never_gets_float16_for_a_model_that_it_forbids_it_for():
    gemma = llama(model_type="gemma2")
    assert "--dtype float32" in flags(gemma, "V100", engine="vllm")
    assert "--dtype bfloat16" in flags(gemma | {"torch_dtype": "float16"}, "A100", engine="vllm")
    with pytest.raises(ValueError, match="--dtype float32"):
        kvpack.plan(gemma, "V100", engine="vllm", dtype="float16")


def test_sparse_attention_gets_the_spelling_of_fp8_that_every_backend_knows():
    assert flags({**MLA, "index_topk": 2048}, "H200", "fp8_e4m3", "vllm") == "--kv-cache-dtype fp8"


@pytest.mark.parametrize(("engine", "version"), [("vllm", "0.36.0"), ("sglang", "1.0.1")])
def test_the_version_the_wheel_and_slow_paths_are_named(engine, version):
    old, new = (kvpack.plan(LLAMA, card, engine=engine) for card in ("V100", "H100"))
    assert new.engine_version == version and version in " ".join(new.reasons) and not new.warnings
    assert "wheel" in old.warnings[0] and "slow" in old.warnings[1]


@pytest.mark.parametrize("model_type", ["gpt_oss", "gemma4_text"])
def test_sglang_runs_some_families_on_a_cpu_only_with_amx(monkeypatch, model_type):
    monkeypatch.setattr(gathering, "has_amx", lambda: False)
    with pytest.raises(ValueError, match="needs AMX"):
        kvpack.plan(llama(model_type=model_type), "cpu", engine="sglang")


def test_a_command_that_needs_the_plugin_only_to_drop_a_directive_says_so():
    assert "plugin" in kvpack.plan(FP8, "T4", engine="sglang").needs
    assert kvpack.plan(LLAMA, "T4", engine="sglang").needs is None


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_no_backend_is_named_for_a_model_without_attention(engine):
    plan = kvpack.plan({"model_type": "mamba", "num_hidden_layers": 2}, "T4", engine=engine)
    assert (plan.backend, plan.rejected) == ("auto", {})
