"""The recommendation, `fit`, and the command that carries them out."""

import json
import re
import shlex

import pytest
from support.configs import LLAMA, MLA, llama, run_command, write_checkpoint

import kvpack
from kvpack.methods import CacheSpec
from kvpack.planning.quality import MEAN_KL

GIB = 2**30
#: 15 GiB of weights, and 128 KiB a token in 16 bits.
LLAMA_8B = llama(num_hidden_layers=32, vocab_size=128256, max_position_embeddings=2**20)


WEIGHTS = 2 * 8_030_261_248


def fit(config=LLAMA_8B, devices="RTX 4090", engine="kvpack", weights=WEIGHTS, **options):
    return kvpack.plan(config, devices, "fit", engine, weights=weights, **options)


@pytest.mark.parametrize(
    ("engine", "context", "batch", "expected"),
    [
        ("kvpack", 32_000, 1, "bfloat16"),
        ("kvpack", 32_000, 3, "pack8"),
        ("kvpack", 130_000, 1, "pack6"),
        ("kvpack", 190_000, 1, "mix4"),
        ("vllm", 60_000, 1, "pack8"),
        ("vllm", 105_000, 1, "pack5"),
        ("vllm", 55_000, 3, "pack3"),
        ("vllm", 240_000, 1, "pack2"),
        ("sglang", 12_000, 1, "pack8"),
    ],
)
def test_fit_takes_the_most_faithful_format_that_fits(engine, context, batch, expected):
    plan = fit(engine=engine, context=context, batch=batch)
    assert (plan.kv_cache_dtype, plan.comparison.recommended, plan.recommended) == (expected, expected, None)
    assert plan.layers == kvpack.plan(LLAMA_8B, "RTX 4090", expected, engine).layers
    better = [row for row in plan.comparison.formats if MEAN_KL.get(row.kv_cache_dtype, 1) < MEAN_KL.get(expected, 0)]
    assert plan.comparison.row(expected).fits and not any(row.fits for row in better)
    assert plan.verdict.startswith(f"Yes: {batch} x {context:,} tokens fit in {expected}")


def test_fit_takes_a_mix_only_where_it_can_be_measured(monkeypatch):
    cost = fit(context=190_000).comparison.measuring
    assert (cost.memory_bytes, cost.processor_seconds // 60) == (3.25 * GIB, 14)
    assert fit(context=190_000, devices="cpu", memory=24 * GIB).kv_cache_dtype == "mix4"
    monkeypatch.setattr("kvpack.planning.fitting.LONGEST_MEASUREMENT", cost.processor_seconds - 1)
    assert fit(context=190_000, devices="cpu", memory=24 * GIB).kv_cache_dtype == "pack4"
    assert fit(context=70_000, memory=int(19.5 * GIB)).kv_cache_dtype == "pack4"
    assert fit(context=140_000, engine="sglang", memory_share=0.9).kv_cache_dtype == "pack4"
    quantized = LLAMA_8B | {"quantization_config": {"quant_method": "awq", "bits": 4}}
    assert fit(quantized, context=190_000).kv_cache_dtype == "pack4"


def test_a_measured_mix_is_planned_under_its_own_name():
    widths = CacheSpec.parse("pack4,1:pack8+8+4+4+2+2+2+2")
    plan = kvpack.plan(LLAMA, "H100", "mix4", "vllm", widths=widths)
    assert (plan.kv_cache_dtype, plan.spec, plan.layers[1].format) == ("mix4", widths, widths.for_layer(1))
    with pytest.raises(ValueError, match="widths for 2 KV heads"):
        kvpack.plan(LLAMA, "H100", "mix4", widths=CacheSpec.parse("pack5+3"))


def test_the_widest_mix_that_fits_is_named():
    plan = fit(context=220_000)
    assert (plan.kv_cache_dtype, plan.comparison.widest_mix) == ("pack3", "mix3.5")
    assert any("mix3.5" in reason for reason in plan.reasons)
    wider = kvpack.plan(LLAMA_8B, "RTX 4090", "mix3.75", context=220_000, weights=WEIGHTS).comparison
    assert wider.row("mix3.5").fits and not wider.row("mix3.75").fits
    assert fit(context=100_000).comparison.widest_mix is None


def test_layers_are_split_where_copies_of_a_latent_would_not_fit():
    config = {**MLA, "num_hidden_layers": 61, "num_attention_heads": 128}
    job = {"weights": 359 * GIB, "context": 2**17, "batch": 32}
    plan = fit(config, "8xH100", "vllm", **job)
    assert (plan.kv_cache_dtype, plan.tensor_parallel_size, plan.pipeline_parallel_size) == ("pack8", 1, 8)
    assert any("-tp 8 ranks would keep copies" in reason for reason in plan.reasons)
    assert kvpack.plan(config, "8xH100", "pack3", "vllm", **job).pipeline_parallel_size == 4
    assert kvpack.plan(config, "8xH100", engine="vllm", **job).verdict.startswith("Yes, in pack8")
    assert fit(config, "8xH100", "vllm", **job | {"context": 1000}).tensor_parallel_size == 8
    with pytest.raises(ValueError, match="No format fits"):
        fit(config, "8xH100", "vllm", tensor_parallel_size=8, **job)


@pytest.mark.parametrize("engine", ["kvpack", "vllm", "sglang"])
def test_what_a_refusal_offers_does_fit(engine):
    job = {"engine": engine, "weights": WEIGHTS, "batch": 16}
    verdict = kvpack.plan(LLAMA_8B, "A100", context=10**5, **job).verdict
    length, name, cards = re.match(r"No: .* holds 16 x ([0-9,]*[0-9]).* fit in (\w+) on ([0-9]+)x", verdict).groups()
    assert fit(devices="A100", context=int(length.replace(",", "")), **job).kv_cache_dtype == "pack2"
    assert fit(devices=f"{cards}xA100", context=10**5, **job).kv_cache_dtype == name


def test_weights_of_unknown_size_get_no_answer():
    novel = LLAMA_8B | {"model_type": "novel"}
    plan = kvpack.plan(novel, "H100", context=1000)
    assert plan.verdict.startswith("Unknown") and "--weights" in plan.verdict
    assert {row.fits for row in plan.comparison.formats} == {None}
    assert kvpack.plan(novel, "H100", context=2**20, batch=100).verdict.startswith("No")
    with pytest.raises(ValueError, match="--weights"):
        fit(novel, weights=None, context=1000)


@pytest.mark.parametrize(
    ("engine", "flag"), [("vllm", "--gpu-memory-utilization"), ("sglang", "--mem-fraction-static")]
)
def test_the_user_s_share_of_memory_counts_and_reaches_the_command(engine, flag):
    small, large = (fit(devices="H100", engine=engine, context=1000, memory_share=share) for share in (0.5, 0.75))
    assert large.comparison.free_bytes - small.comparison.free_bytes == pytest.approx(19.5 * GIB, rel=0.01)
    assert small.command[-2:] == [flag, "0.5"]


def test_fit_defaults_to_the_longest_context_and_follows_the_memory():
    config = LLAMA_8B | {"max_position_embeddings": 100_000}
    assert [fit(config, memory=gib * GIB).kv_cache_dtype for gib in (24, 48)] == ["pack8", "bfloat16"]


def test_fit_counts_a_loaded_model_s_own_weights():
    from support.tiny_models import tiny_model

    model = tiny_model("llama")
    plan = kvpack.plan(model, kv_cache_dtype=" Fit ")
    assert (plan.kv_cache_dtype, plan.comparison.weights.size) == ("float32", 4 * model.num_parameters())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "No format fits 1 x 1,048,576 tokens. The smallest, pack2, holds 1 x 3"),
        ({"devices": "RTX 3060", "context": 100}, "weights do not fit"),
        ({"devices": "sm_90"}, "--memory"),
        ({"memory_share": 90}, "at most 1"),
        ({"devices": "P40", "engine": "vllm"}, "sm_70"),
        *[({name: bad}, f"{name} must be a whole") for name in ("context", "batch", "memory") for bad in (0, 1.5, "x")],
    ],
)
def test_fit_refuses(options, cause):
    with pytest.raises(ValueError, match=cause):
        fit(**options)


def test_a_format_that_does_not_fit_is_kept_with_a_warning():
    plan = kvpack.plan(LLAMA_8B, "RTX 4090", context=32_000, batch=3)
    assert (plan.kv_cache_dtype, plan.recommended.kv_cache_dtype) == ("bfloat16", "pack8")
    assert "do not fit in bfloat16" in plan.warnings[0] and "--kv-cache-dtype pack8" in plan.warnings[0]
    roomy = kvpack.plan(LLAMA_8B, "RTX 4090", "pack3", context=1000)
    assert (roomy.warnings, roomy.recommended.kv_cache_dtype) == ([], "bfloat16")
    assert kvpack.plan(LLAMA_8B, "RTX 4090").comparison is None


def test_each_format_has_its_quality_class():
    classes = {row.kv_cache_dtype: row.quality for row in fit(context=100).comparison.formats}
    assert [classes[name] for name in ("bfloat16", "pack8", "mxfp4")] == ["exact", "near exact", "poor"]
    assert None not in classes.values()
    assert kvpack.plan(LLAMA, "H100", "pack8,0:mxfp4", compare=True).comparison.row("pack8,0:mxfp4").quality == "poor"


@pytest.fixture
def report(tmp_path, capsys):
    def run(*flags, config=LLAMA_8B):
        code, out, err = run_command(
            capsys, "plan", write_checkpoint(tmp_path, config), "--json", "--weights", "15GB", *flags
        )
        assert code == 0, err
        return json.loads(out)

    return run


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", "--tensor-parallel-size 2 --max-model-len 32768 --max-num-seqs 4"),
        ("sglang", "--tp-size 2 --context-length 32768 --max-running-requests 4"),
        ("kvpack", "--context 32768 --device cuda:0,cuda:1"),
        ("transformers", "--context 32768 --device cuda:0,cuda:1 --max-num-seqs 4"),
    ],
)
def test_the_command_carries_the_request(report, engine, flags):
    assert flags in report("--devices", "2xH100", "--context", "32k", "--batch", 4, "--engine", engine)["command"]


def test_the_command_brings_what_it_needs_to_start(report):
    assert report("--devices", "4090", "--engine", "vllm")["command"].endswith("--max-model-len auto")
    assert "--max-model-len" not in report("--devices", "8xH200", "--engine", "vllm")["command"]
    assert shlex.split(report("--devices", "cpu", "--engine", "sglang")["command"])[0] == "SGLANG_USE_CPU_ENGINE=1"
    found = report("--devices", "H100", "--engine", "vllm", config=llama(model_type="own", auto_map={"AutoModel": "m"}))
    assert "--trust-remote-code" in found["command"] and "--trust-remote-code" not in found["engine_args"]


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (LLAMA_8B, "--devices 3060 --engine vllm", "weights are larger"),
        (LLAMA_8B, "--devices 3060", "weights are larger"),
        (LLAMA_8B, "--devices cpu --memory 8GB", "weights are larger"),
        (LLAMA_8B, "--devices 4090 --engine vllm --context 1m", "room for one sequence"),
        (llama(max_position_embeddings=4096), "--devices H100 --engine sglang --context 8k", "above the 4,096"),
        (LLAMA, "--devices gfx1201 --engine vllm --kv-cache-dtype fp8_e5m2 --without aiter", None),
        (llama(model_type="gpt_oss"), "--devices gfx1201 --engine vllm --kv-cache-dtype fp8_e5m2", "first step fails"),
        ({**MLA, "index_topk": 2048}, "--devices A100 --engine vllm", "sparse latent attention"),
        (llama(model_type="own", auto_map={"AutoModel": "m"}), "--devices H100", "own code"),
    ],
)
def test_no_command_is_printed_that_is_known_to_be_refused(report, config, flags, cause):
    found = report(*flags.split(), config=config)
    assert (found["command"] is None and cause in found["obstacle"]) if cause else found["command"]


def test_the_recommended_command_stands_in_for_one_that_cannot_start(tmp_path, capsys, report):
    flags = ("--devices", "4090", "--engine", "vllm", "--context", 90_000, "--weights", "15GB")
    found = report(*flags)
    assert found["command"] == found["recommended_command"] and "--kv-cache-dtype pack6" in found["command"]
    _, out, err = run_command(capsys, "plan", tmp_path, *flags)
    assert out.count("vllm serve") == 1 and f"\n  {found['command']}\n" in out and "do not fit" in err
    assert out.startswith("Yes, in pack6") and "plugin" in out


@pytest.mark.parametrize(
    "flags", [("--engine", "sglang"), ("--engine", "vllm"), ("--kv-cache-dtype", "pack3,0-1:int8")]
)
@pytest.mark.parametrize("config", [LLAMA, MLA])
def test_all_but_the_commands_fits_80_columns(tmp_path, capsys, monkeypatch, config, flags):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(write_checkpoint(tmp_path, config))
    out = run_command(
        capsys, "plan", ".", "--devices", "8xB200", "--context", "1m", "--batch", 64, "--explain", *flags
    )[1]
    out += run_command(capsys, "methods")[1]
    assert out.count("\n---") == 2
    assert max(len(line) for line in out.splitlines() if "--kv-cache-dtype" not in line) <= 80
