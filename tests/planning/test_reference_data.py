"""Real configs with known answers, and vLLM's own answers about its backends."""

import json
from itertools import product

import pytest
from support.configs import MLA, compressed, llama
from support.shared import shared_path

import kvpack

CHECKPOINTS = shared_path("checkpoints")
EXPECTED = json.loads((CHECKPOINTS / "expected.json").read_text())
ORACLE = json.loads(shared_path("data/vllm-backend-oracle.json").read_text())
OUR_NAMES = {name: name for name in ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2", "nvfp4")}
OUR_NAMES["int8_per_token_head"] = "int8"


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("engine", ["kvpack", "vllm"])
def test_real_checkpoints(name, engine):
    directive = EXPECTED[name]["directive"]
    new, old = (kvpack.plan(CHECKPOINTS / name, card, engine=engine) for card in ("H100", "V100"))
    assert new.bytes_per_token_16bit == EXPECTED[name]["kv_bytes_per_token_16bit"]
    assert new.checkpoint_directive == old.checkpoint_directive == directive
    assert (new.kv_cache_dtype, new.cache_dtype_from_checkpoint) == (directive or new.model_dtype, bool(directive))
    forbids_float16 = (name, engine) == ("gemma-2-9b", "vllm")
    assert (old.kv_cache_dtype, old.cache_dtype_from_checkpoint) == ("float32" if forbids_float16 else "float16", False)
    assert not any("sizes may be wrong" in warning for warning in new.warnings)


def retyped(value):
    if isinstance(value, dict):
        return {key.upper(): retyped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [retyped(item) for item in value]
    return value if value is None else str(value).swapcase()


@pytest.mark.parametrize("name", EXPECTED)
def test_real_checkpoints_in_other_case_with_every_value_as_a_string(name, tmp_path):
    for file in (CHECKPOINTS / name).iterdir():
        text = json.dumps(retyped(json.loads(file.read_text())), indent=1).replace("\n", "\r\n")
        (tmp_path / file.name).write_bytes(text.encode("utf-16"))
    plans = [kvpack.plan(folder, "H100", engine="vllm") for folder in (CHECKPOINTS / name, tmp_path)]
    assert plans[0].layers == plans[1].layers
    assert plans[0].to_dict() | {"model": None} == plans[1].to_dict() | {"model": None}


@pytest.mark.parametrize(
    ("name", "windows"),
    [
        ("gemma-2-9b", {4096: 21, None: 21}),
        ("mistral-7b-v0.1", {4096: 32}),
        ("qwen2.5-7b", {None: 28}),
        ("llama-4-scout-compressed-tensors-no-kv", {8192: 36, None: 12}),
        ("gpt-oss-20b", {128: 12, None: 12}),
    ],
)
def test_real_windows(name, windows):
    found = [layer.geometry.window for layer in kvpack.plan(CHECKPOINTS / name, "H100").layers]
    assert {window: found.count(window) for window in found} == windows


def planned_backend(config, capability, their_name, without):
    dtype = "float16" if float(capability) < 8 or their_name == "float16" else "bfloat16"
    name = dtype if their_name == "auto" else OUR_NAMES[their_name]
    try:
        return kvpack.plan(config, capability, name, "vllm", dtype=dtype, without=without, log=False).backend
    except ValueError:
        return None


def first_that_starts(index, capability, their_name, without):
    refused = ORACLE["rejected_at_layer_construction"][capability].get("TRITON_ATTN", [])
    if their_name == "bfloat16" and float(capability) < 8:
        return None  # the model runs in float16 there, and the cache's dtype must be the model's
    for backend in ORACLE["backend_lists"][index]:
        if not (backend.startswith("TRITON") and their_name in refused) and not (without and "FLASHINFER" in backend):
            return backend
    return None


@pytest.mark.parametrize("capability", ORACLE["capabilities"])
@pytest.mark.parametrize("without", [None, "flashinfer"])
def test_vllm_backends_agree_with_vllm(capability, without):
    for their_name, feature, (row, size) in product(OUR_NAMES, ORACLE["features"], enumerate(ORACLE["head_sizes"])):
        config = {
            "plain": llama(head_dim=size),
            "sliding_window": llama(head_dim=size, sliding_window=1024),
            "sinks": llama(head_dim=size, model_type="gpt_oss"),
            "per_head_scales": compressed(llama(head_dim=size), strategy="attn_head"),
        }[feature]
        answers = ORACLE["dense"][capability].get(their_name)
        expected = first_that_starts(answers[feature][row][0] if answers else 0, capability, their_name, without)
        assert planned_backend(config, capability, their_name, without) == expected, (their_name, feature, size)
    for their_name in OUR_NAMES:
        index = ORACLE["mla"][capability].get(their_name, [0])[0]
        expected = first_that_starts(index, capability, their_name, without)
        assert planned_backend(MLA, capability, their_name, without) == expected, (their_name, "MLA")
