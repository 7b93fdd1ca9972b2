"""vLLM's own config resolution, up to the dtype that its attention layer takes."""

import logging
import os
import subprocess
import sys

import pytest
import torch
from engines import OPTIONS
from support.configs import compressed, llama, sidecar, write_checkpoint
from vllm import EngineArgs
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.quantization.modelopt import ModelOptFp8Config
from vllm.utils.torch_utils import set_default_torch_dtype

from kvpack.integrations.vllm import policy
from kvpack.planning.engines.vllm import Vllm

PLAIN = llama(architectures=["LlamaForCausalLM"], torch_dtype="float16")
NVFP4_WEIGHTS = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": []}
CHECKPOINTS = {
    "plain": (PLAIN, None),
    "modelopt": (PLAIN, sidecar()),
    "modelopt nvfp4": (PLAIN, {**sidecar(), "quantization": NVFP4_WEIGHTS}),
    "modelopt mixed": (PLAIN, sidecar("FP8_K_NVFP4_V")),
    "compressed-tensors": (compressed(PLAIN), None),
    "weights only": (PLAIN, sidecar(None)),
    "lost directive": (PLAIN, {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}),
}
DIRECTIVES = ["modelopt", "compressed-tensors"]


@pytest.fixture
def configure(tmp_path, monkeypatch):
    # vLLM's CUDA wheel depends on FlashInfer, which reads FP8 on Ampere. This build has no kernels at all.
    monkeypatch.setattr(Vllm, "missing_libraries", lambda self: set())
    # vLLM itself refuses ModelOpt's FP8 weights below Ampere, and all of its weights on Volta, whatever the cache.
    monkeypatch.setattr(ModelOptFp8Config, "get_min_capability", classmethod(lambda cls: 70))

    def configure(checkpoint, cards="", **options):
        monkeypatch.setenv("STAND_IN_CAPABILITIES", cards)
        folder = write_checkpoint(tmp_path / checkpoint, *CHECKPOINTS[checkpoint])
        options = OPTIONS | {"dtype": "auto", "enable_trace_replay": False} | options
        return EngineArgs(str(folder), skip_tokenizer_init=True, **options).create_engine_config()

    return configure


@pytest.fixture
def lines(monkeypatch, request):
    records = []
    monkeypatch.setattr(policy.logger, "filters", [records.append])  # vLLM resets the handlers as it starts
    level = policy.logger.level
    policy.logger.setLevel(logging.INFO)  # whatever VLLM_LOGGING_LEVEL says
    request.addfinalizer(lambda: policy.logger.setLevel(level))
    return lambda: [(record.levelno, record.getMessage()) for record in records]


def transfer(connector, **settings):
    return {"kv_transfer_config": KVTransferConfig(connector, kv_role="kv_both", kv_connector_extra_config=settings)}


def layer_dtype(config):
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        shared = {"cache_config": config.cache_config, "quant_config": config.quant_config}
        layer = Attention(32, 128, 1.0, 8, prefix="model.layers.0.self_attn.attn", **shared)
    assert (layer.kv_cache_torch_dtype == torch.uint8) == layer.kv_cache_dtype.startswith("fp8")
    return layer.kv_cache_dtype.removesuffix("_e4m3")


@pytest.mark.parametrize("checkpoint", DIRECTIVES)
@pytest.mark.parametrize(
    ("cards", "options", "expected"),
    [
        ("7.0", {}, "float16"),
        ("7.5", {}, "float16"),
        ("7.5,7.0", {"tensor_parallel_size": 2}, "float16"),
        ("8.0,7.5", {"tensor_parallel_size": 2}, "float16"),
        ("8.0,7.5", {"pipeline_parallel_size": 2}, "float16"),
        ("8.0,7.5", {"data_parallel_size": 2}, "float16"),
        ("8.0,7.5", {"device_ids": [1]}, "float16"),
        ("8.0,7.5", {}, "fp8"),
        ("7.5,8.0", {"device_ids": [1]}, "fp8"),
        ("9.0,9.0", {"tensor_parallel_size": 2}, "fp8"),
    ],
)
def test_a_directive_reaches_the_layers_only_on_devices_with_a_fast_path(
    configure, lines, checkpoint, cards, options, expected
):
    assert layer_dtype(configure(checkpoint, cards, **options)) == expected
    if expected == "fp8":
        assert lines() == []
    else:
        [(level, line)] = lines()
        assert level == logging.INFO and "fp8_e4m3" in line and "sm_7" in line and "--kv-cache-dtype" in line


def test_the_modelopt_weights_that_vllm_runs_on_turing(configure):
    assert [layer_dtype(configure("modelopt nvfp4", cards)) for cards in ("7.5", "8.0,7.5")] == ["float16", "fp8"]


@pytest.mark.parametrize("checkpoint", DIRECTIVES)
def test_an_explicit_request_and_the_switch_leave_the_decision_alone(configure, lines, monkeypatch, checkpoint):
    assert layer_dtype(configure(checkpoint, "7.5", kv_cache_dtype="fp8")) == "fp8"
    monkeypatch.setenv(policy.SWITCH, "off")
    assert layer_dtype(configure(checkpoint, "7.5")) == "fp8"
    assert lines() == []


@pytest.mark.parametrize("checkpoint", ["plain", "weights only", "lost directive"])
@pytest.mark.parametrize("cards", ["7.5", "9.0"])
def test_what_vllm_leaves_alone_stays_as_it_is(configure, lines, checkpoint, cards):
    config = configure(checkpoint, cards)
    assert (layer_dtype(config), lines()) == ("auto", [])
    assert config.parallel_config.worker_cls == "stand_in_kernels.CPUWorker"


def test_machines_that_start_apart_agree(configure, lines):
    options = {"nnodes": 2, "tensor_parallel_size": 2, "master_addr": "127.0.0.1"}
    configs = [configure("modelopt", card, node_rank=rank, **options) for rank, card in enumerate(["8.0", "7.5"])]
    assert [layer_dtype(config) for config in configs] == ["fp8", "fp8"]
    assert [level for level, line in lines() if "kvpack serve --devices" in line] == [logging.WARNING] * 2


def test_a_launchers_ranks_decide_by_their_group(configure, monkeypatch):
    stored = []
    for rank in range(4):
        for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4}.items():
            monkeypatch.setenv(name, str(value))
        options = {"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher"}
        stored.append(layer_dtype(configure("modelopt", "8.0,8.0,8.0,7.5", **options)))
    assert stored == ["fp8", "fp8", "float16", "float16"]


def test_a_failure_of_the_planner_leaves_vllm_its_own_answer(configure, lines, monkeypatch):
    monkeypatch.setattr(policy, "plan_for", lambda *_: 1 / 0)
    assert layer_dtype(configure("modelopt", "7.5")) == "fp8"
    assert [level for level, _ in lines()] == [logging.WARNING]


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"block_size": 32}, "--block-size 32"),
        ({"kv_cache_dtype_skip_layers": ["0"]}, "--kv-cache-dtype-skip-layers"),
        ({"attention_backend": "TRITON_ATTN"}, "--attention-backend"),
        ({"prefix_match_unit": 16}, "--prefix-match-unit"),
        ({"kv_offloading_size": 1, "block_size": 64}, "a KV connector at --block-size 64"),
        (transfer("ExampleConnector"), "ExampleConnector"),
        (transfer("NixlConnector", enforce_handshake_compat=False), "enforce_handshake_compat"),
        (transfer("NixlConnector", bidirectional_kv_xfer=True), "bidirectional_kv_xfer"),
        (transfer("OffloadingConnector", spec_name="FSOffloadingSpec"), "FSOffloadingSpec"),
        (transfer("OffloadingConnector", spec_name="TieringOffloadingSpec", secondary_tiers=[{"type": "obj"}]), "obj"),
        ({"speculative_config": {"method": "ngram_gpu", "num_speculative_tokens": 17}}, "17 speculative"),
        ({"kv_cache_dtype": "pack7"}, "pack7"),
        ({"kv_cache_dtype": "fp8,0:float16"}, "Pass: --kv-cache-dtype fp8_e4m3 --kv-cache-dtype-skip-layers 0"),
        ({"runner": "pooling", "convert": "embed"}, "pooling"),
        ({"hf_overrides": {"head_dim": 72}}, "72"),
        ({"additional_config": {"kvpack_calibration": "absent.json"}}, "absent.json"),
    ],
)
def test_what_cannot_work_is_refused_by_name(configure, options, name):
    with pytest.raises(ValueError, match=name):
        configure("plain", "9.0", **{"kv_cache_dtype": "pack4", **options})


def test_a_directive_never_switches_the_plugin_on(configure):
    config = configure("modelopt mixed", "10.0")
    assert (config.cache_config.cache_dtype, config.additional_config) == ("auto", {})


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", ["plugin.TESTED_SERIES = (0, 1)", "sys.modules['kvpack.integrations.vllm.config'] = None"]
)
def test_vllm_starts_without_a_plugin_that_cannot_load(tmp_path, fault):
    script = f"""
import sys
from kvpack.integrations.vllm import plugin
{fault}
from vllm import EngineArgs
for name in ("auto", "pack4"):
    arguments = EngineArgs(sys.argv[1], kv_cache_dtype=name, skip_tokenizer_init=True, enforce_eager=True)
    print("stores", arguments.create_engine_config().cache_config.cache_dtype)
"""
    folder = write_checkpoint(tmp_path, *CHECKPOINTS["modelopt nvfp4"])
    environment = os.environ | {"STAND_IN_CAPABILITIES": "7.5"}
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True, env=environment)
    assert (done.stdout + done.stderr).count("kvpack is off") == 1
    assert "stores fp8_e4m3" in done.stdout and "Invalid kv_cache_dtype: 'pack4'" in done.stderr
