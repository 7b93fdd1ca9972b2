"""Formats other than one plain name, statistics, other kernels, and more than one rank."""

import pytest
import torch
from engines import (
    CLOSE,
    distributions,
    divergences,
    engine,
    exact_distributions,
    force,
    hits_of_right_answers,
    reported,
    spoil_unused_blocks,
    stores_of,
    worker_of,
)
from support.measuring import save_with_tokenizer
from twins import random_tokens, twin
from vllm.v1.attention.backend import AttentionCGSupport

import kvpack
from kvpack.backends.triton import choosing
from kvpack.cache.config import LayerCalibration
from kvpack.calibration import load_calibration
from kvpack.calibration.file import write_calibration
from kvpack.cli.main import main
from kvpack.integrations.vllm.attention import PackBuilder
from kvpack.measuring.mixes.checkpoints import stored_mix
from kvpack.methods import write_plan_file


def with_and_without_a_hit(llm, model, length=320):
    text = random_tokens(length)
    return [hits_of_right_answers(llm, model, [(text, random_tokens(2))])[0] for _ in range(2)]


def test_a_plan_file_with_formats_by_layer_side_and_head_and_a_calibration(tmp_path):
    model, name = twin(tmp_path, "qwen3", num_hidden_layers=4), "pack8,1:int8/pack8,2:float16,3:pack8/pack8+6"
    plan = kvpack.plan(tmp_path, "cpu", name)
    write_plan_file(tmp_path / "plan.json", name, plan.cache_shapes)
    known = [LayerCalibration(1.0, 1.0, torch.rand(2, 64) / 4 + 1, torch.rand(2, 64).diag_embed()) for _ in range(4)]
    write_calibration(tmp_path / "heads.json", plan, known, {})
    settings = {"kvpack_calibration": str(tmp_path / "heads.json")}
    with engine(tmp_path, str(tmp_path / "plan.json"), additional_config=settings) as llm:
        stores = stores_of(llm)
        assert [store.config.format.name for store in stores] == ["pack8", "int8/pack8", "float16", "pack8/pack8+6"]
        assert all(torch.equal(stores[index].frozen.balance, known[index].balance) for index in (0, 3))
        assert with_and_without_a_hit(llm, model) == [0, 256]


@pytest.mark.parametrize(("name", "bound"), [("mix4", 0.05), pytest.param("mix7.5", CLOSE, marks=pytest.mark.slow)])
def test_a_mix_is_measured_first_and_brings_its_statistics(tmp_path, name, bound):
    model, cases = twin(tmp_path, "qwen3", max_position_embeddings=1024), [(random_tokens(320), random_tokens(4))]
    save_with_tokenizer(model, tmp_path)
    with engine(tmp_path, name) as llm:
        spec = stored_mix(kvpack.plan(tmp_path, "cpu", name))
        known = load_calibration(kvpack.plan(tmp_path, "cpu", spec))
        for index, store in enumerate(stores_of(llm)):
            assert store.config.format == spec.for_layer(index)
            assert torch.equal(store.frozen.balance, known[index].balance)
        for hit in (0, 256):
            spoil_unused_blocks(llm)
            rows, hits = distributions(llm, cases)
            worst = divergences(exact_distributions(model, cases), rows).max()
            print(f"{name} has a KL of at most {worst:.1e}")
            assert hits == [hit] and worst < bound


def test_a_latent_cache_takes_the_file_of_kvpack_calibrate(tmp_path):
    model, path = twin(tmp_path, "deepseek"), str(tmp_path / "heads.json")
    folder = save_with_tokenizer(model, tmp_path)
    assert main(["calibrate", folder, "--passages", "1", "--context", "256", "--output", path]) == 0
    known = load_calibration(kvpack.plan(folder, "cpu", "pack8"), calibration=path)
    with engine(tmp_path, "pack8", additional_config={"kvpack_calibration": path}) as llm:
        for store, own in zip(stores_of(llm), known, strict=True):
            assert store.config.latent and torch.equal(store.frozen.balance, own.balance)
        assert with_and_without_a_hit(llm, model) == [0, 256]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "prefix_caching"), [("int8/float16", True), ("pack8", False)])
def test_without_rings_or_without_sinks(tmp_path, name, prefix_caching):
    model = twin(tmp_path, "qwen3")
    with engine(tmp_path, name, block_size=64, enable_prefix_caching=prefix_caching) as llm:
        assert with_and_without_a_hit(llm, model) == [0, 256 * prefix_caching]


@pytest.mark.slow
@pytest.mark.parametrize(("passed", "graphs"), [("triton", "UNIFORM_BATCH"), (None, "NEVER")])
def test_the_triton_kernels_are_checked_before_graphs_and_requests(tmp_path, monkeypatch, passed, graphs):
    monkeypatch.setenv("STAND_IN_CAPABILITIES", "7.0")
    model = twin(tmp_path, "qwen3", num_hidden_layers=1)
    known = LayerCalibration(1.0, 1.0, torch.ones(2, 64), torch.zeros(2, 64, 64))  # spares the interpreter the sample
    write_calibration(tmp_path / "heads.json", kvpack.plan(tmp_path, "cpu"), [known], {})
    settings = {"kvpack_calibration": str(tmp_path / "heads.json")}
    checked = set()
    monkeypatch.setattr(choosing, "choice", lambda subject, *_: checked.add(subject) or passed)
    with engine(tmp_path, "pack8", dtype="float16", block_size=128, additional_config=settings) as llm:
        at_start = set(checked)
        assert PackBuilder.get_cudagraph_support(None, None) == AttentionCGSupport[graphs]
        hits_of_right_answers(llm, model, [(random_tokens(count), random_tokens(2)) for count in (11, 1, 5)])
        assert [store.backend.name for store in stores_of(llm)] == ["triton"]
        assert with_and_without_a_hit(llm, model, 195) == [0, 128]
    assert len(at_start) > 1 and checked == at_start


@pytest.mark.slow
def test_under_vllms_compilation(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "compiled"))
    model, warm_up = twin(tmp_path, "qwen3"), {"enable_jit_warmup": False}  # it would compile for the card
    with engine(tmp_path, "pack8", enforce_eager=False, kernel_config=warm_up) as llm:
        assert worker_of(llm).get_model().model.compiled
        assert with_and_without_a_hit(llm, model) == [0, 256]


def test_statistics_follow_new_weights_only_while_no_page_has_the_old_ones(tmp_path):
    """As in reinforcement learning: start on dummy weights, load real ones, sleep, and load others."""
    model, cases = twin(tmp_path, "qwen3"), [(random_tokens(320), random_tokens(2))]

    def balance_after_reload(llm):
        llm.collective_rpc("reload_weights")
        assert divergences(exact_distributions(model, cases), distributions(llm, cases)[0]).max() < CLOSE
        return stores_of(llm)[0].frozen.balance.clone()

    with engine(tmp_path, "pack8", load_format="dummy") as llm:
        of_dummies = stores_of(llm)[0].frozen.balance.clone()
        llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        measured = balance_after_reload(llm)
        assert not torch.allclose(measured, of_dummies, rtol=0.01)
        llm.sleep(level=2)
        with torch.inference_mode():
            worker_of(llm).pool.blocks.fill_(-1)  # a CPU worker frees nothing, and a card's memory would be lost
            model.model.layers[0].self_attn.k_norm.weight[:8] *= 1.5
        model.save_pretrained(tmp_path)
        llm.wake_up()
        assert torch.equal(balance_after_reload(llm), measured)
        assert hits_of_right_answers(llm, model, cases) == [256]


@pytest.mark.slow
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_answer_as_one(tmp_path, split):
    """The heads of the first layer differ in width, so the ranks' pages differ in size."""
    model, results = twin(tmp_path, "qwen3"), []
    cases = [(random_tokens(length), random_tokens(4)) for length in (5, 382)]
    for ranks in (1, 2):
        with engine(tmp_path, "pack4,0:pack5+3", **{split: ranks}) as llm:
            # The second time with a prefix hit.
            results.append([rows for _ in range(2) for rows in reported(force(llm, cases, logprobs=-1))])
    between, from_exact = divergences(*results).mean(), divergences(exact_distributions(model, cases) * 2, results[0])
    print(f"{split}: KL {between:.2e} between 1 and 2 ranks, and {from_exact.mean():.2e} from the exact model")
    assert between < from_exact.mean() / 50
