import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from moeforge.runtime import BundleError
from moeforge.runtime.sampling import Sampling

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
