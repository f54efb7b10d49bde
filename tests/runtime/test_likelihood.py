import pytest
import torch

from moeforge.runtime.likelihood import Likelihood
from tests.tiny_models import random_tokens, reference_logits


def likelihood(engine, tokens, count):
    request = Likelihood(tokens, count)
    for _ in engine.run([request]):
        pass
    return request


@pytest.mark.parametrize(("length", "count"), [(2, 1), (30, 29), (520, 3), (520, 20), (641, 5)])
def test_the_likelihood_of_an_ending_is_that_of_transformers(length, count, olmoe, engine):
    tokens = random_tokens(length)
    logprobs = torch.from_numpy(reference_logits(olmoe.model, tokens[:-1])).log_softmax(-1)
    expected = logprobs[range(length - 1), tokens[1:]][-count:].sum().item()
    assert likelihood(engine, tokens, count).logprob == pytest.approx(expected, abs=1e-3)


def test_only_the_engines_own_continuation_is_greedy(engine):
    tokens = [5, 6, *engine.generate([[5, 6]], max_new_tokens=4, ignore_eos=True)[0].token_ids]
    assert likelihood(engine, tokens, 4).greedy
    assert not likelihood(engine, [*tokens[:-1], tokens[-1] ^ 1], 4).greedy
