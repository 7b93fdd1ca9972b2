"""Small helpers for tests that generate with tiny models."""

from contextlib import contextmanager
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kvpack.cache.model import ModelCache
from support.tiny_models import VOCABULARY, token_ids

CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def generate(model, ids, new=8, **options):
    options = {"do_sample": False, "attention_mask": torch.ones_like(ids)} | options
    return model.generate(ids, max_new_tokens=new, return_dict_in_generate=True, output_logits=True, **options)


def assert_same(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))


def assert_close(actual, expected):
    """Equal but for rounding in float32."""
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=0)


def padded_batch(tokens, padding, seed=0):
    ids = token_ids(len(padding), tokens, seed)
    mask = (torch.arange(tokens) >= torch.tensor(padding)[:, None]).long()
    return ids * mask, mask


@contextmanager
def only_fused():
    """Fails if anything is dequantized or stored outside the fused step, or if the kernels never run."""
    slow, append = AssertionError("left the fused path"), ModelCache.append

    def only_with_queries(cache, layer, k, v, queries=None):  # as the check of a first prompt does, on the side
        if queries is None:
            raise slow
        append(cache, layer, k, v, queries)

    with (
        mock.patch.object(ModelCache, "read", side_effect=slow),
        mock.patch.object(ModelCache, "append", only_with_queries),
        mock.patch.object(ModelCache, "run", autospec=True, side_effect=ModelCache.run) as step,
    ):
        yield step
    assert step.called


def letter_tokenizer(chat_template=CHAT_TEMPLATE):
    """One token for each ASCII character. Control characters get letters of their own, so that output shows them."""
    letters = {
        chr(code if (code >= 32 and code != 127) or code == 10 else 0x100 + code): code for code in range(VOCABULARY)
    }
    inner = Tokenizer(models.WordLevel(letters, unk_token="?"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.FixedLength(1), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token=chr(0x100), chat_template=chat_template)
