"""`kvpack generate`, on tiny models with a tokenizer of single letters."""

import io
import json
import logging
import shutil
import signal
import sys
import warnings
from datetime import datetime
from types import SimpleNamespace

import pytest
import torch
from support.generation import CHAT_TEMPLATE, generate, letter_tokenizer
from support.tiny_models import tiny_config, tiny_model
from transformers import AutoModelForImageTextToText

from kvpack import PackedCache
from kvpack.cache.file import read_cache_file, write_cache_file
from kvpack.cli.console import terminal
from kvpack.cli.generating import prompt_limits
from kvpack.cli.main import main
from kvpack.inference import loading, session, tokenizing
from kvpack.weights.fingerprint import summed_fingerprint, weights_fingerprint

DOCUMENT = "".join(f"Line {number} of a long document.\n" for number in range(12))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = {}

    def make(family="llama", seed=0, chat=True):
        if (key := (family, seed, chat)) not in made:
            made[key] = tmp_path_factory.mktemp(family)
            tiny_model(family, seed=seed).save_pretrained(made[key])
            (letter_tokenizer() if chat else letter_tokenizer(None)).save_pretrained(made[key])
        return made[key]

    return make


@pytest.fixture
def document(tmp_path):
    (tmp_path / "document.txt").write_text(DOCUMENT)
    return tmp_path / "document.txt"


@pytest.fixture
def run(capsys, monkeypatch):
    def command(model, *words, stdin="", code=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        capsys.readouterr()
        try:
            status = main(["generate", str(model), "--max-new-tokens", "6", "--device", "cpu", *map(str, words)])
        except SystemExit as refusal:
            status = refusal.code
        output = capsys.readouterr()
        assert status == code, output.err
        return output

    return command


@pytest.fixture
def report(run):
    return lambda *words, **options: json.loads(run(*words, "--json", **options).out)


def stock_answer(text, family="llama"):
    ids = torch.tensor([list(text.encode())])
    return generate(tiny_model(family), ids, 6).sequences[0, len(text) :].tolist()


def test_the_file_comes_before_the_question_inside_the_chat_template(folder, document, report):
    result = report(
        folder(), "--prompt-file", document, "--prompt", "Why?", "--system", "Be brief.", "--chunk-tokens", 50
    )
    text = f"[system]Be brief.\n[user]{DOCUMENT}\nWhy?\n[assistant]"
    assert (result["prompt_tokens"], result["token_ids"]) == (len(text), stock_answer(text))


def test_plain_text_without_a_template(folder, report):
    for words in ([folder(), "--no-chat-template"], [folder(chat=False)]):
        assert report(*words, "--prompt", "A")["token_ids"] == stock_answer("A")


def test_the_answer_goes_to_stdout_and_the_summary_to_stderr(folder, document, run, report):
    words = (folder(), "--kv-cache-dtype", " Pack4", "--prompt-file", document)
    output, result = run(*words), report(*words)
    assert output.out == result["text"] + "\n"
    assert all(part in output.err for part in ("pack4", f"{result['backend']} backend", "at 16 bits", "tokens/s"))
    assert result["cache_bytes_16bit"] == result["cache_tokens"] * 4 * 2 * 2 * 16 * 2


def test_model_output_cannot_steer_the_terminal(capsys):
    terminal.Printer(letter_tokenizer()).on_finalized_text("\x1b[2Jgone")
    assert capsys.readouterr().out == "\\x1b[2Jgone"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_any_encoding_and_stdin_give_the_same_answer(folder, document, report, encoding):
    document.write_bytes(DOCUMENT.replace("\n", "\r\n").encode(encoding))
    from_stdin = report(folder(), "--prompt-file", "-", stdin=DOCUMENT)
    assert report(folder(), "--prompt-file", document)["token_ids"] == from_stdin["token_ids"]


def test_sampling(folder, report):
    def tokens(*words):
        return report(folder(), "--prompt", "Hi", *words)["token_ids"]

    greedy, hot = tokens(), ("--temperature", 3)
    assert tokens(*hot, "--seed", 1) == tokens(*hot, "--seed", 1) != tokens(*hot, "--seed", 2) != greedy
    assert tokens("--temperature", 0) == tokens(*hot, "--top-k", 1) == tokens(*hot, "--top-p", 1e-6) == greedy
    assert tokens("--repetition-penalty", 0.01) != greedy


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "prompt is empty"),
        (["--prompt", ""], "prompt is empty"),
        (["--prompt", "\udcff"], "not valid UTF-8"),
        (["--prompt-file", "missing.txt"], "missing.txt"),
        (["--prompt-file", "-"], "is empty"),
        (["--prompt-file", "-", "--interactive"], "must name a file"),
        (["--prompt", "a", "--kv-cache-dtype", "pack7"], "Unknown KV cache quantization method: 'pack7'"),
        (["--prompt", "a", "--kv-cache-dtype", "pack4,9:int8"], "layer 9"),
        (["--prompt", "a", "--dtype", "int8"], "float32"),
        (["--prompt", "a", "--device", "abacus"], "abacus"),
        (["--prompt", "a", "--threads", "1000000"], "at most"),
        (["--prompt", "a", "--temperature", "nan"], "expected a number"),
        (["--prompt", "a" * 50, "--context", "40"], "--context allows 40"),
        (["--prompt", "a", "-tp", "64"], "needs 64 GPUs"),
        (["--prompt", "a", "--top-p", "2"], "at most 1"),
        (["--prompt", "a", "--max-new-tokens", "0"], "at least 1"),
        (["--prompt", "a", "--system", "b", "--no-chat-template"], "needs a chat template"),
        (["--prompt", "a", "--calibration", "missing.json"], "missing.json"),
        (["--prompt", "a", "--prompt-cache", "missing/cache"], "does not exist"),
        (["--prompt", "a", "--prompt-cache", __file__], "not a kvpack cache"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(folder, run, monkeypatch, words, message):
    monkeypatch.setattr(loading, "load_weights", lambda *args: pytest.fail("the weights were loaded"))
    output = run(folder(), *words, code=2)
    assert message in output.err
    assert not output.out


def test_models_that_cannot_be_loaded(run, tmp_path):
    assert "not found" in run(tmp_path / "nowhere", "--prompt", "a", code=2).err
    tiny_config("llama").save_pretrained(tmp_path)
    assert "tokenizer" in run(tmp_path, "--prompt", "a", code=2).err
    letter_tokenizer().save_pretrained(tmp_path)
    assert "Cannot load the weights" in run(tmp_path, "--prompt", "a", code=2).err


def test_a_checkpoints_code_is_never_run(run, tmp_path):
    config = tiny_config("llama").to_dict() | {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "never runs a checkpoint's code" in run(tmp_path, "--prompt", "a", stdin="y\n", code=2).err
    assert not (tmp_path / "ran").exists()


def test_running_out_of_memory_is_one_line(folder, run, monkeypatch):
    monkeypatch.setattr(session, "read_prompt", lambda *args, **options: torch.empty(2**58))
    assert "Out of memory" in run(folder(), "--prompt", "Hi", code=2).err


def test_the_end_of_a_table_of_positions(folder, run, report):
    model = folder("gpt2", chat=False)
    assert "takes 1,024" in run(model, "--prompt", "a" * 1024, code=2).err
    assert report(model, "--prompt", "a" * 1022)["new_tokens"] == 2


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_next"])
def test_a_saved_prompt_serves_other_questions(folder, document, report, tmp_path, family):
    words = (folder(family), "--prompt-file", document, "--prompt-cache", tmp_path / "cache", "--prompt")
    assert report(*words, "What is " + "very " * 60 + "long?")["reused_tokens"] == 0
    second = report(*words, "Who?")
    assert len(DOCUMENT) <= second["reused_tokens"] <= len(f"[user]{DOCUMENT}\nWh")
    assert second["token_ids"] == stock_answer(f"[user]{DOCUMENT}\nWho?\n[assistant]", family)


def test_the_same_prompt_is_not_read_again(folder, document, report, tmp_path):
    words = (folder(), "--kv-cache-dtype", "pack2", "--prompt-file", document, "--prompt-cache", tmp_path / "cache")
    first, written = report(*words), (tmp_path / "cache").stat().st_ino
    second = report(*words)
    assert (second["reused_tokens"], second["token_ids"]) == (first["prompt_tokens"] - 1, first["token_ids"])
    assert (tmp_path / "cache").stat().st_ino == written
    assert PackedCache.load(tmp_path / "cache", tiny_config("llama")).get_seq_length() == second["reused_tokens"]


def test_a_saved_document_is_kept_and_lends_its_format(folder, document, run, report, tmp_path):
    words = (folder(), "--prompt-cache", tmp_path / "cache")
    run(*words, "--prompt-file", document, "--kv-cache-dtype", "pack3,1:int8", "--dtype", "bf16", "--prompt", "What?")
    before = (tmp_path / "cache").read_bytes()
    for more in ((), ("--kv-cache-dtype", "fit")):
        later = report(*words, "--prompt-file", document, "--prompt", "Who?", *more)
        assert (later["kv_cache_dtype"], later["dtype"]) == ("pack3,1:int8", "bfloat16")
    assert "Pass its --prompt-file again" in run(*words, "--prompt", "Who?").err
    assert (tmp_path / "cache").read_bytes() == before


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_document_that_grows_is_read_from_where_it_ended(folder, document, report, tmp_path, family):
    words = (folder(family), "--prompt-file", document, "--prompt-cache", tmp_path / "cache", "--prompt", "Who?")
    report(*words)
    document.write_text(DOCUMENT * 2)
    assert len(DOCUMENT) <= report(*words)["reused_tokens"] < len(DOCUMENT) + 9
    assert report(*words)["reused_tokens"] >= 2 * len(DOCUMENT)


def test_interactive_reads_and_saves_the_document_before_any_question(folder, document, run, report, tmp_path):
    words = (folder(), "--prompt-file", document, "--prompt-cache", tmp_path / "cache")
    assert not run(*words, "--interactive").out
    assert report(*words, "--prompt", "Who?")["reused_tokens"] >= len(DOCUMENT)


def test_the_summary_tells_an_answer_that_was_cut_off(folder, run, report, tmp_path):
    assert "cut off by --max-new-tokens" in run(folder(), "--prompt", "Hi").err
    model = tiny_model("llama")
    model.generation_config.eos_token_id = report(folder(), "--prompt", "Hi")["token_ids"][-1]
    model.save_pretrained(tmp_path)
    letter_tokenizer().save_pretrained(tmp_path)
    assert report(tmp_path, "--prompt", "Hi")["finish_reason"] == "stop"


def test_a_file_from_other_weights_or_settings_is_refused_and_kept(folder, run, tmp_path):
    words = ("--prompt", "Hello", "--prompt-cache", tmp_path / "cache")
    run(folder(), *words)
    before, tuned = (tmp_path / "cache").read_bytes(), tiny_model("llama")
    with torch.no_grad():
        tuned.model.layers[2].mlp.up_proj.weight[17, 5] += 1e-4
    tuned.save_pretrained(tmp_path / "tuned")
    letter_tokenizer().save_pretrained(tmp_path / "tuned")
    for model, more, message in (
        (tmp_path / "tuned", (), "another model"),
        (folder("gemma2"), (), "another model"),
        (folder(), ("--kv-cache-dtype", "pack4"), "saved with --kv-cache-dtype float32"),
        (folder(), ("--dtype", "bf16"), "saved with --dtype float32"),
    ):
        assert message in run(model, *words, *more, code=2).err
    assert (tmp_path / "cache").read_bytes() == before


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_interactive_keeps_the_cache_between_turns(folder, document, run, family):
    output = run(folder(family), "--interactive", "--json", "--prompt-file", document, stdin="One?\n\nTwo?\n")
    first, second = map(json.loads, output.out.splitlines())
    earlier = f"[user]{DOCUMENT}\nOne?\n[assistant]" + "".join(map(chr, first["token_ids"]))
    assert second["reused_tokens"] == first["cache_tokens"]
    assert second["token_ids"] == stock_answer(f"{earlier}\n[user]Two?\n[assistant]", family)


@pytest.mark.parametrize(("owner", "name"), [(terminal.Printer, "put"), (session.Session, "read")])
def test_ctrl_c_ends_an_answer_and_a_second_one_the_conversation(folder, run, monkeypatch, owner, name):
    real, presses = getattr(owner, name), [signal.SIGINT]

    def interrupted(*args):
        while presses:
            signal.raise_signal(presses.pop())
        return real(*args)

    monkeypatch.setattr(owner, name, interrupted)
    summaries = run(folder(), "--interactive", stdin="One?\nTwo?\n").err
    assert [line.split()[1] for line in summaries.splitlines() if line.startswith("answer")] == ["1", "6"]
    presses += [signal.SIGINT] * 2
    run(folder(), "--interactive", stdin="One?\nTwo?\n", code=130)


def test_chat_commands(folder, document, run):
    turns = "One?\n/undo\nTwo?\nThree?\n/clear\n/help\n/save me\n/undo 2\n//usr\n/exit\nNever?\n"
    output = run(folder(), "--interactive", "--json", "--prompt-file", document, stdin=turns)
    _, second, _, last = map(json.loads, output.out.splitlines())
    for answer, question in ((second, "Two?"), (last, "/usr")):
        assert answer["token_ids"] == stock_answer(f"[user]{DOCUMENT}\n{question}\n[assistant]")
        assert answer["reused_tokens"] >= len(DOCUMENT)
    assert all(command in output.err for command in ("/help", "/undo", "/clear", "/exit", "no command '/save me'"))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_huge_prompt_is_refused_without_tokenizing_it_whole(folder, run, document, monkeypatch, family):
    sizes, tokenizer = [], type(letter_tokenizer())
    real = tokenizer.__call__
    monkeypatch.setattr(
        tokenizer, "__call__", lambda self, text, **more: sizes.append(len(text)) or real(self, text, **more)
    )
    document.write_text(DOCUMENT * 10_000)
    assert "has at least" in run(folder(family), "--prompt-file", document, code=2).err
    assert 0 < sum(sizes) <= tokenizing.SLICE_CHARACTERS


def test_a_prompt_whose_cache_outgrows_the_memory_is_refused(folder, run, document, monkeypatch):
    monkeypatch.setattr(prompt_limits.PromptLimits, "_memory", lambda self: 100_000)
    assert "of memory in all" in run(folder(), "--prompt-file", document, code=2).err
    run(folder(), "--prompt-file", document, "--kv-cache-dtype", "pack4")


def test_fit_names_the_format_that_ran(folder, report):
    assert report(folder(), "--prompt", "Hi", "--kv-cache-dtype", "fit")["kv_cache_dtype"] == "float32"


def test_a_checkpoint_with_a_vision_tower_answers_text(report, tmp_path):
    model = tiny_model("mistral3", AutoModelForImageTextToText)
    model.save_pretrained(tmp_path)
    letter_tokenizer(None).save_pretrained(tmp_path)
    expected = generate(model, torch.tensor([list(b"Hello")]), 6).sequences[0, 5:].tolist()
    for reused in (0, 4):
        result = report(tmp_path, "--prompt", "Hello", "--prompt-cache", tmp_path / "cache")
        assert (result["token_ids"], result["reused_tokens"]) == (expected, reused)


def test_models_that_do_not_continue_text(run, tmp_path):
    tiny_config("t5").save_pretrained(tmp_path)
    assert "does not continue text" in run(tmp_path, "--prompt", "a", code=2).err
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    assert "`kvpack serve /" in " ".join(run(tmp_path / "model.gguf", "--prompt", "a", code=2).err.split())
    with pytest.raises(ValueError, match="in GGUF"):
        loading.open_model(str(tmp_path / "model.gguf"))


def test_other_libraries_cannot_steer_the_terminal(folder, run, monkeypatch, caplog):
    real, said = loading.load_weights, []

    def noisy(*args):
        logging.getLogger("other").warning("rope_type %s", "\x1b[31mred\x1b[2J")
        said.append(warnings.formatwarning("\x1b]0;title", UserWarning, "file", 1))
        return real(*args)

    monkeypatch.setattr(loading, "load_weights", noisy)
    run(folder(), "--prompt", "a")
    assert "rope_type red\\x1b[2J" in caplog.messages and "\\x1b]0;title" in said[0]


def test_a_prompt_cache_is_refused_once_the_rotation_has_changed(folder, run, tmp_path):
    model = shutil.copytree(folder(), tmp_path / "model")
    words = (model, "--prompt", "Hello", "--prompt-cache", tmp_path / "cache")
    run(*words)
    config = json.loads((model / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    (model / "config.json").write_text(json.dumps(config))
    assert "rope_type was 'default'" in run(*words, code=2).err


def test_a_saved_mix_keeps_its_name_and_its_widths(folder, document, report, tmp_path):
    words = (folder(), "--prompt-file", document, "--prompt-cache", tmp_path / "cache", "--prompt", "Who?")
    report(*words, "--kv-cache-dtype", "mix4")
    document.write_text(DOCUMENT * 2)
    for more in ((), ("--kv-cache-dtype", "mix4")):
        later = report(*words, *more)
        assert later["kv_cache_dtype"] == "mix4" and later["reused_tokens"] >= len(DOCUMENT)


def test_every_file_is_read(folder, document, report):
    text = f"[user]{DOCUMENT}\nSecond.\n\nWhy?\n[assistant]"
    result = report(folder(), "-f", document, "-f", "-", "-p", "Why?", stdin="Second.\n")
    assert (result["prompt_tokens"], result["token_ids"]) == (len(text), stock_answer(text))


@pytest.mark.parametrize("family", ["gemma2", "qwen3_next"])
def test_a_cache_that_forgets_keeps_the_chat_when_the_template_drops_a_think_block(
    folder, document, run, tmp_path, family
):
    model = shutil.copytree(folder(family), tmp_path / "model")
    letter_tokenizer(CHAT_TEMPLATE + "<think>" * 3).save_pretrained(model)
    long = "Why " * 30
    output = run(model, "-i", "--json", "-f", document, stdin=f"{long}?\n" * 6 + "/clear\nWho?\n")
    *turns, cleared = map(json.loads, output.out.splitlines())
    assert all(turn["prompt_tokens"] - turn["reused_tokens"] < 2 * len(long) for turn in turns)
    assert cleared["reused_tokens"] >= len(DOCUMENT)
    assert cleared["token_ids"] == stock_answer(f"[user]{DOCUMENT}\nWho?\n[assistant]" + "<think>" * 3, family)


def test_a_new_date_in_the_template_is_named(folder, document, run, tmp_path, monkeypatch):
    model, errors = shutil.copytree(folder(), tmp_path / "model"), []
    letter_tokenizer("{{ strftime_now('%d') }}" + CHAT_TEMPLATE).save_pretrained(model)
    for day in (1, 1, 2):
        clock = SimpleNamespace(now=lambda day=day: datetime(2030, 1, day))
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        errors.append(run(model, "-f", document, "--prompt-cache", tmp_path / "cache", "-p", "Who?").err)
    assert ["prints the date" in " ".join(error.split()) for error in errors] == [False, False, True]


def test_the_fingerprint_sees_what_sums_miss():
    model = tiny_model("llama")
    before = summed_fingerprint(model), weights_fingerprint(model)
    model.model.layers[1].self_attn.k_proj.weight.data.neg_()
    assert summed_fingerprint(model) == before[0] and weights_fingerprint(model) != before[1]


@pytest.mark.parametrize("name", ["float32", "pack2", "fp8"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_file_without_a_hash_is_checked_against_the_model(folder, document, run, tmp_path, name, version):
    path, model = tmp_path / "cache", tiny_model("llama")
    words = ("-f", document, "-p", "Who?", "--prompt-cache", path, "--json")
    run(folder(), *words, "--kv-cache-dtype", name)
    file = read_cache_file(path)
    del file.contents["prompt"]["weights_sha256"]
    file.contents["prompt"]["weights"] = summed_fingerprint(model)
    if version == 1:
        layers = {f"layer_{index}": "full, 2 KV heads, keys 16, values 16" for index in range(4)}
        file.contents["model"] = layers | {
            "type": "llama",
            "rotary_base": 10000.0,
            "number_of_layers": 4,
            "hidden_size": 64,
        }
    write_cache_file(path, file._replace(version=version))
    assert json.loads(run(folder(), *words).out)["reused_tokens"] > len(DOCUMENT)

    other = shutil.copytree(folder(), tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "linear", "factor": 1.002}
    (other / "config.json").write_text(json.dumps(config))
    assert "another model" in run(other, *words, code=2).err
    model.model.layers[3].self_attn.v_proj.weight.data.neg_()
    model.save_pretrained(other)
    assert "gives other keys" in run(other, *words, code=2).err
