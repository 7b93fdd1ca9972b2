import json
import sys
import unicodedata

import pytest
import torch
from support.measuring import refusal, report, save_with_tokenizer, small_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpack
from kvpack.cli.main import main
from kvpack.measuring.passages import Text

QUICK = ("--passages", "1", "--steps", "32", "--tasks", "lookups,quotes,prose")
TEXT = "Crème brûlée, naïve café.\n" + Text.held_out().sections[2][:600]


def formats(*names):
    return [word for name in names for word in ("--kv-cache-dtype", name)]


def test_formats_stand_beside_the_baselines(folder, capsys):
    found = report(capsys, "eval", folder, *formats("auto", "FP8", "pack8", "pack2", "fp8_e4m3"), *QUICK)
    results = {result["kv_cache_dtype"]: result for result in found["results"]}
    assert list(results) == ["float32", "fp8_e4m3", "pack8", "pack2", "q8_0", "q4_0"]
    kl = {name: result["kl_mean"] for name, result in results.items()}
    assert kl["float32"] < 1e-9 < kl["pack8"] < kl["fp8_e4m3"] < kl["pack2"] and kl["q8_0"] < kl["q4_0"] / 50
    assert [results[name]["backend"] for name in ("pack2", "q4_0")] == ["cpu", "simulated"]
    pack2 = results["pack2"]
    assert pack2["page_bits_per_value"] == 2.625 < pack2["bits_per_value"]
    for name in ("kl_mean", "kl_p99", "top_token_agreement", "perplexity", "recall", "tokens_per_second"):
        low, high = pack2[f"{name}_interval"]
        assert low <= pack2[name] <= high
    assert (found["context"], found["steps"], found["passages"]) == (400, 32, 1)


def test_the_error_is_shown_in_the_layer_that_has_it(folder, capsys):
    [result] = report(capsys, "eval", folder, *formats("float32,1:pack2"), "--no-baselines", *QUICK)["results"]
    errors = result["layer_errors"]
    assert max(errors["0"], errors["2"]) < 1e-4 < 0.1 < errors["1"]


def test_the_table_and_the_plot(folder, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    assert main(["eval", folder, *formats("pack4", "q4_0"), *QUICK, "--plot", str(tmp_path / "kl.png")]) == 0
    table = capsys.readouterr().out
    assert all(
        word in table for word in ("pack4", "q4_0 (llama.cpp)", "mean KL", "recall", "at 400 tokens", "by depth")
    )
    assert table.startswith("Verdict") and "against q8_0" in table.partition("\n\n")[0]
    assert (tmp_path / "kl.png").read_bytes().startswith(b"\x89PNG")


def test_every_task_is_judged_and_a_budget_sets_the_exit_code(folder, capsys):
    words = ["eval", folder, *formats("pack8", "pack2", "FP8 + exact"), "--no-baselines", *QUICK, "--max-kl", "1e-3"]
    assert main([*words, "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert [result["passed"] for result in found["results"]] == [True, False, True] and found["passed"] is False
    pack2 = found["results"][1]
    assert list(pack2["tasks"]) == ["lookups", "quotes", "prose"] and "FAILS" in pack2["verdict"]
    assert all(0 < task["kl_typical"] < task["kl_mean"] for task in pack2["tasks"].values())
    assert pack2["worst_tokens"][0]["kl"] > max(task["kl_mean"] for task in pack2["tasks"].values())
    assert len(found["warnings"]) == 2 and all("too small" in warning for warning in found["warnings"])
    assert report(capsys, *words[:-1], 1, "--tasks", "quotes")["passed"] is True


@torch.no_grad()
def written(folder, ids, count, name):
    """What a user's own greedy decoding gives."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    kvpack.enable(model, name)
    cache, tokens = model(torch.tensor([ids[0]])).cache, list(ids[1])
    for token in tokens[:-1]:
        model(torch.tensor([[token]]), cache=cache)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens[-1:]]), cache=cache).logits.argmax()))
    return tokens[-count:]


def test_a_lost_question_is_shown_with_both_answers(folder, capsys, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(TEXT[:300]), tokenizer.encode("\n\nQuestion: Which sweet?\nAnswer:")
    exact, coarse = (written(folder, ids, 12, name) for name in ("float32", "pack2"))
    first = next(index for index in range(12) if exact[index] != coarse[index])
    exact, coarse = (tokenizer.decode(tokens).strip() for tokens in (exact, coarse))
    (tmp_path / "doc.txt").write_text(TEXT[:300])
    (tmp_path / "q.json").write_text(json.dumps({"question": "Which sweet?", "answers": ["brûlée", exact]}))
    words = ["--questions", tmp_path / "q.json", "--text", tmp_path / "doc.txt", "--no-baselines", "--steps", 12]
    pack8, pack2 = report(capsys, "eval", folder, *formats("pack8", "pack2"), *words)["results"]
    [lost] = pack2["lost_questions"]
    assert (lost["exact_answer"], lost["answer"], pack8["lost_questions"]) == (exact, coarse, [])
    assert [each["tasks"]["questions"]["first_differences"] for each in (pack8, pack2)] == [[None], [first]]
    assert main(["eval", folder, *formats("pack2"), *map(str, words)]) == 0
    assert "pack2 lost: 'Which sweet?'" in capsys.readouterr().out


def test_many_questions_give_the_same_figures_in_batches(folder, capsys, tmp_path, monkeypatch):
    (tmp_path / "doc.txt").write_text(TEXT[:300])
    (tmp_path / "q.csv").write_text("Question;Answer\nWhich sweet?;brûlée\nHow many?;7\nWho?;nobody")
    words = ["--questions", tmp_path / "q.csv", "--text", tmp_path / "doc.txt", "--no-baselines", "--steps", 4]
    [whole] = report(capsys, "eval", folder, *formats("pack2"), *words)["results"]
    monkeypatch.setattr("kvpack.measuring.evaluation.compare.WRITINGS_AT_ONCE", 2)
    [batched] = report(capsys, "eval", folder, *formats("pack2"), *words)["results"]
    assert whole["tasks"] == batched["tasks"] and whole["tasks"]["questions"]["answers"] == 3


def test_generation_and_shorter_contexts(capsys, tmp_path):
    folder = save_with_tokenizer(small_model(max_position_embeddings=800), tmp_path)
    words = ["eval", folder, *formats("pack2", "q8_0"), "--no-baselines", *QUICK[:2], "--steps", "64"]
    found = report(capsys, *words)
    pack2, q8_0 = (result["tasks"]["generation"] for result in found["results"])
    assert pack2["tokens"] == 63 and pack2["answers"] and pack2["kl_mean"] > 100 * q8_0["kl_mean"] > 0
    assert found["exact"]["tasks"]["generation"]["first_differences"] == [None]
    assert list(found["results"][0]["lookups_by_context"]) == ["400"]
    assert main([*words, "--tasks", "lengths,generation"]) == 0
    assert "by context length" in (out := capsys.readouterr().out) and "Generation: 63 tokens" in out


def test_a_run_that_quantizes_nothing_never_passes(folder, capsys, tmp_path):
    words = ["eval", folder, *formats("auto", "pack2", "fp8"), "--no-baselines", "--max-kl", "9", "--json"]
    assert main([*words, "--context", "120", "--steps", "16", "--passages", "1", "--tasks", "prose"]) == 1
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["passed"] for result in results] == [False, False, True]
    assert "nothing was quantized" in results[1]["verdict"]


def test_a_users_method(folder, capsys, user_method):
    [result] = report(capsys, "eval", folder, *formats(user_method), "--no-baselines", *QUICK)["results"]
    assert (result["backend"], result["page_bits_per_value"]) == ("torch", 8) and 0 < result["kl_mean"] < 0.01


def test_heads_that_ggml_blocks_do_not_divide(capsys, tmp_path):
    folder = save_with_tokenizer(small_model(head_dim=48), tmp_path)
    assert len(report(capsys, "eval", folder, *formats("pack4"), *QUICK)["results"]) == 1


def test_a_half_precision_model(folder, capsys):
    found = report(capsys, "eval", folder, *formats("pack8", "pack2"), "--dtype", "bf16", *QUICK)
    assert (found["dtype"], found["exact"]["bits_per_value"]) == ("bfloat16", 16)
    assert found["results"][0]["kl_mean"] < found["results"][1]["kl_mean"] / 10


def test_another_models_tokenizer_is_refused(capsys, tmp_path, no_weights):
    assert "the model has 64" in refusal(capsys, "eval", save_with_tokenizer(small_model(vocab_size=64), tmp_path))


def test_encodings_and_line_endings_give_the_same_figures(folder, capsys, tmp_path):
    def kl(text, encoding):
        (tmp_path / "text").write_bytes(text.encode(encoding))
        words = [*formats("pack3"), "--no-baselines", "--text", tmp_path / "text", *QUICK]
        [result] = report(capsys, "eval", folder, *words)["results"]
        return result["kl_mean"], *result["kl_mean_interval"]

    forms = [(TEXT, "utf-8"), (TEXT.replace("\n", "\r\n"), "utf-16"), (TEXT.replace("\n", "\r"), "utf-32")]
    assert len({kl(*form) for form in [*forms, (unicodedata.normalize("NFD", TEXT), "utf-8-sig")]}) == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (formats("pack7"), "Unknown KV cache quantization method: 'pack7'"),
        (formats("pack4+4+3"), "layer 0 has 2"),
        (["--questions", "short.txt"], "holds no questions"),
        (["--max-kl", -1], "above 0"),
        (formats("pack4,9:int8"), "names layer 9"),
        (["--text", "short.txt"], "has 5 tokens, and at least 384 are needed"),
        (["--text", "empty.txt"], "has 0 tokens"),
        (["--text", "missing.txt"], "missing.txt"),
        (["--context", 401], "limit of 400"),
        (["--context", 1], "nothing to measure"),
        (["--steps", 390], "Cannot take 390 decode steps"),
        (["--plot", "kl.doc"], ".png"),
        (["--plot", "nowhere/kl.png"], "does not exist"),
        (["--calibration", "short.txt"], "short.txt' is not valid JSON"),
    ],
)
def test_refusals_come_before_the_weights(folder, capsys, tmp_path, monkeypatch, no_weights, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("Hello")
    (tmp_path / "empty.txt").touch()
    assert cause in refusal(capsys, "eval", folder, *words)


def test_a_plot_without_matplotlib_gives_the_install_hint(folder, capsys, monkeypatch, no_weights):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "kvpack[plot]" in refusal(capsys, "eval", folder, "--plot", "kl.png")
