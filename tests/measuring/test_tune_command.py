import json

import pytest
from support.measuring import refusal, report, save_with_tokenizer, small_model
from support.tiny_models import tiny_model

import kvpack
from kvpack.cli.main import main
from kvpack.integrations.transformers.reader import ModelReader
from kvpack.measuring.passages import Text

QUICK = ("--passages", "2", "--steps", "48")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "plan.json"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bits_go_to_the_layer_that_matters(folder, capsys, output, dtype):
    tuned = report(capsys, "tune", folder, "--bits", 3.625, "--dtype", dtype, "--output", output, *QUICK)
    assert tuned["uniform"]["kv_cache_dtype"] == "pack3" and tuned["kl_mean"] < 0.5 * tuned["uniform"]["kl_mean"]
    plan = kvpack.plan(folder, "cpu", output)
    assert plan.kv_cache_dtype == tuned["kv_cache_dtype"]
    assert 16 * plan.bytes_per_token / plan.bytes_per_token_16bit == tuned["page_bits_per_value"] <= 3.625
    bits = [layer.format.keys.bits + layer.format.values.bits for layer in plan.layers]
    assert bits[1] > max(bits[0], bits[2])


def test_a_plan_meets_its_budget_and_a_looser_budget_is_smaller(folder, capsys, output):
    loose, tight = (report(capsys, "tune", folder, "--max-kl", kl, "--output", output, *QUICK) for kl in (0.02, 0.001))
    assert loose["page_bits_per_value"] < tight["page_bits_per_value"] < 8
    words = ["--kv-cache-dtype", output, "--no-baselines", "--passages", 1, "--steps", 48, "--max-kl", 0.001]
    words += ["--tasks", "lookups,quotes,prose"]
    [checked] = report(capsys, "eval", folder, *words)["results"]
    assert checked["kl_mean"] == pytest.approx(tight["kl_mean"]) and checked["passed"]
    assert kvpack.enable(small_model(), output).kv_cache_dtype == tight["kv_cache_dtype"]
    with pytest.raises(ValueError, match=r"plan\.json' was made for another model"):
        kvpack.enable(small_model(num_key_value_heads=1), output)


def test_a_budget_that_cannot_be_met_leaves_the_old_plan(folder, capsys, output):
    output.write_text(old := '{"format_version": 1, "kv_cache_dtype": "pack4", "cache_shapes": []}')
    assert "cannot be met" in refusal(capsys, "tune", folder, "--max-kl", "1e-12", "--output", output, *QUICK)
    assert output.read_text() == old


def test_searching_and_confirming_see_different_text(folder, capsys, output, tmp_path, monkeypatch):
    prompts, record = [], ModelReader._record
    monkeypatch.setattr(ModelReader, "_record", lambda self, ids, seen: prompts.append(ids) or record(self, ids, seen))
    (tmp_path / "text").write_text(Text.held_out().sections[0][:800])
    assert main(["tune", folder, "--max-kl", "1", "--output", str(output), "--text", str(tmp_path / "text")]) == 0
    assert len(prompts) == 3 and all(prompt[:4] != prompts[0][:4] for prompt in prompts[1:])
    assert "Searched on 1 and confirmed on 1 other" in capsys.readouterr().out
    assert json.loads(output.read_text())["kv_cache_dtype"] == "pack2"


def test_a_users_method_is_a_candidate(folder, capsys, output, user_method):
    candidates = ["--kv-cache-dtype", "pack2", "--kv-cache-dtype", user_method]
    tuned = report(capsys, "tune", folder, "--bits", 4.5, *candidates, "--output", output, *QUICK)
    assert kvpack.plan(folder, "cpu", output).layers[1].format.values.name == user_method
    assert tuned["page_bits_per_value"] <= 4.5


def test_a_recurrent_hybrid_is_tuned_with_a_notice(capsys, output, tmp_path):
    folder = save_with_tokenizer(tiny_model("qwen3_next", vocab_size=256), tmp_path / "model")
    words = ["--bits", "4.2", "--output", str(output), "--context", "256", "--passages", "2", "--steps", "8"]
    words += ["--tasks", "prose"]
    assert main(["tune", folder, *words]) == 0
    assert "by forward passes" in capsys.readouterr().err
    plan = kvpack.plan(folder, "cpu", output)
    assert 16 * plan.bytes_per_token / plan.bytes_per_token_16bit <= 4.2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--bits", 2], "the smallest mix takes 2.625 bits"),
        (["--max-kl", "nan"], "above 0"),
        (["--max-kl", 0], "above 0"),
        (["--max-kl", 1, "--bits", 4], "not allowed"),
        ([], "required"),
        (["--bits", 4, "--passages", 1], "at least 2"),
        (["--bits", 4, "--kv-cache-dtype", "pack7"], "pack7"),
        (["--bits", 4, "--kv-cache-dtype", "mix4"], "pass --bits"),
        (["--bits", 4, "--tasks", "sums"], "lookups,quotes,prose"),
    ],
)
def test_refusals_come_before_the_weights(folder, capsys, output, no_weights, words, cause):
    assert cause in refusal(capsys, "tune", folder, "--output", output, *words)
    assert not output.exists()
