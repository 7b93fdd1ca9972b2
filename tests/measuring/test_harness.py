"""lm-evaluation-harness, as docs/quality.md sets it up, on a task that needs no download."""

import json

import pytest
import torch
from support.measuring import warnings_in
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpack
from kvpack.measuring.passages import Text

TEXTS = [section[:300] for section in Text.held_out().sections[:2]]


@pytest.fixture
def score(folder, tmp_path):
    """The harness's log-likelihood of each text's last 40 letters."""
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    data = tmp_path / "texts.jsonl"
    data.write_text("\n".join(json.dumps({"start": text[:-40].rstrip(), "end": text[-40:]}) for text in TEXTS))
    task = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "start",
        "doc_to_target": "end",
        "target_delimiter": "",
        "metric_list": [{"metric": "perplexity"}],
    }

    def run(model):
        harness = HFLM(model, tokenizer=AutoTokenizer.from_pretrained(folder, eos_token="!"), add_bos_token=False)
        tasks = TaskManager(include_defaults=False)
        samples = lm_eval.simple_evaluate(harness, tasks=[dict(task)], task_manager=tasks, bootstrap_iters=0)["samples"]
        return torch.tensor([sample["filtered_resps"][0][0] for sample in samples["endings"]])

    return run


@torch.no_grad()
def decoded(model, tokenizer, text):
    ids = tokenizer(text[:-40].rstrip() + text[-40:], return_tensors="pt").input_ids
    cache = kvpack.PackedCache(model.config, "pack2")
    logits = torch.cat([model(token, cache=cache).logits[0] for token in ids[:, :-1].split(1, 1)])
    return logits.log_softmax(-1)[-40:].gather(1, ids[0, -40:, None]).sum()


def test_the_harness_scores_what_decoding_sees(folder, score, caplog, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    kvpack.enable(model, "pack2")
    blind, expected = score(model), torch.stack([decoded(model, tokenizer, text) for text in TEXTS])
    assert sum("score_through_cache" in warning for warning in warnings_in(caplog)) == 1

    kvpack.enable(model, "pack2", score_through_cache=True)
    assert (score(model) - expected).norm() < 0.1 * (blind - expected).norm()
