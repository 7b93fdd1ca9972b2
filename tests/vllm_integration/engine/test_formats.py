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
    worker_of,
)
from support.measuring import save_with_tokenizer
from twins import random_tokens, twin

import kvpack
from kvpack.backends.triton import launches
from kvpack.cache.config import LayerCalibration
from kvpack.calibration import load_calibration
from kvpack.calibration.file import write_calibration
from kvpack.methods import write_plan_file
from kvpack.mixes.checkpoints import stored_mix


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
        stores = list(worker_of(llm).stores.values())
        assert [store.config.format.name for store in stores] == ["pack8", "int8/pack8", "float16", "pack8/pack8+6"]
        assert all(torch.equal(stores[index].frozen.balance, known[index].balance) for index in (0, 3))
        assert with_and_without_a_hit(llm, model) == [0, 256]


@pytest.mark.slow
def test_a_mix_is_measured_first_and_brings_its_statistics(tmp_path):
    model = twin(tmp_path, "qwen3")
    save_with_tokenizer(model, tmp_path)
    with engine(tmp_path, "mix7.5") as llm:
        spec = stored_mix(kvpack.plan(tmp_path, "cpu", "mix7.5"))
        known = load_calibration(kvpack.plan(tmp_path, "cpu", spec))
        for index, store in enumerate(worker_of(llm).stores.values()):
            assert store.config.format == spec.for_layer(index)
            assert torch.equal(store.frozen.balance, known[index].balance)
        assert with_and_without_a_hit(llm, model) == [0, 256]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "prefix_caching"), [("int8/float16", True), ("pack8", False)])
def test_without_rings_or_without_sinks(tmp_path, name, prefix_caching):
    model = twin(tmp_path, "qwen3")
    with engine(tmp_path, name, block_size=64, enable_prefix_caching=prefix_caching) as llm:
        assert with_and_without_a_hit(llm, model) == [0, 256 * prefix_caching]


@pytest.mark.slow
def test_the_triton_kernels_on_a_card_that_the_platform_reports(tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_CAPABILITIES", "7.0")
    model = twin(tmp_path, "qwen3", num_hidden_layers=1)
    known = LayerCalibration(1.0, 1.0, torch.ones(2, 64), torch.zeros(2, 64, 64))  # spares the interpreter the sample
    write_calibration(tmp_path / "heads.json", kvpack.plan(tmp_path, "cpu"), [known], {})
    settings = {"kvpack_calibration": str(tmp_path / "heads.json")}
    heights, describe = set(), launches.Attention.__init__

    def record(self, *args):
        describe(self, *args)
        heights.update([] if self.is_decode else [self.rows])

    monkeypatch.setattr(launches.Attention, "__init__", record)
    with engine(tmp_path, "pack8", dtype="float16", block_size=128, additional_config=settings) as llm:
        warmed = set(heights)
        hits_of_right_answers(llm, model, [(random_tokens(count), random_tokens(1)) for count in (11, 1, 2)])
        assert [store.backend.name for store in worker_of(llm).stores.values()] == ["triton"]
        assert with_and_without_a_hit(llm, model, 195) == [0, 128]
    assert len(warmed) > 1 and heights == warmed  # no request waited for a kernel to compile


@pytest.mark.slow
def test_under_vllms_compilation(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "compiled"))
    model, warm_up = twin(tmp_path, "qwen3"), {"enable_jit_warmup": False}  # it would compile for the card
    with engine(tmp_path, "pack8", enforce_eager=False, kernel_config=warm_up) as llm:
        assert worker_of(llm).get_model().model.compiled
        assert with_and_without_a_hit(llm, model) == [0, 256]


def test_statistics_follow_a_reload_of_the_weights(tmp_path):
    """As in reinforcement learning: start on dummy weights, load real ones, sleep, and load them again."""
    model, cases = twin(tmp_path, "qwen3"), [(random_tokens(320), random_tokens(2))]

    def balance_after_reload(llm):
        llm.collective_rpc("reload_weights")
        assert divergences(exact_distributions(model, cases), distributions(llm, cases)[0]).max() < CLOSE
        return next(iter(worker_of(llm).stores.values())).frozen.balance.clone()

    with engine(tmp_path, "pack8", load_format="dummy") as llm:
        of_dummies = next(iter(worker_of(llm).stores.values())).frozen.balance.clone()
        llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        measured = balance_after_reload(llm)
        assert not torch.allclose(measured, of_dummies, rtol=0.01)
        llm.sleep(level=2)
        with torch.inference_mode():
            worker_of(llm).pool.blocks.fill_(-1)  # a CPU worker frees nothing, and a card's memory would be lost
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
