import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from moeforge.runtime import BundleError
from moeforge.runtime.sampling import Sampler, Sampling

DRAWS = 6000


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, None, 1.0), (0.6, 5, 1.0), (1.5, None, 0.7), (2.0, 8, 0.6)]
)
def test_tokens_are_drawn_from_the_distribution_that_transformers_gives(temperature, top_k, top_p):
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, 20).astype(np.float32)
    scores = torch.from_numpy(logits).unsqueeze(0)
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 20), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    expected = scores[0].softmax(-1).numpy()

    sampling = Sampling(temperature, top_k, top_p)
    counts = np.bincount([sampling.choose(logits, random) for _ in range(DRAWS)], minlength=20)

    assert not counts[expected == 0].any()
    assert (np.abs(counts - DRAWS * expected) <= 4 * np.sqrt(DRAWS * expected) + 1).all()


def test_the_smallest_temperature_and_top_p_pick_the_likeliest_token():
    logits, random = np.array([1, 30, 29], np.float32), np.random.default_rng(0)
    assert Sampling(1e-30).choose(logits, random) == Sampling(1.0, top_p=1e-30).choose(logits, random) == 1


def test_logits_that_overflowed_raise_instead_of_giving_a_token():
    with pytest.raises(BundleError, match="not finite"):
        Sampling().choose(np.array([1, np.nan, 2], np.float32), np.random.default_rng(0))


def test_a_vocabulary_of_several_blocks_keeps_exactly_the_nucleus():
    random = np.random.default_rng(1)
    logits = random.normal(0, 4, 1700).astype(np.float32)
    expected = TopPLogitsWarper(0.9)(None, torch.from_numpy(logits).unsqueeze(0))[0].softmax(-1).numpy()

    counts = np.bincount([Sampling(1.0, top_p=0.9).choose(logits, random) for _ in range(DRAWS)], minlength=1700)

    assert ((counts > 0) == (expected > 0)).all()
    assert (np.abs(counts - DRAWS * expected) <= 4 * np.sqrt(DRAWS * expected) + 1).all()


@given(st.integers(-8, 8), st.integers(-8, 8), st.dictionaries(st.integers(0, 11), st.integers(-3, 3)))
def test_penalties_and_bias_follow_openais_formula(presence, frequency, bias):
    sampler = Sampler(Sampling(presence_penalty=presence / 4, frequency_penalty=frequency / 4, logit_bias=bias))
    counts, offsets = np.zeros(12), np.array([bias.get(token, 0) for token in range(12)])
    for logits in np.random.default_rng(0).normal(0, 1, (30, 12)).astype(np.float32):
        token = sampler.next_token(logits)
        assert token == (logits + offsets - counts * frequency / 4 - (counts > 0) * presence / 4).argmax()
        counts[token] += 1
