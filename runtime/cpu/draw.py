"""Draws a token from logits, for every backend. NumPy would take several passes, and a sort for top-p."""

from collections.abc import Callable

import numpy as np
from numpy import float32
from numpy.typing import NDArray

from moeforge.runtime.backend import Floats
from moeforge.runtime.cpu.numerics import exp
from moeforge.runtime.cpu.primitives import SOURCES, entry_point, kernel

BLOCK = 512  # tokens whose weights are summed together, so that finding the drawn one walks a single block
ROUNDS = 48  # each halves the weight that is left, on average, so they all but never run out


@kernel
def _weigh(sums: NDArray[np.float64], logits: Floats, top: float32, sharpness: float32, floor: float32) -> float:
    """Fills in the weight of each block's tokens above `floor`, and returns that of them all."""
    total = 0.0
    for block in range(len(sums)):
        part, weight = logits[block * BLOCK : (block + 1) * BLOCK], float32(0)
        for i in range(len(part)):
            weight += exp((part[i] - top) * sharpness) * float32(part[i] > floor)
        sums[block] = weight
        total += sums[block]
    return total


@kernel
def _find(
    sums: NDArray[np.float64], logits: Floats, top: float32, sharpness: float32, floor: float32, at: float
) -> int:
    """The token at which the running weight passes `at`."""
    block = 0
    while block + 1 < len(sums) and at >= sums[block]:
        at -= sums[block]
        block += 1
    for token in range(block * BLOCK, min((block + 1) * BLOCK, len(logits))):
        if logits[token] > floor:
            at -= np.float64(exp((logits[token] - top) * sharpness))
            if at < 0:
                return token
    return -1  # rounding took it past the block's end


def _compile(sources: str) -> Callable[..., int]:
    def draw(logits: Floats, best: int, inverse_temperature: float, top_p: float, uniforms: NDArray[np.float64]) -> int:
        """Draws until a token is inside the nucleus, which it is if the likelier ones weigh less than `top_p`.

        If it is not, only those can be, so the next round draws among them.
        """
        _ = sources
        sums = np.empty(-(-len(logits) // BLOCK))
        top, sharpness, floor = logits[best], float32(inverse_temperature), float32(-np.inf)
        left = _weigh(sums, logits, top, sharpness, floor)
        nucleus = top_p * left
        for uniform in uniforms:
            token = _find(sums, logits, top, sharpness, floor, uniform * left)
            if token < 0:
                continue
            floor = logits[token]
            if top_p == 1 or floor == top:
                return token
            left = _weigh(sums, logits, top, sharpness, floor)
            if left < nucleus:
                return token
        return best

    return entry_point(draw)


draw = _compile(SOURCES)
