"""Reduces a position's logits to the few numbers that are worth keeping."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moeforge.runtime.backend import Floats, Integers
from moeforge.runtime.sampling import likeliest


@dataclass(frozen=True, slots=True)
class Score:
    """Log-probabilities as the model gives them, before any temperature, penalty or bias."""

    token: int
    logprob: float
    top_tokens: Integers  # the likeliest first
    top_logprobs: Floats

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(zip(self.top_tokens.tolist(), self.top_logprobs.tolist(), strict=True))


def score(logits: Floats, token: int, top: int) -> Score:
    logprobs = logits - logits[likeliest(logits)]
    logprobs -= np.log(np.exp(logprobs).sum())
    top = min(top, len(logits))
    tokens = np.argpartition(logits, -top)[-top:] if top else np.empty(0, np.int64)
    tokens = tokens[np.lexsort((tokens, -logits[tokens]))]
    return Score(token, float(logprobs[token]), tokens, logprobs[tokens])


def score_known(logits: Floats, tokens: Sequence[int], end: int, top: int) -> list[Score]:
    """`logits` are those after each of the tokens just before `end`. Scores the token that does follow each."""
    following = tokens[end - len(logits) + 1 : end + 1]
    return [score(position, token, top) for position, token in zip(logits, following, strict=False)]
