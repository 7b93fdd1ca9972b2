"""A model with 16-bit weights is the float32 model, to all that use it."""

import copy
import io
import weakref

import pytest
import torch
from support.tiny_models import tiny_model, token_ids
from transformers import AutoModelForCausalLM

import kvpack
from kvpack.inference.loading import load_weights
from kvpack.weights import modules, narrow_share
from kvpack.weights.fingerprint import weights_fingerprint
from kvpack.weights.tensor import NarrowWeight

CPU = torch.device("cpu")


def float32_model(model_type="llama", **overrides):
    """With the weights of a 16-bit checkpoint."""
    model = tiny_model(model_type, **overrides)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model


@pytest.fixture
def pair():
    model = float32_model(tie_word_embeddings=True)
    return model, kvpack.keep_16bit_weights(copy.deepcopy(model))


def logits(model, tokens=5):
    with torch.no_grad():
        return model(token_ids(2, tokens), use_cache=False).logits


def assert_same_logits(actual, expected, tokens=5):
    torch.testing.assert_close(logits(actual, tokens), logits(expected, tokens), rtol=0, atol=2e-4)


def narrow_names(model):
    return {name for name, weight in model.named_parameters(remove_duplicate=False) if type(weight) is NarrowWeight}


# Conv1D; biases; experts; an embedding and a linear layer of their own; code that uses another module's weight.
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen2", "mixtral", "gemma3_text", "falcon", "mamba"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_loaded_checkpoint_is_the_float32_model(tmp_path, model_type, dtype):
    tiny_model(model_type).to(dtype).save_pretrained(tmp_path)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    model = load_weights(str(tmp_path), torch.float32, CPU)
    assert model.get_input_embeddings().weight.narrow_values.element_size() == 2
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert weights_fingerprint(model) == weights_fingerprint(expected)  # so released prompt caches are accepted
    for tokens in (1, 40):
        assert_same_logits(model, expected, tokens)
    with torch.inference_mode():
        assert_same_logits(model, expected)


def test_loading_holds_few_float32_matrices_at_once(tmp_path, monkeypatch):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path)
    narrowed, wide, alive = modules._narrowed, [], []

    def watched(arena, module, name, parameter):
        if (narrow := narrowed(arena, module, name, parameter)) is not None:
            wide.append(weakref.ref(parameter.untyped_storage()))
            alive.append(sum(storage() is not None for storage in wide))
        return narrow

    monkeypatch.setattr(modules, "_narrowed", watched)
    load_weights(str(tmp_path), torch.float32, CPU)
    assert len(alive) == 30 and max(alive) <= 2


def test_what_16_bits_cannot_hold_stays_in_float32(tmp_path):
    expected = float32_model()
    expected.lm_head.weight.data[-1, -1] += 1e-5
    expected.save_pretrained(tmp_path)
    for model in (kvpack.keep_16bit_weights(copy.deepcopy(expected)), load_weights(str(tmp_path), torch.float32, CPU)):
        assert len(narrow_names(model)) == 29 and "lm_head.weight" not in narrow_names(model)
        assert weights_fingerprint(model) == weights_fingerprint(expected)


def test_a_16_bit_model_comes_to_compute_in_float32():
    model = tiny_model("gpt2").bfloat16()
    expected = copy.deepcopy(model).float()
    assert kvpack.keep_16bit_weights(kvpack.keep_16bit_weights(model)) is model and model.dtype == torch.float32
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_same_logits(model, expected)
    assert kvpack.enable(model, "pack4").model_dtype == "float32"


def test_enable_alone_touches_no_weight():
    model = float32_model()
    kvpack.enable(model, "pack4")
    assert not narrow_names(model)


def test_copies_and_saved_models_are_whole(pair, tmp_path):
    expected, model = pair
    torch.save(model, buffer := io.BytesIO())
    buffer.seek(0)
    for twin in (copy.deepcopy(model), torch.load(buffer, weights_only=False)):
        assert narrow_names(twin) == narrow_names(model) and twin.lm_head.weight is twin.model.embed_tokens.weight
        assert twin.lm_head.weight.narrow_values.data_ptr() != model.lm_head.weight.narrow_values.data_ptr()
        assert_same_logits(twin, expected)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(expected))


def test_a_state_dict_loads_unless_it_would_be_rounded(pair):
    expected, model = pair
    state = model.state_dict()
    assert list(state) == list(expected.state_dict()) and {type(tensor) for tensor in state.values()} == {torch.Tensor}
    other = float32_model(tie_word_embeddings=True, seed=1)
    model.load_state_dict(other.state_dict())
    assert_same_logits(model, other)
    with pytest.raises(RuntimeError, match="would round it"):
        model.load_state_dict(tiny_model("llama", tie_word_embeddings=True).state_dict())
    with pytest.raises(RuntimeError, match="would round it"):
        model.lm_head.weight.data[0] += 1e-5


def test_a_new_weight_or_dtype_takes_effect(pair):
    for model in pair:
        model.lm_head.weight = torch.nn.Parameter(torch.full_like(model.lm_head.weight, 0.1))
    assert_same_logits(*pair)
    assert narrow_names(pair[1].float().to("cpu"))
    for model in pair:
        model.resize_token_embeddings(130, mean_resizing=False)
        assert model.model.embed_tokens(torch.tensor(129)).shape == (64,)
        model.resize_token_embeddings(128)
    assert_same_logits(*(model.double() for model in pair))


def test_gradients_reach_the_inputs(pair):
    inputs = torch.randn(1, 9, 64, requires_grad=True)
    expected, actual = (torch.autograd.grad(model(inputs_embeds=inputs).logits.std(), inputs) for model in pair)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma3_text"])
def test_it_compiles_into_one_graph(model_type):
    expected = float32_model(model_type)
    model = kvpack.keep_16bit_weights(copy.deepcopy(expected))

    def layers(model, ids):
        mlp = next(module for name, module in model.named_modules() if name.endswith(".mlp"))
        return lambda: model.lm_head(mlp(model.get_input_embeddings()(ids)))

    with torch.no_grad():
        actual = torch.compile(layers(model, token_ids(2, 5)), fullgraph=True, backend="aot_eager")()
        torch.testing.assert_close(actual, layers(expected, token_ids(2, 5))(), rtol=0, atol=2e-4)


def test_experts_count_as_float32():
    assert narrow_share(tiny_model("mixtral")) < 0.5 < 0.99 < narrow_share(tiny_model("llama"))


def test_refusals():
    with pytest.raises(TypeError, match="not str"):
        kvpack.keep_16bit_weights("gpt2")
    with pytest.raises(ValueError, match="weight is on meta"):
        kvpack.keep_16bit_weights(torch.nn.Linear(2, 2, device="meta"))
    kvpack.enable(model := tiny_model("llama").bfloat16(), "pack4")
    with pytest.raises(ValueError, match="before enable"):
        kvpack.keep_16bit_weights(model)
