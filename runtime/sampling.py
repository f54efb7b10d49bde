"""Chooses the next token from logits."""

import math
from dataclasses import dataclass

import numpy as np

from moeforge.runtime.backend import Floats
from moeforge.runtime.errors import BundleError, RequestError


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p, in transformers' order. Temperature 0 takes the likeliest token."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise RequestError(f"temperature must be 0 or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise RequestError(f"top_k must be 1 or more, not {self.top_k}. Leave it out to keep every token.")
        if not 0 < self.top_p <= 1:
            raise RequestError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if self.seed is not None and self.seed < 0:
            raise RequestError(f"seed must be 0 or more, not {self.seed}.")

    def choose(self, logits: Floats, random: np.random.Generator) -> int:
        likeliest = int(logits.argmax())  # or the first NaN
        if not math.isfinite(logits[likeliest]):
            raise BundleError("The engine's logits are not finite. Build it at a precision with a wider range.")
        if self.temperature == 0:
            return likeliest
        # Both filters become a threshold on the logits, so that no indices need sorting.
        if self.top_k is not None and self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        else:
            tokens = np.arange(len(logits))
        weights = np.exp((logits[tokens] - logits[likeliest]).astype(np.float64) / self.temperature)
        if self.top_p < 1:
            descending = np.sort(weights)[::-1]
            mass = descending.cumsum()
            weights[weights < descending[mass.searchsorted(self.top_p * mass[-1])]] = 0
        mass = weights.cumsum()
        return int(tokens[mass.searchsorted(random.random() * mass[-1], side="right")])
