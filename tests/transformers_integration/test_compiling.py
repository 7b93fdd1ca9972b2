"""`--compile`: the same tokens from a step that is compiled once, and a notice wherever that cannot be done."""

import json
from contextlib import nullcontext

import pytest
import torch
from support.generation import letter_tokenizer
from support.tiny_models import tiny_model, token_ids

import kvpack
from kvpack.cli.main import main
from kvpack.inference import compiling
from kvpack.inference.compiling import CompiledStep, compile_step
from kvpack.inference.loading import load_weights
from kvpack.inference.programs import Program, fuse_products
from kvpack.weights.products import linear


def enabled(model_type="llama", **overrides):
    model = kvpack.keep_16bit_weights(tiny_model(model_type, **overrides).bfloat16())
    kvpack.enable(model, "pack4")
    return model


def windowed_model():
    """With biases, and a layer of each kind."""
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}
    return enabled("qwen2", use_sliding_window=True, sliding_window=24, **layers)


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    """A folder for the checkpoint and for its compiled step, which all tests share."""
    folder = tmp_path_factory.mktemp("compiled")
    windowed_model().save_pretrained(folder / "model")
    letter_tokenizer().save_pretrained(folder / "model")
    return folder


@pytest.fixture
def generate(kept, monkeypatch, capsys):
    monkeypatch.setenv("KVPACK_CACHE_DIR", str(kept))

    def command(*words):
        given = ["--prompt", "abc" * 20, "--temperature", "0", "--max-new-tokens", "150", "--device", "cpu", "--json"]
        assert main(["generate", str(kept / "model"), "--kv-cache-dtype", "pack8", *given, *words]) == 0
        out, err = capsys.readouterr()
        return json.loads(out), err

    return command


@pytest.fixture
def step(kept, monkeypatch):
    monkeypatch.setenv("KVPACK_CACHE_DIR", str(kept))
    model = load_weights(str(kept / "model"), torch.float32, torch.device("cpu"))
    kvpack.enable(model, "pack4")
    return CompiledStep(model)


def read(model, tokens):
    with torch.no_grad():
        return model(token_ids(1, tokens), use_cache=True).cache


def next_token(position):
    return {"input_ids": torch.tensor([[7]]), "position_ids": torch.tensor([[position]])}


def test_the_command_compiles_once_and_gives_the_same_tokens(generate, kept, monkeypatch):
    for program in kept.glob("compiled/step-*"):
        program.unlink()
    plain, _ = generate()
    first, told = generate("--compile")
    assert "Compiling" in told and first["compiled"] and not plain["compiled"]

    runs, run = [], CompiledStep.run
    monkeypatch.setattr(CompiledStep, "run", lambda *arguments: runs.append(1) or run(*arguments))
    monkeypatch.setattr(compiling, "write_program", None)
    second, told = generate("--compile")
    assert "Compiling" not in told and second["compiled"] and len(runs) >= second["new_tokens"]
    assert plain["token_ids"] == first["token_ids"] == second["token_ids"]


def test_it_follows_the_model_as_pages_fill_and_windows_slide(step):
    ours, stock = read(step.model, 100), read(step.model, 100)
    with torch.no_grad():
        for position in range(100, 270):
            expected = step.model(**next_token(position), cache=stock).logits
            torch.testing.assert_close(step.run(ours, next_token(position)), expected, rtol=0, atol=2e-2)
    assert ours.get_seq_length() == 270 and ours.nbytes == stock.nbytes


@torch.no_grad()
def test_without_rounding_it_gives_the_models_own_logits(step):
    ours, stock = (kvpack.PackedCache(step.model.config, "float32") for _ in range(2))
    for cache in (ours, stock):
        step.model(token_ids(1, 100), cache=cache)
    for position in range(100, 200):
        expected = step.model(**next_token(position), cache=stock).logits
        torch.testing.assert_close(step.run(ours, next_token(position)), expected, rtol=0, atol=1e-4)


def test_other_passes_go_to_the_model(step):
    model, ids = step.model, token_ids(2, 9)
    expected = model.generate(ids, max_new_tokens=3, do_sample=False)
    with step.as_forward():
        assert torch.equal(model.generate(ids, max_new_tokens=3, do_sample=False), expected)
    assert "forward" not in vars(model)
    assert step.accepts(read(model, 5), next_token(5))
    assert not step.accepts(read(model, 5), next_token(5) | {"input_ids": ids})


def test_an_interrupted_step_leaves_the_cache_refusing(step, monkeypatch):
    cache = read(step.model, 5)

    def interrupted(layer, *arguments, **named):
        if layer:
            raise KeyboardInterrupt
        return run(layer, *arguments, **named)

    run = cache.batch.model.run
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache.batch.model, "run", interrupted)
        step.run(cache, next_token(5))
    with pytest.raises(RuntimeError, match="interrupted"):
        step.run(cache, next_token(5))


@pytest.mark.parametrize("damage", [lambda text: text[: len(text) // 2], lambda text: text.replace("0.25,", "2.5,")])
def test_a_damaged_program_is_made_again(step, kept, monkeypatch, damage):
    (path,) = kept.glob("compiled/step-*")
    whole = path.read_text()
    path.write_text(damage(whole))
    assert path.read_text() != whole
    monkeypatch.setattr(compiling, "write_program", lambda *_: Program(*json.loads(whole)))
    assert compile_step(step.model) and path.read_text() == whole


def test_another_config_is_another_program(step, monkeypatch):
    monkeypatch.setattr(compiling, "write_program", None)
    step.model.config.rms_norm_eps *= 2
    waits = []
    assert compile_step(step.model, waiting=lambda: waits.append(1) or nullcontext()) is None and waits


def test_without_a_compiler_the_command_says_so_and_answers(generate, monkeypatch, tmp_path):
    monkeypatch.setenv("KVPACK_CACHE_DIR", str(tmp_path))
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "no-compiler"),)}):
        report, told = generate("--compile")
    assert "Going on without compiling" in told and "Traceback" not in told
    assert not report["compiled"] and report["token_ids"] == generate()[0]["token_ids"]


def test_a_recurrent_model_is_told_why_not(caplog):
    assert compile_step(enabled("lfm2", layer_types=["conv", "full_attention"] * 2)) is None
    assert "keep a state of their own" in caplog.text


def test_products_fuse_only_if_their_input_stays_the_same():
    a, b, bias, calls = torch.randn(5, 8).bfloat16(), torch.randn(3, 8).bfloat16(), torch.randn(3), []

    def function(x):
        changed = x.clone()
        before = linear(changed, a, None)
        return linear(x, a, None), linear(x, b, bias), before, linear(changed.add_(1), b, None)

    def backend(module, inputs):
        fuse_products(module)
        calls.extend(node for node in module.graph.nodes if node.target is torch.ops.kvpack.multiply_each.default)
        return module

    x = torch.randn(2, 1, 8)
    torch.testing.assert_close(torch.compile(function, backend=backend, fullgraph=True)(x), function(x))
    assert [len(call.args[1]) for call in calls] == [2]


# Conv1D and learned positions; experts, which stay with torch; an embedding of its own; latent attention; shared keys.
@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gpt2", "mixtral", "gemma3_text", "deepseek_v3", "gemma4_text"])
def test_other_architectures(model_type):
    model, ids = enabled(model_type), token_ids(1, 30)
    options = {"max_new_tokens": 8, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(ids, **options)
    with CompiledStep(model).as_forward():
        torch.testing.assert_close(model.generate(ids, **options).logits, expected.logits, rtol=0, atol=1e-3)
