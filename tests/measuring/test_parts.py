import numpy as np
import pytest
import torch

from kvpack.measuring.baselines import BASELINES, round_q4_0, round_q8_0
from kvpack.measuring.divergence import divergence
from kvpack.measuring.evaluation.estimates import estimate
from kvpack.measuring.passages import Text, cut_passages
from kvpack.measuring.tokens import Tokenizer

LETTERS = Tokenizer(lambda text: list(text.encode()), start=(0,))


def cut(*sections, context=None, limit=None, most=6, least=1):
    passages = cut_passages(Text("it", sections), LETTERS, context=context, limit=limit, most=most, least=least)
    assert all(passage[0] == 0 for passage in passages)
    return [bytes(passage[1:]).decode() for passage in passages]


def test_each_sections_beginning_comes_first():
    assert cut("abcdefghij", "x", "KLMNOPQ", context=4, most=4) == ["abc", "KLM", "def", "NOP"]


def test_short_sections_are_joined():
    assert cut("ab", "cd", "ef", "g", context=6) == ["ab\ncd", "\nef\ng"]


def test_the_default_context_follows_the_model_and_the_text():
    assert [len(passage) for passage in cut("a" * 5000)] == [2047] * 2
    assert [len(passage) for passage in cut("a" * 1100, limit=512)] == [511] * 2
    assert [len(passage) for passage in cut("a" * 1001, least=2)] == [500] * 2


@pytest.mark.parametrize(("settings", "needed"), [({}, 383), ({"least": 2}, 766), ({"context": 101}, 100)])
def test_a_short_text_is_told_exactly_how_much_is_needed(settings, needed):
    with pytest.raises(ValueError, match=f"has {needed - 1} tokens, and at least {needed} are needed"):
        cut("a" * (needed - 1), **settings)
    assert cut("a" * needed, **settings)


def test_the_built_in_texts_share_no_phrase_and_repeat_none():
    words = " ".join(Text.for_searching().sections + Text.held_out().sections).split()
    phrases = [tuple(words[first : first + 8]) for first in range(len(words) - 8)]
    assert len(set(phrases)) == len(phrases) > 9000


def test_divergence_is_from_the_exact_distribution():
    exact, other = torch.tensor([[0.5, 0.5, 0.0]]).log(), torch.tensor([[0.25, 0.5, 0.25]]).log()
    assert divergence(exact + 3, other).item() == pytest.approx(0.5 * np.log(2))


def test_intervals_cover_the_truth_when_passages_differ():
    random = np.random.default_rng(0)
    found = [estimate(random.normal(size=(6, 1)) + random.normal(size=(6, 64))) for _ in range(60)]
    assert sum(low < 0 < high for _, low, high in found) >= 48
    assert 1.2 < np.mean([high - low for _, low, high in found]) < 2.0  # 2 * 1.96 / sqrt(6) is 1.6


def test_ggml_blocks():
    assert round_q4_0(torch.tensor([4.0, -4.0, 1.2, 0.25, -0.25])).tolist() == [4, -3.5, 1, 0, -0.5]
    assert round_q8_0(torch.tensor([-127.0, 3.4, 0.6])).tolist() == [-127, 3, 1]
    assert not round_q4_0(torch.zeros(32)).any() and not round_q8_0(torch.zeros(32)).any()


@pytest.mark.parametrize("width", [64, 96])
def test_the_baselines_rotate_by_a_plain_hadamard_matrix(width):
    """It turns a constant row into a single spike, which any block format keeps."""
    torch.testing.assert_close(BASELINES[1](torch.ones(1, width)), torch.ones(1, width), atol=1e-3, rtol=0)
