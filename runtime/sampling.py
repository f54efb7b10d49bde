"""Chooses the next token from logits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from moeforge.runtime.backend import Draw, Floats
from moeforge.runtime.errors import BundleError, RequestError

LEAST_TEMPERATURE = 1e-20  # keeps the division within float32
NOT_FINITE = "The engine's logits are not finite. Build it at a precision with a wider range."


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p, in transformers' order. Temperature 0 takes the likeliest token."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    # A `Sampler` applies these first. The penalties count the completion's own tokens, not the prompt's.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise RequestError(f"temperature must be 0 or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise RequestError(f"top_k must be 1 or more, not {self.top_k}. Leave it out to keep every token.")
        if not 0 < self.top_p <= 1:
            raise RequestError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if self.seed is not None and self.seed < 0:
            raise RequestError(f"seed must be 0 or more, not {self.seed}.")
        if not all(map(math.isfinite, (self.presence_penalty, self.frequency_penalty, *self.logit_bias.values()))):
            raise RequestError("Penalties and the values of logit_bias must be finite numbers.")

    @property
    def inverse_temperature(self) -> float:
        return self.temperature and 1 / max(self.temperature, LEAST_TEMPERATURE)

    def choose(self, logits: Floats, random: np.random.Generator) -> int:
        best = likeliest(logits)
        if self.temperature == 0:
            return best
        from moeforge.runtime.cpu.draw import ROUNDS, draw  # only now, since Numba is slow to load

        shape = (self.inverse_temperature, float(self.top_p), random.random(ROUNDS))
        if self.top_k is None or self.top_k >= len(logits):
            return draw(logits, best, *shape)
        tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        return int(tokens[draw(logits[tokens], int(tokens.searchsorted(best)), *shape)])


class Sampler:
    """One completion's state. It has a generator of its own, so its tokens do not depend on the rest of the batch."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(sampling.seed)
        self._adjusts = bool(sampling.logit_bias or sampling.presence_penalty or sampling.frequency_penalty)
        self._offsets: Floats | None = None  # [vocabulary], from the first token on
        self._seen: set[int] = set()

    @property
    def draw(self) -> Draw | None:
        """For a backend that chooses tokens. It knows nothing of penalties and biases, so with those there is none."""
        if self._adjusts:
            return None
        sampling, seeds = self._sampling, self._random.bit_generator.seed_seq
        seed = int(seeds.generate_state(1, np.uint64)[0]) >> 1
        return Draw(sampling.inverse_temperature, sampling.top_k, sampling.top_p, seed)

    def next_token(self, logits: Floats) -> int:
        sampling = self._sampling
        if not self._adjusts:
            return sampling.choose(logits, self._random)
        if self._offsets is None:
            self._offsets = np.zeros_like(logits)
            self._offsets[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        token = sampling.choose(logits + self._offsets, self._random)
        self._offsets[token] -= sampling.frequency_penalty + sampling.presence_penalty * (token not in self._seen)
        self._seen.add(token)
        return token

    def close(self) -> None:
        """Frees the offsets, which are as long as the vocabulary. A caller may hold thousands of completions."""
        self._offsets = None


def warm_up() -> None:
    """Loads or compiles the kernel that draws, so that no step has to wait for that."""
    Sampling(temperature=1).choose(np.zeros(1, np.float32), np.random.default_rng(0))


def likeliest(logits: Floats) -> int:
    token = int(logits.argmax())  # or the first NaN
    if not math.isfinite(logits[token]):
        raise BundleError(NOT_FINITE)
    return token
