"""A request that samples its own continuation."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from moeforge.runtime.backend import Floats
from moeforge.runtime.sampling import Sampling
from moeforge.runtime.scheduler import Request
from moeforge.runtime.text_stream import TextStream


@dataclass(frozen=True)
class Completion:
    text: str  # without the stop string or end token; empty if the bundle has no tokenizer
    token_ids: list[int]  # the new ones, up to and including the one that ended it
    finish_reason: Literal["stop", "length"]


class Generation(Request):
    def __init__(
        self,
        prompt: Sequence[int],
        limit: int,
        sampling: Sampling,
        end_tokens: Collection[int],
        text: TextStream,
    ) -> None:
        super().__init__(prompt)
        self.pieces: list[str] = []
        self.finished = limit == 0
        self._start = len(prompt)
        self._limit = limit
        self._sampling = sampling
        # Each request has a generator of its own, so that its tokens do not depend on the rest of the batch.
        self._random = np.random.default_rng(sampling.seed)
        self._end_tokens = end_tokens
        self._text = text
        self._ended = False

    def advance(self, logits: Floats) -> None:
        token = self._sampling.choose(logits, self._random)
        self.tokens.append(token)
        self._ended = token in self._end_tokens
        piece = "" if self._ended else self._text.push(token)
        last = self._ended or self._text.stopped or len(self.tokens) - self._start == self._limit
        if piece := piece + (self._text.flush() if last else ""):
            self.pieces.append(piece)
        if last:
            self.finished = True  # only now: another thread may be waiting to read the pieces

    def completion(self) -> Completion:
        stopped = self._ended or self._text.stopped
        return Completion("".join(self.pieces), self.tokens[self._start :], "stop" if stopped else "length")
