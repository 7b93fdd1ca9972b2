"""Small models on disk, planted flaws, and the command line, for the tests of calibration and evaluation."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from kvpack.cli.main import main

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, KV_HEADS, HEAD_DIM = 3, 2, 32


def small_config(**overrides):
    sizes = {"num_hidden_layers": LAYERS, "num_attention_heads": 4, "num_key_value_heads": KV_HEADS}
    sizes |= {"head_dim": HEAD_DIM, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 256}
    return LlamaConfig(**sizes | {"max_position_embeddings": 400, "initializer_range": 0.12} | overrides)


def small_model(**overrides):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(small_config(**overrides), dtype=torch.float32).eval()


def save_with_tokenizer(model, folder):
    """Each byte of a text is one token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def plant_outlier_channels(model, factor=32, layers=None):
    """Scale two rotary pairs of key channels up and their queries down: the same function, with keys as in Qwen."""
    size = model.config.head_dim
    scale = torch.ones(size, 1)
    for channel in (5, 20 % (size // 2)):
        scale[[channel, channel + size // 2]] = factor
    for index in layers or range(len(model.model.layers)):
        attention = model.model.layers[index].self_attn
        for linear, by in ((attention.k_proj, scale), (attention.q_proj, 1 / scale)):
            heads = linear.weight.clone().view(-1, size, model.config.hidden_size)
            linear.weight = torch.nn.Parameter((heads * by).flatten(0, 1))
    return model


def evaluate(model, passages, steps, candidates):
    """The exact model's result and each candidate's, on the tasks that need no tokenizer. A name is a candidate too."""
    from kvpack.inference.measuring import reading
    from kvpack.measuring.evaluation.compare import compare
    from kvpack.measuring.reader import Candidate
    from kvpack.measuring.tasks import separate_trials
    from kvpack.methods import CacheSpec

    trials = [trial for seed, passage in enumerate(passages) for trial in separate_trials(passage, steps, None, seed)]
    candidates = [each if isinstance(each, Candidate) else Candidate(CacheSpec.parse(each)) for each in candidates]
    with reading(model) as reader:
        return compare(reader, trials, candidates)


def report(capsys, *words):
    """What a command prints with --json."""
    code = main([*map(str, words), "--json"])
    captured = capsys.readouterr()
    assert code == 0, captured.err
    return json.loads(captured.out)


def refusal(capsys, *words):
    """The message of a command that must exit with 2 and print no result."""
    try:
        code = main(list(map(str, words)))
    except SystemExit as stop:
        code = stop.code
    captured = capsys.readouterr()
    assert (code, captured.out) == (2, "")
    return captured.err


def warnings_in(caplog):
    return [
        record.getMessage() for record in caplog.records if (record.name, record.levelname) == ("kvpack", "WARNING")
    ]
