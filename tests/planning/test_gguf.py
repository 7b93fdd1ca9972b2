"""GGUF headers, and the plans for llama.cpp that come of them."""

import json
import random

import pytest
from support.configs import LLAMA, write_checkpoint
from support.gguf_headers import gguf_bytes, write_gguf

import kvpack
from kvpack.planning import geometry_of, is_gguf
from kvpack.planning.engines.llama_cpp import cache_types

WINDOW = {"attention.sliding_window": 512}
LATENT = {
    **{"attention.head_count_kv": 1, "attention.kv_lora_rank": 512},
    **{"attention.key_length": 576, "attention.value_length": 512, "attention.key_length_mla": 192},
}
MAMBA = {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 16, "ssm.group_count": 1}
LETTERS = {"full": "F", "sliding": "s", "chunked": "c", "shared": "=", "recurrent": "r", "none": "-"}


@pytest.fixture
def model(tmp_path):
    return lambda *args, **kwargs: write_gguf(tmp_path / "model.gguf", *args, **kwargs)


@pytest.mark.parametrize(
    ("family", "keys", "kinds"),
    [
        ("llama", WINDOW, "FFFFFF"),
        ("llama", dict.fromkeys(("attention.key_length_mla", "attention.kv_lora_rank", "num_loops"), 0), "FFFFFF"),
        ("phi3", WINDOW, "FFFFFF"),
        ("gemma2", {}, "sFsFsF"),
        ("gemma3", WINDOW, "sssssF"),
        ("gemma3", {}, "FFFFFF"),
        ("gemma3", WINDOW | {"attention.sliding_window_pattern": 3}, "ssFssF"),
        ("laguna", WINDOW, "FsssFs"),
        ("llama4", {}, "cccFcc"),
        (
            "gemma4",
            WINDOW | {"attention.sliding_window_pattern": [True, False] * 3, "attention.shared_kv_layers": 2},
            "sFsF==",
        ),
        ("qwen35", MAMBA | {"block_count": 9, "nextn_predict_layers": 1}, "rrrFrrrF"),
        ("lfm2", {"attention.head_count_kv": [0, 2] * 3, "shortconv.l_cache": 3}, "rFrFrF"),
        (
            "nemotron_h",
            MAMBA | {"attention.head_count_kv": [0, 2, 0] * 2, "feed_forward_length": [0, 0, 64] * 2},
            "rF-rF-",
        ),
        ("mamba2", MAMBA | {"attention.head_count": 0, "attention.head_count_kv": None}, "rrrrrr"),
        ("nanbeige", {"block_count": 2, "num_loops": 3}, "FFFFFF"),
    ],
)
def test_layers_are_those_that_llama_cpp_builds(model, family, keys, kinds):
    assert "".join(LETTERS[layer.kind] for layer in geometry_of(model(family, keys)).layers) == kinds


def test_head_sizes_latents_and_sinks(model):
    assert geometry_of(model()).cache_shapes[0] == (2, 64, 64)
    assert geometry_of(model("deepseek2", LATENT)).cache_shapes[0] == (1, 512, 64)
    assert geometry_of(model("deepseek2", LATENT | {"attention.key_length_mla": None})).cache_shapes[0] == (1, 576, 512)
    narrow = WINDOW | {"attention.key_length_swa": 32, "attention.value_length_swa": 32}
    layers = geometry_of(model("gpt-oss", narrow, tensors=["blk.0.attn_sinks.weight"])).layers
    assert (layers[0].shape, layers[1].shape, layers[0].sinks) == ((2, 32, 32), (2, 64, 64), True)


@pytest.mark.parametrize(
    ("asked", "name", "types", "bits"),
    [
        ("auto", "float16", ("f16", "f16"), 16),
        ("bf16", "bfloat16", ("bf16", "bf16"), 16),
        ("Q8_0", "q8_0", ("q8_0", "q8_0"), 8.5),
        ("q4_0/f16", "q4_0/float16", ("q4_0", "f16"), 10.25),
        ("fp8", "fp8_e4m3", None, 8),
    ],
)
def test_llama_cpp_s_own_types_keep_its_cache(model, asked, name, types, bits):
    plan = kvpack.plan(path := model(), kv_cache_dtype=asked, context=1000, batch=3)
    assert (plan.engine, plan.kv_cache_dtype, cache_types(plan.spec)) == ("llama.cpp", name, types)
    assert plan.backend == ("llama.cpp" if types else "cpu")
    assert plan.comparison.row(name).cache_bytes == 3072 * 6 * 2 * 128 * bits / 8
    assert plan.command == ["kvpack", "serve", str(path), "--kv-cache-dtype", name, "--context", "1000", "--batch", "3"]
    assert (plan.checkpoint.gguf_file, plan.checkpoint.max_context) == (str(path), 32768)
    path.with_name("plan.json").write_text(json.dumps(plan.to_dict()))
    assert kvpack.plan(path, kv_cache_dtype=path.with_name("plan.json")).spec == plan.spec


def test_windows_states_and_exact_rows_are_counted(model):
    def size(path, name):
        return kvpack.plan(path, kv_cache_dtype=name, context=8192, batch=2).comparison.row(name).cache_bytes

    assert size(model("gemma3", WINDOW), "float16") == (16384 + 5 * 1536) * 512
    assert size(model("qwen35", MAMBA), "float16") == 16384 * 512 + 2 * 5 * 4 * (3 * 160 + 2048)
    page, beside = 2 * (2048 + 128) + 128, 260 * 128 * 2 + 4 * (64 * 40 + 64)
    assert size(model(), "pack4") == 6 * 2 * (256 * page + 2 * beside)


@pytest.mark.parametrize(
    ("family", "keys", "name", "cause"),
    [
        ("bloom", {}, "pack4", "ALiBi"),
        ("mpt", {"attention.max_alibi_bias": 8.0}, "q8_0", "ALiBi"),
        ("llama", {"embedding_length": 640}, "q8_0", "multiple of 32"),
        ("llama", {"embedding_length": 800}, "pack4", "multiple of 16"),
        ("llama", {}, "q8_0/pack4", "pair only with each other"),
        ("deepseek2", LATENT, "q8_0/f16", "one type"),
        ("deepseek32", LATENT | {"attention.indexer.top_k": 64}, "pack4", "sparse"),
    ],
)
def test_what_cannot_run_is_refused_and_auto_still_does(model, family, keys, name, cause):
    with pytest.raises(ValueError, match=f"{cause}.*would work: .*float16"):
        kvpack.plan(model(family, keys), kv_cache_dtype=name)
    assert kvpack.plan(model(family, keys)).backend == "llama.cpp"


def test_a_gguf_and_llama_cpp_go_only_with_each_other(model):
    with pytest.raises(ValueError, match=r"--engine llama\.cpp"):
        kvpack.plan(model(), "H100", engine="vllm")
    with pytest.raises(ValueError, match="only GGUF"):
        kvpack.plan(LLAMA, engine="llama.cpp")
    with pytest.raises(ValueError, match="--devices cpu"):
        kvpack.plan(model(), "H100")


def test_names_that_stand_for_a_gguf(tmp_path):
    blob, folder = write_gguf(tmp_path / "sha256-ab"), write_checkpoint(tmp_path / "both")
    write_gguf(folder / "model.gguf")
    assert all(map(is_gguf, (blob, "absent.GGUF", "org/m:Q4_K_M", "org/m-GGUF", "hf.co/org/m/sub/m.gguf")))
    assert not any(map(is_gguf, (folder, folder / "config.json", "org/m", "s3://bucket/m", LLAMA, "a\0")))
    assert geometry_of(blob).model_type == "llama"


def test_a_split_model_is_found_by_any_part_or_its_folder(tmp_path):
    parts = [write_gguf(tmp_path / f"m-0000{n}-of-00002.gguf", general={"split.count": 2}) for n in (1, 2)]
    write_gguf(tmp_path / "mmproj-f16.gguf", "clip")
    for name in (*parts, tmp_path):
        plan = kvpack.plan(name, compare=True)
        assert (plan.checkpoint.gguf_file, plan.comparison.weights.size) == (str(parts[0]), 2 * 576)
    parts[1].rename(tmp_path / "other.gguf")
    for name, cause in ((parts[0], r"00002-of-00002\.gguf' is missing"), (tmp_path, "holds 2 GGUF models")):
        with pytest.raises(ValueError, match=cause):
            kvpack.plan(name)
    with pytest.raises(ValueError, match="one of 2 parts"):
        kvpack.plan(tmp_path / "other.gguf")


def test_a_file_that_is_cut_anywhere_or_is_something_else(tmp_path):
    whole, path = gguf_bytes(), tmp_path / "model.gguf"
    cases = {whole[:length]: "cut short" for length in (*range(0, len(whole), 7), len(whole) - 1)}
    cases |= {
        b"version https://git-lfs": "git lfs pull",
        b"<html>": "not a GGUF",
        b"GGUF\0\0\0\3" + whole[8:]: "endian",
    }
    for data, cause in (cases | {gguf_bytes("clip"): "projector"}).items():
        path.write_bytes(data)
        with pytest.raises(ValueError, match=cause):
            kvpack.plan(path)


def test_a_damaged_header_is_planned_or_refused_in_one_line(tmp_path):
    generator, whole = random.Random(0), gguf_bytes("gemma3", WINDOW | {"attention.head_count_kv": [2] * 6})
    outcomes = set()
    for _ in range(500):
        data = bytearray(whole)
        data[generator.randrange(len(whole) - 576)] = generator.choice((0, 1, 9, 255))
        (tmp_path / "model.gguf").write_bytes(data)
        try:
            outcomes.add(kvpack.plan(tmp_path / "model.gguf", log=False).engine)
        except ValueError as error:
            outcomes.add(str(error).isprintable() and "model.gguf" in str(error))
    assert outcomes == {"llama.cpp", True}
