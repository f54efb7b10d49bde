"""A request for how likely the end of a text is, given the rest."""

from collections.abc import Mapping, Sequence

from moeforge.runtime.backend import Floats
from moeforge.runtime.logprobs import score_known
from moeforge.runtime.request import Request


class Likelihood(Request):
    """Of the last `count` tokens. It keeps no logits, and the last token needs no place in the context."""

    def __init__(self, tokens: Sequence[int], count: int) -> None:
        super().__init__(tokens[:-1])
        self.finished = count == 0
        self.logprob = 0.0
        self.greedy = True  # whether each of them is the likeliest
        self._text = tokens
        self._unscored = len(tokens) - count - 1  # positions whose logits predict a token before them

    @property
    def detailed(self) -> bool:
        return True

    def record(self, outputs: Mapping[str, Floats]) -> None:
        if (wanted := self.cached - self._unscored) > 0:
            for score in score_known(outputs["logits"][-wanted:], self._text, self.cached, top=1):
                self.logprob += score.logprob
                self.greedy &= score.token == int(score.top_tokens[0])

    def advance(self, logits: Floats) -> None:
        self.finished = True
