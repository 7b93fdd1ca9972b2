"""Other kinds of model and of engine, each started anew."""

import pytest
import torch
from engines import (
    CLOSE,
    distributions,
    divergences,
    engine,
    exact_distributions,
    force,
    random_tokens,
    tiny_model,
    worker_of,
)

import kvpack
from kvpack.calibration.file import write_calibration
from kvpack.evaluation.calibrate import calibrate

MIXED = {"layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        pytest.param("Mistral", {"sliding_window": 200}, {}, marks=pytest.mark.slow),
        pytest.param(
            "GraniteSWA", {**MIXED, "sliding_window": 100, "attention_multiplier": 1 / 8}, {}, marks=pytest.mark.slow
        ),
        ("Gemma2", {**MIXED, "sliding_window": 40, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"}, {}),
        ("Llama", {}, {"enable_prefix_caching": False}),
    ],
)
def test_windows_and_soft_caps_with_and_without_prefix_caching(tmp_path, family, changes, options):
    model, text = tiny_model(tmp_path, family, **changes), random_tokens(450)
    with engine(tmp_path, "pack8", max_num_batched_tokens=150, num_gpu_blocks_override=40, **options) as llm:
        for hit in (False, not options):
            cases = [(text, random_tokens(140)), (text[:70], random_tokens(200)), (random_tokens(5), random_tokens(90))]
            rows, hits = distributions(llm, cases)
            assert divergences(exact_distributions(model, cases), rows).max() < CLOSE
            assert hits[0] == (448 if hit else 0)


@pytest.mark.slow
def test_each_format_is_closer_than_the_next_smaller(tmp_path):
    model, errors = tiny_model(tmp_path), []
    cases = [(random_tokens(400), random_tokens(60))]
    for name in ("pack4", "pack3", "pack2"):
        with engine(tmp_path, name) as llm:
            distributions(llm, cases)
            rows, hits = distributions(llm, cases)
        assert hits == [384]
        errors.append(divergences(exact_distributions(model, cases), rows).mean())
    assert errors[0] < errors[1] / 2 < errors[2] / 4 and errors[0] < 0.1


def test_a_calibration_file_sets_the_statistics(tmp_path):
    model, path = tiny_model(tmp_path), tmp_path / "heads.json"
    layers = calibrate(model, [random_tokens(256)], 448)
    write_calibration(path, kvpack.plan(tmp_path, "cpu"), layers, {})
    cases = [(random_tokens(300), random_tokens(20))]
    with engine(tmp_path, "pack8", additional_config={"kvpack_calibration": str(path)}) as llm:
        for served, known in zip(worker_of(llm)._requests.layers, layers, strict=True):
            assert (served.slots.tensors["balance"] == known.balance).all()
        assert divergences(exact_distributions(model, cases), distributions(llm, cases)[0]).max() < CLOSE


def answers(llm, cases):
    """Through the public interface, which also reaches workers in other processes."""
    steps = [step for output in force(llm, cases, logprobs=-1) for step in output.outputs[0].logprobs]
    return [torch.tensor([[step[token].logprob for token in sorted(step)] for step in steps])]


@pytest.mark.slow
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_answer_as_one(tmp_path, split):
    model, results = tiny_model(tmp_path), []
    cases = [(random_tokens(length), random_tokens(80)) for length in (5, 130, 400)]
    for ranks in (1, 2):
        with engine(tmp_path, "pack4", max_logprobs=-1, **{split: ranks}) as llm:
            results.append(answers(llm, cases) + answers(llm, cases))  # the second time with prefix hits
    between, from_exact = divergences(*results).mean(), divergences(exact_distributions(model, cases) * 2, results[0])
    print(f"{split}: KL {between:.2e} between 1 and 2 ranks, and {from_exact.mean():.2e} from the exact model")
    assert between < from_exact.mean() / 50
