import json
import os
import subprocess
import sys

import pytest
from support.configs import LLAMA, run_command, write_checkpoint

import kvpack
from kvpack import KVCacheQuantMethodBase, get_kv_cache_quant_method, register_kv_cache_quant_method


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        *[(" FP8 ", "fp8_e4m3"), ("fp8-e5m2", "fp8_e5m2"), ("torch.float8_e4m3fn", "fp8_e4m3"), ("Pack 4", "pack4")],
        *[("half", "float16"), ("bf16", "bfloat16"), ("int8_per_token_head", "int8"), ("MXFP4", "mxfp4")],
    ],
)
def test_spellings(spelling, name):
    method = get_kv_cache_quant_method(spelling)
    assert method.name == name and type(method) is kvpack.KV_CACHE_QUANT_REGISTRY[name]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("pak4", "Did you mean 'pack4'?"),
        ("NVPF4", "Did you mean 'nvfp4'?"),
        ("atuo", "Did you mean 'auto'?"),
        *[
            (name, "weight quantization method")
            for name in ("awq", "GPTQ", "awq_marlin", "compressed-tensors", "Q4_K_M")
        ],
        *[(name, "none here has its numerics") for name in ("fp8_per_token_head", "nvfp4_4over6", "mxfp4_mla", "q8_0")],
    ],
)
def test_an_unknown_name(name, advice):
    with pytest.raises(ValueError) as refusal:
        get_kv_cache_quant_method(name)
    start = f"Unknown KV cache quantization method: '{name}'. Available: {sorted(kvpack.KV_CACHE_QUANT_REGISTRY)}"
    assert str(refusal.value).startswith(start) and advice in str(refusal.value)[len(start) :]


def test_the_4_bit_floats_are_kept_apart():
    with pytest.raises(ValueError, match=r"deprecated.*'fp4_mx_block16'"):
        get_kv_cache_quant_method("FP4_E2M1")
    assert [get_kv_cache_quant_method(name).head_dim_multiple for name in ("mxfp4", "fp4_mx_block16")] == [32, 16]


def test_options_reach_the_method():
    @register_kv_cache_quant_method("Clipped")
    class Clipped(kvpack.KV_CACHE_QUANT_REGISTRY["int8"]):
        def __init__(self, clip=1):
            self.clip = clip

    assert get_kv_cache_quant_method("clipped", clip=3).clip == 3
    assert Clipped(2) == Clipped(2) != Clipped(3)
    with pytest.raises(ValueError, match="colour"):
        get_kv_cache_quant_method("clipped", colour=3)


@pytest.mark.parametrize(
    ("name", "attributes", "cause"),
    [
        *[(name, {}, "already registered") for name in ("pack4", "PACK4", "fp8", "auto", "fp4_e2m1")],
        *[(name, {}, "cannot name") for name in ("", "a/b", "a,b", "a:b", "a.json", None)],
        ("mine", {"bits": 0}, "bits"),
        ("mine", {"head_dim_multiple": 0}, "head_dim_multiple"),
        ("mine", {"statistics": True, "exact_rows": False}, "needs exact_rows"),
    ],
)
def test_a_bad_registration_changes_nothing(name, attributes, cause):
    before = dict(kvpack.KV_CACHE_QUANT_REGISTRY)
    with pytest.raises(ValueError, match=cause):
        register_kv_cache_quant_method(name)(type("Mine", (KVCacheQuantMethodBase,), attributes))
    assert before == kvpack.KV_CACHE_QUANT_REGISTRY


def test_only_a_new_method_class_can_be_registered():
    for method, cause in [(dict, "not a subclass"), (kvpack.KV_CACHE_QUANT_REGISTRY["int8"], "register a subclass")]:
        with pytest.raises(ValueError, match=cause):
            register_kv_cache_quant_method("mine")(method)


def test_a_method_without_a_codec_is_refused_before_loading():
    register_kv_cache_quant_method("mine")(type("Mine", (KVCacheQuantMethodBase,), {}))
    with pytest.raises(ValueError, match=r"does not define encode\(\)"):
        kvpack.plan(LLAMA, "cpu", "mine")


def test_the_methods_command(capsys):
    listed = {entry["name"]: entry for entry in json.loads(run_command(capsys, "methods", "--json")[1])}
    assert [name for name in listed if name != "mix4"] == list(kvpack.KV_CACHE_QUANT_REGISTRY)
    assert (listed["nvfp4"]["bits"], listed["nvfp4"]["bits_per_value"]) == (4, 4.5)
    assert listed["pack4"]["backends"] == ["cpu", "triton", "torch"]
    code, out, err = run_command(capsys, "methods")
    assert (code, err) == (0, "") and all(f"\n{name} " in out for name in listed)


PLUGINS = {
    "good": "import kvpack\nclass Good(kvpack.KV_CACHE_QUANT_REGISTRY['int8']): pass",
    "decorated": "import kvpack\nfrom kvpack.methods.builtin import Int8\n"
    "@kvpack.register_kv_cache_quant_method('decorated')\nclass Decorated(Int8): pass",
    "broken": "import kvpack\nfrom kvpack.methods.builtin import Int8\n"
    "@kvpack.register_kv_cache_quant_method('halfway')\nclass Halfway(Int8): pass\nraise RuntimeError('no\\nluck')",
}


def test_plugins_work_and_broken_ones_are_reported_and_skipped(tmp_path):
    for name, source in PLUGINS.items():
        (tmp_path / f"{name}.py").write_text(source)
    (info := tmp_path / "plugins-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 1.0\n")
    targets = "broken = broken\ngood = good:Good\nany = decorated\npack4 = builtins:dict\ngone = gone:Gone"
    (info / "entry_points.txt").write_text(f"[kvpack.methods]\n{targets}\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}

    def run(*words):
        return subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True, check=True)

    listing = run("-m", "kvpack", "methods", "--json")
    assert "pack2 good decorated" in " ".join(entry["name"] for entry in json.loads(listing.stdout))
    assert [line.split("'")[1] for line in listing.stderr.splitlines()] == ["broken", "pack4", "gone"]
    planned = run("-m", "kvpack", "plan", write_checkpoint(tmp_path), "--kv-cache-dtype", "good", "--json", "--verbose")
    assert json.loads(planned.stdout)["kv_cache_dtype"] == "good"
    assert "Registered KV cache quantization methods: ['float32'" in planned.stderr
    assert run("-c", "import good, kvpack; print(kvpack.get_kv_cache_quant_method('good').name)").stdout == "good\n"
