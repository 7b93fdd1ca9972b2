"""`mixB` as a kv_cache_dtype, and its stored measurement."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.measuring import evaluate, report, save_with_tokenizer, small_model
from support.tiny_models import tiny_model, token_ids
from transformers import AutoModelForCausalLM

import kvpack
from kvpack.calibration import load_calibration
from kvpack.measuring.mixes import store, survey
from kvpack.measuring.mixes.checkpoints import measure_mix, stored_mix

IDS = token_ids(1, 300)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Only the second KV head of the middle layer matters."""
    model = small_model()
    with torch.no_grad():
        for index, layer in enumerate(model.model.layers):
            layer.self_attn.o_proj.weight[:, : 64 if index == 1 else 128] /= 64
    return save_with_tokenizer(model.bfloat16(), tmp_path_factory.mktemp("one_head"))


@pytest.fixture
def model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture
def measured(monkeypatch, tmp_path):
    """An empty cache folder, and a list that grows with each measurement."""
    monkeypatch.setenv("KVPACK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(survey, "PASSAGES", 1)
    calls, passages = [], survey.search_passages
    monkeypatch.setattr(survey, "search_passages", lambda *args: calls.append(1) or passages(*args))
    return calls


def formats_in(cache):
    return [layer.store.config.format for layer in cache.packed_layers]


def test_bits_go_to_the_head_that_matters(model, folder, measured):
    plan = kvpack.enable(model, "mix4")
    assert (plan.kv_cache_dtype, plan.backend) == ("mix4", "cpu")
    assert plan.layers[1].format.keys.head_bits[1] >= 6 and plan.layers[1].format.values.head_bits[1] >= 6
    sizes = [kvpack.plan(folder, "cpu", name).bytes_per_token for name in (plan.spec, "mix4", "pack4")]
    assert len(set(sizes)) == 1
    mix4, pack4 = evaluate(model, IDS.tolist(), 32, [plan.spec, "pack4"])[1]
    assert mix4.kl_mean.value < pack4.kl_mean.value / 8 and len(measured) == 1


def test_a_cache_of_any_mix_runs_on_an_enabled_model_and_is_saved(model, measured, tmp_path):
    with pytest.raises(ValueError, match=r"kvpack\.enable"), torch.no_grad():
        model(IDS, cache=kvpack.PackedCache(model.config, "mix4"))
    kvpack.enable(model, "pack4")
    with torch.inference_mode():
        model(IDS, cache=(cache := kvpack.PackedCache(model.config, "mix3.5/pack8,0:int8")))
    first, *rest = formats_in(cache)
    assert first.name == "int8" and {stored.values.name for stored in rest} == {"pack8"}
    assert sum(stored.keys.bits for stored in rest) == 7 and rest[0].keys.head_bits[1] > 4
    assert cache.packed_layers[1].store.config.calibration.frozen
    cache.save(tmp_path / "cache.safetensors")
    loaded = kvpack.PackedCache.load(tmp_path / "cache.safetensors", model.config)
    with torch.no_grad():
        assert torch.equal(model(IDS[:, :70], cache=loaded).logits, model(IDS[:, :70], cache=cache).logits)


def test_a_measurement_serves_the_same_weights_only(model, folder, measured):
    name = kvpack.enable(model, "mix4").spec.name
    assert kvpack.enable(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16), "mix4").spec.name == name
    kvpack.enable(kvpack.keep_16bit_weights(AutoModelForCausalLM.from_pretrained(folder)), "mix6")
    assert len(measured) == 1
    model.model.layers[2].mlp.up_proj.weight.data[3, 5] += 1
    kvpack.enable(model, "mix4")
    model.config.rope_parameters["rope_theta"] *= 2
    kvpack.enable(model, "mix4")
    assert len(measured) == 3


def test_a_damaged_or_older_measurement_is_made_again(model, measured, tmp_path, caplog):
    name = kvpack.enable(model, "mix4").spec.name
    [path] = (tmp_path / "cache/mixes").iterdir()
    whole = path.read_text()
    for text in (
        whole[:500],
        whole.replace('"keys", [[[', '"keys", [[[1, ', 1),
        whole.replace(f'version": {store.FORMAT_VERSION}', 'version": 0'),
    ):
        path.write_text(text)
        assert kvpack.enable(model, "mix4").spec.name == name and path.read_text() == whole
    assert len(measured) == 4 and caplog.text.count("Measuring again") == 3

    found = store.recall(path.stem)
    with ThreadPoolExecutor(4) as pool:
        assert all(
            pool.map(lambda _: store.keep(path.stem, found) or store.read_measurement(path, path.stem), range(8))
        )
    assert list(path.parent.iterdir()) == [path]


def test_without_a_writable_folder_it_is_kept_in_memory(model, measured, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    assert kvpack.enable(model, "mix4").spec == kvpack.enable(model, "mix4").spec
    assert len(measured) == 1 and "KVPACK_CACHE_DIR" in caplog.text


def test_offloaded_weights_are_measured_by_forward_passes(model, folder, measured, tmp_path, caplog):
    pytest.importorskip("accelerate")
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    options = {"device_map": places | {"model.layers": "disk"}, "offload_folder": tmp_path, "dtype": torch.float32}
    offloaded = AutoModelForCausalLM.from_pretrained(folder, **options)
    assert kvpack.enable(offloaded, "mix4").layers[1].format.keys.bits >= 5
    assert "its weights are offloaded" in caplog.text
    best = kvpack.enable(model, "mix4").spec  # the same weights can now do better, and then serve both
    assert kvpack.enable(offloaded, "mix4").spec == best and len(measured) == 2


@pytest.mark.parametrize(
    ("model_type", "notice"),
    [
        *((model_type, None) for model_type in ("gpt2", "gemma2", "gpt_oss", "gemma3n_text", "deepseek_v3")),
        ("qwen3_next", "recurrent layers"),
        ("bloom", "equally sensitive"),
    ],
)
def test_other_architectures(model_type, notice, measured, monkeypatch, caplog):
    monkeypatch.setattr(survey, "CONTEXT", 256)
    model = tiny_model(model_type).train()
    plan = kvpack.enable(model, "mix5")
    assert model.training and "no tokenizer" in caplog.text
    said = [words for words in ("recurrent layers", "equally sensitive", "no backward pass") if words in caplog.text]
    assert said == [notice] * bool(notice)
    assert kvpack.plan(model, None, plan.spec).bytes_per_token <= kvpack.plan(model, None, "pack5").bytes_per_token
    assert model.eval().generate(IDS[:, :140], max_new_tokens=2, min_new_tokens=2).shape == (1, 142)


def test_a_tuned_file_travels_with_its_statistics(folder, model, measured, capsys, tmp_path):
    path = tmp_path / "plan.json"
    report(capsys, "tune", folder, "--bits", 4.625, "--output", path, "--passages", 2, "--steps", 32)
    assert kvpack.enable(model, path).layers[1].format.keys.head_bits[1] >= 6 and not measured
    assert all(layer.frozen for layer in kvpack.PackedCache(model.config, path).recipe.calibration)
    document = json.loads(path.read_text())
    document["statistics"][2]["balance"] = "AAAA"
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=r"layer 2 in the plan file .* damaged"):
        kvpack.enable(model, path)


@pytest.mark.slow
def test_an_engine_finds_the_mix_by_the_checkpoints_files(folder, model, measured):
    plan = kvpack.plan(folder, "cpu", "mix4", dtype="float32")
    expected = kvpack.enable(model, "mix4").spec
    assert stored_mix(plan) is None
    assert measure_mix(plan) == stored_mix(plan) == expected
    assert all(layer.frozen for layer in load_calibration(kvpack.plan(folder, "cpu", stored_mix(plan))))
