"""A request that samples its own continuation."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from moeforge.runtime.backend import Floats
from moeforge.runtime.errors import BundleError
from moeforge.runtime.logprobs import Score, score, score_known
from moeforge.runtime.request import Request
from moeforge.runtime.sampling import NOT_FINITE, Sampler
from moeforge.runtime.senders import Sender
from moeforge.runtime.text_stream import TextStream

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Completion:
    text: str  # without the stop string or end token; empty if the bundle has no tokenizer
    token_ids: list[int]  # the new ones, up to and including the one that ended it
    finish_reason: FinishReason


class Generation(Request):
    """Other threads may read it as it grows: its lists only get longer, and `pieces` is the last to."""

    def __init__(
        self,
        prompt: Sequence[int],
        *,
        limit: int,
        sampler: Sampler,
        end_tokens: Collection[int],
        text: TextStream,
        logprobs: int | None,
        score_prompt: bool,
        reuse_prefix: bool,
        sender: Sender,
    ) -> None:
        super().__init__(prompt, shares_prefix=reuse_prefix and not score_prompt, sender=sender)
        self.finished = limit == 0 and not score_prompt
        self.logprobs = logprobs  # how many of the likeliest tokens each score names; None for no scores
        self.prompt_scores: list[Score] = []  # from the prompt's second token on
        # For each new token:
        self.scores: list[Score] = []
        self.offsets: list[int] = []  # where in the text it begins
        self.pieces: list[str] = []  # the text that it made certain, which may be none
        self._limit = limit
        self._sampler = sampler
        self._end_tokens = end_tokens
        self._text = text
        self._score_prompt = score_prompt
        self._ended = False
        self.draw = sampler.draw if limit else None

    @property
    def detailed(self) -> bool:
        return self._score_prompt and self.cached < self.prompt_length

    @property
    def needs_logits(self) -> bool:
        return self.draw is None or self.logprobs is not None

    @property
    def expects_more(self) -> bool:
        return len(self.tokens) - self.prompt_length + 1 < self._limit

    def record(self, outputs: Mapping[str, Floats]) -> None:
        self.prompt_scores += score_known(outputs["logits"], self.tokens, self.cached, self.logprobs or 0)

    def advance(self, logits: Floats) -> None:
        if self._limit == 0:
            self.finished = True
        else:
            self.accept(self._sampler.next_token(logits), logits)

    def accept(self, token: int, logits: Floats | None) -> None:
        if token < 0:
            raise BundleError(NOT_FINITE)
        self.tokens.append(token)
        if self.logprobs is not None:
            assert logits is not None
            self.scores.append(score(logits, token, self.logprobs))
        self.offsets.append(self._text.length)
        self._ended = token in self._end_tokens
        piece = self._text.push(token, hidden=self._ended)
        last = self._ended or self._text.stopped or len(self.tokens) - self.prompt_length == self._limit
        self.pieces.append(piece + self._text.flush() if last else piece)
        if last:
            self._sampler.close()
            self.finished = True  # only now: another thread may be waiting to read the pieces

    @property
    def finish_reason(self) -> FinishReason:
        return "stop" if self._ended or self._text.stopped else "length"

    def completion(self) -> Completion:
        return Completion("".join(self.pieces), self.tokens[self.prompt_length :], self.finish_reason)
