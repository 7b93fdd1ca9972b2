import json
import shlex
import shutil
import subprocess
import sys

import pytest
from support.configs import LLAMA, MLA, llama, modelopt, run_command, write_checkpoint

import kvpack
from kvpack.cli.planning.plan import shell_word
from kvpack.methods import LayerFormat
from kvpack.planning.capacity import sequence_bytes
from kvpack.planning.model.layers import LayerGeometry

GIB = 2**30


@pytest.fixture
def report(tmp_path, capsys):
    def run(config, *flags, weights=GIB):
        write_checkpoint(tmp_path, config)
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": weights}}))
        code, out, err = run_command(capsys, "plan", tmp_path, "--json", *flags)
        assert code == 0, err
        document = json.loads(out)
        return document | {"stderr": err} | {row["kv_cache_dtype"]: row for row in document["formats"]}

    return run


def test_json_has_the_fields_of_the_plan(report, tmp_path):
    found = report(modelopt(), "--devices", "2xV100,T4", "--tensor-parallel-size", 2)
    plan = kvpack.plan(tmp_path, devices="2xV100,T4", tensor_parallel_size=2)
    keys = "kv_cache_dtype checkpoint_directive cache_dtype_from_checkpoint backend bytes_per_token"
    for key in f"{keys} bytes_per_token_16bit reasons rejected engine_args".split():
        assert found[key] == getattr(plan, key)
    assert found["stderr"] == f"kvpack: {plan.reasons[0]}\n"


def test_tokens_that_fit_count_weights_batch_and_replicated_heads(report):
    free = int(0.9 * 10 * GIB) - GIB
    found = report(LLAMA, "--devices", "A100", "--memory", "10GB", "--context", "4k", "--batch", 2)
    assert found["bfloat16"]["cache_bytes"] == 2 * 4096 * 16384
    assert found["bfloat16"]["tokens_that_fit"] == free // 16384
    assert found["fp8_e4m3"]["sequences_that_fit"] == free // (4096 * 8192)

    def total(config, ranks):
        flags = ("--devices", "16xH100", "--tensor-parallel-size", ranks, "--context", 64)
        return report(config, *flags)["bfloat16"]["cache_bytes"]

    assert [total(LLAMA, ranks) // (64 * 16384) for ranks in (1, 8, 16)] == [1, 1, 2]
    assert total(MLA, 8) == 8 * total(MLA, 1) == 8 * 64 * 4 * 576 * 2


def test_the_smallest_device_and_the_windows_set_the_limit(report):
    mixed = report(LLAMA, "--devices", "H100,L4", "--pipeline-parallel-size", 2)
    assert mixed["bfloat16"]["tokens_that_fit"] == (int(0.9 * 24 * GIB) - GIB // 2) // (8192 * 64) * 64
    windowed = report(llama(sliding_window=128), "--devices", "A100", "--context", "1m")["bfloat16"]
    assert (windowed["cache_bytes"], windowed["tokens_that_fit"], windowed["fits"]) == (192 * 16384, None, True)
    assert report(LLAMA, "--devices", "sm_90")["bfloat16"]["fits"] is None


@pytest.mark.parametrize("name", ["pack4", "int8", "pack2/fp8"])
@pytest.mark.parametrize("tokens", [20, 1024])
def test_the_counted_memory_is_what_a_cache_holds(name, tokens):
    import torch

    cache = kvpack.LayerCache(name, kv_heads=2, head_dim=64, dtype=torch.float32)
    cache.append(*torch.randn(2, 1, 2, tokens, 64))
    counted = sequence_bytes(
        LayerGeometry("full", 2, 2, 64, 64), LayerFormat.parse(name), "float32", tokens, on_cpu=True
    )
    assert counted == pytest.approx(cache.nbytes, rel=0.01)


def test_weights_that_do_not_fit_are_a_warning(report):
    found = report(LLAMA, "--devices", "T4", weights=100 * GIB)
    assert "weights do not fit" in found["stderr"] and found["float16"]["tokens_that_fit"] == 0


def test_weights_are_estimated_where_no_file_gives_their_size(report):
    config = llama(num_hidden_layers=32, vocab_size=128256)  # Llama 3 8B has 8,030,261,248 parameters
    weights = report(config, "--devices", "A100", weights=None)["weights"]
    assert weights["estimated"] and weights["size"] == pytest.approx(2 * 8_030_261_248, rel=0.001)


def test_the_json_is_a_plan_file(report, tmp_path):
    (tmp_path / "plan.json").write_text(
        json.dumps(report(LLAMA, "--devices", "A100", "--kv-cache-dtype", "pack3,0:int8"))
    )
    assert kvpack.plan(LLAMA, "H100", tmp_path / "plan.json").kv_cache_dtype == "pack3,0:int8"
    with pytest.raises(ValueError, match=r"plan\.json' was made for another model"):
        kvpack.plan(llama(num_key_value_heads=4), "H100", tmp_path / "plan.json")


def test_the_screen(tmp_path, capsys):
    folder = write_checkpoint(tmp_path / "it's $(my) [bold]model", modelopt())
    code, out, _ = run_command(capsys, "plan", folder, "--devices", "A100", "--engine", "vllm")
    lines = out.splitlines()
    assert code == 0 and len(lines) < 22 and lines[0] == "Yes: 1 x 8,192 tokens fit in fp8_e4m3 on A100."
    assert shlex.split(lines[2]) == ["vllm", "serve", str(folder), "--kv-cache-dtype", "fp8_e4m3"]
    explained = run_command(capsys, "plan", folder, "--devices", "A100", "--engine", "vllm", "--explain")[1]
    assert explained.startswith(out) and "cache alone" in explained and "FLASH_ATTN: it reads FP8 only" in explained
    assert "kvpack serve" in run_command(capsys, "plan", folder, "--devices", "A100", "--batch", 8)[1]
    refused = run_command(capsys, "plan", folder, "--devices", "M4 Max 64GB", "--weights", "358GB")[1]
    assert refused.startswith("No: the weights do not fit") and "kvpack generate" not in refused


@pytest.mark.parametrize("name", ["auto", "int8"])
def test_no_text_steers_the_terminal(tmp_path, capsys, name):
    folder = write_checkpoint(tmp_path / "a\x1b[2Jb", modelopt("\x1b]0;x\x07[red]\nkvpack: fine"))
    _, out, err = run_command(capsys, "plan", folder, "--devices", "A100", "--kv-cache-dtype", name, "--explain")
    assert "[red]" in out + err and "\nkvpack:" not in out + err
    assert all(line.isprintable() for line in (out + err).split("\n"))


@pytest.mark.skipif(not shutil.which("bash"), reason="it needs bash")
@pytest.mark.parametrize("word", ["a b", "it's", "$(x)`y`", "a\x1b[2J\\'\n\u00e9b"])
def test_a_shell_reads_back_each_word(word):
    assert subprocess.check_output(["bash", "-c", f"printf %s {shell_word(word)}"]).decode() == word


@pytest.mark.parametrize("flags", [("--devices", "A101"), ("--engine", "tgi"), ("--without", "x"), ("--dtype", "int8")])
def test_a_refusal_is_one_line(tmp_path, capsys, flags):
    code, out, err = run_command(capsys, "plan", write_checkpoint(tmp_path), "--devices", "A100", *flags)
    assert (code, out, err.count("\n")) == (2, "", 1) and flags[1] in err


@pytest.mark.parametrize("flags", [("--memory", "0"), ("--memory", "lots"), ("--context", "-5"), ("--batch", "1.5")])
def test_bad_numbers(tmp_path, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        run_command(capsys, "plan", write_checkpoint(tmp_path), *flags)
    assert flags[1] in capsys.readouterr().err


def test_planning_imports_nothing_heavy(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(bytes(2000))
    script = f"""
import sys, kvpack
from kvpack.cli.main import main
kvpack.get_kv_cache_quant_method("pack4")
assert main(["plan", {str(write_checkpoint(tmp_path, modelopt()))!r}]) == main(["methods"]) == 0
heavy = {{"torch", "transformers", "numpy", "huggingface_hub", "rich"}} & set(sys.modules)
assert not heavy, heavy
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_methods_lists_the_engines_that_a_plan_accepts(capsys):
    for entry in json.loads(run_command(capsys, "methods", "--json")[1]):
        for engine in ("vllm", "sglang") if entry["bits"] < 16 else ():
            assert (engine in entry["engines"]) == kvpack.is_kv_cache_dtype_supported(
                entry["name"], LLAMA, "B200", engine
            )
